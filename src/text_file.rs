//! Small text files that people write by hand, in whatever encoding their editor chose.

use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

const MOST_BYTES: u64 = 64 << 20;

/// UTF-8 or UTF-16, with or without a byte-order mark. Every kind of line end becomes a line feed.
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
    // These files start with an ASCII character, so a zero byte gives UTF-16 away without a mark.
    let encoding = match bytes[..] {
        [0, ..] => encoding_rs::UTF_16BE,
        [_, 0, ..] => encoding_rs::UTF_16LE,
        _ => encoding_rs::UTF_8,
    };
    match encoding.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => {
            Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
        }
        _ => Err(Error::reading(path, "unknown encoding; save it as UTF-8")),
    }
}

pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let start = cause.span().map_or(0, |span| span.start.min(text.len()));
        let line =
            text.as_bytes()[..start].rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let hint = if line.contains(&b'\\') { "\nPut a Windows path in single quotes" } else { "" };
        Error::input(format!("{}{hint}", cause.to_string().trim_end()))
    })
}
