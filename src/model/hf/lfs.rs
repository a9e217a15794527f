//! The stand-in that `git clone` leaves for a large file when Git LFS is not installed.

use std::path::Path;

use crate::error::{Error, Result};

/// Refuses the file at `path` if `start`, its first bytes, show that it is only such a stand-in.
pub fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        let advice = "it is only a Git LFS pointer; run `git lfs pull` in its folder";
        return Err(Error::reading(path, advice));
    }
    Ok(())
}
