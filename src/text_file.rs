//! Small text files that people write by hand, in whatever encoding their editor chose.

use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

const MOST_BYTES: u64 = 64 << 20;
/// What is quoted on each side of a fault.
const EXCERPT: usize = 40;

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
        let at = text.floor_char_boundary(cause.span().map_or(0, |span| span.start));
        let (before, after) = text.split_at(at);
        let before = before.rsplit('\n').next().unwrap_or_default();
        let after = after.split('\n').next().unwrap_or_default();
        let hint = if before.contains('\\') { "\nPut a Windows path in single quotes" } else { "" };
        let line = 1 + text[..at].matches('\n').count();
        let lead = &before[before.ceil_char_boundary(before.len().saturating_sub(EXCERPT))..];
        Error::input(format!(
            "line {line}: {:.300}, in `{lead}{after:.EXCERPT$}`{hint}",
            cause.message()
        ))
    })
}
