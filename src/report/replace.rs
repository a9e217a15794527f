//! Files that are written again and again while others read them.

use std::path::Path;
use std::{fs, io};

/// A reader sees the old content or the new, never a part. Nothing waits for the disk.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    // The name is fixed, so that killed runs leave at most one unfinished file.
    let partial = path.with_added_extension("partial");
    let replaced = fs::write(&partial, content).and_then(|()| fs::rename(&partial, path));
    if replaced.is_err() {
        _ = fs::remove_file(&partial);
    }
    replaced
}
