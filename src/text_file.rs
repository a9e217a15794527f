//! Small text files that people write by hand, in whatever encoding their editor chose.

use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

const MOST_BYTES: u64 = 64 << 20;

/// UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes a line feed.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::reading(path, cause))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(Error::reading(
            path,
            "it is over 64 MiB, so it cannot be the file that is meant",
        ));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => {
            Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
        }
        _ => Err(Error::reading(path, "it is not text. Save it as UTF-8")),
    }
}
