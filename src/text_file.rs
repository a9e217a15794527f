//! Text files as people save them. This is the only place where a file's bytes become text.
//!
//! A file is UTF-8 unless it starts with the byte-order mark of UTF-16. No encoding is guessed and
//! no character is replaced: bytes that do not decode are an error that names their line.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult};

use crate::error::{Error, Result};
use crate::file_content::FileContent;
use crate::type_errors::in_plain_words;

/// The largest file that [`read`] holds in memory.
const MAX_FILE_BYTES: usize = 64 << 20;
const BLOCK_BYTES: usize = 64 << 10;
/// How much of a line is quoted on each side of a syntax error.
const EXCERPT: usize = 40;

/// Reads a small file whole, as a [`TextReader`] gives it.
pub fn read(path: &Path) -> Result<String> {
    let mut reader = TextReader::open(path)?;
    let mut text = String::new();
    while !reader.is_finished() {
        reader.read_block(&mut text)?;
        if text.len() > MAX_FILE_BYTES {
            let fault = "it is over 64 MiB, so it cannot be the file that is meant";
            return Err(Error::reading(path, fault));
        }
    }
    Ok(text)
}

/// Parses TOML. A syntax error quotes the text around it.
pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let at = text.floor_char_boundary(cause.span().map_or(0, |span| span.start));
        let (before, after) = text.split_at(at);
        let before = before.rsplit('\n').next().unwrap_or_default();
        let after = after.split('\n').next().unwrap_or_default();
        let hint = if before.contains('\\') { "\nPut a Windows path in single quotes" } else { "" };
        let line = 1 + count_lines(&text[..at]);
        let lead = &before[before.ceil_char_boundary(before.len().saturating_sub(EXCERPT))..];
        let fault = in_plain_words(cause.message());
        let message = format!("line {line}: {fault:.300}, in `{lead}{after:.EXCERPT$}`{hint}");
        Error::input(message).with_source(cause)
    })
}

/// A line of a file, as errors name it.
pub struct FileLine<'a> {
    pub path: &'a Path,
    /// The first line is number 1.
    pub line: u64,
}

impl fmt::Display for FileLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.path.display(), self.line)
    }
}

/// Streams a file's text without its byte-order mark. CRLF and CR become line feeds, as they do when
/// Python reads text.
pub struct TextReader {
    path: PathBuf,
    content: FileContent,
    decoder: Decoder,
    /// The number of the line that the next block starts on.
    line: u64,
    after_carriage_return: bool,
    finished: bool,
}

impl TextReader {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(path, FileContent::open(path)?))
    }

    pub fn new(path: &Path, content: FileContent) -> Self {
        Self {
            path: path.into(),
            content,
            // This decoder drops a byte-order mark, and switches to the encoding that it names.
            decoder: encoding_rs::UTF_8.new_decoder(),
            line: 1,
            after_carriage_return: false,
            finished: false,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Names a line of this file, for an error.
    pub fn at_line(&self, line: u64) -> FileLine<'_> {
        FileLine { path: &self.path, line }
    }

    /// How many of the bytes on the disk have been read.
    pub fn bytes_read(&self) -> u64 {
        self.content.position()
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Appends at least `bytes` bytes to `text`, or all that is left of the file.
    pub fn read(&mut self, text: &mut String, bytes: usize) -> Result<()> {
        let goal = text.len() + bytes;
        while text.len() < goal && !self.finished {
            self.read_block(text)?;
        }
        Ok(())
    }

    fn read_block(&mut self, text: &mut String) -> Result<()> {
        let block = read_up_to(&mut self.content, BLOCK_BYTES, &self.path)?;
        self.finished = block.len() < BLOCK_BYTES;
        let capacity = self.decoder.max_utf8_buffer_length_without_replacement(block.len());
        let mut decoded = String::with_capacity(capacity.expect("a block is small"));
        let (outcome, _) =
            self.decoder.decode_to_string_without_replacement(&block, &mut decoded, self.finished);

        let nul = decoded.find('\0');
        let start = text.len();
        self.append_with_line_feeds(&decoded[..nul.unwrap_or(decoded.len())], text);
        self.line += count_lines(&text[start..]);
        let fault = if nul.is_some() {
            "there is a NUL byte, so the file is binary, damaged, or UTF-16 without a byte-order mark"
                .into()
        } else if outcome != DecoderResult::InputEmpty {
            let encoding = self.decoder.encoding().name();
            format!("this is not valid {encoding}, so the file is binary or in another encoding")
        } else {
            return Ok(());
        };
        let message = format!("{fault}; if it is text, save it as UTF-8");
        Err(Error::input(message).within(self.at_line(self.line)))
    }

    fn append_with_line_feeds(&mut self, decoded: &str, text: &mut String) {
        for run in decoded.split_inclusive('\r') {
            let rest = run.strip_prefix('\n').filter(|_| self.after_carriage_return).unwrap_or(run);
            self.after_carriage_return = run.ends_with('\r');
            text.push_str(rest.trim_end_matches('\r'));
            if self.after_carriage_return {
                text.push('\n');
            }
        }
    }
}

/// Reads the next `bytes` bytes of the file, or fewer at its end.
pub fn read_up_to(file: impl Read, bytes: usize, path: &Path) -> Result<Vec<u8>> {
    let mut block = Vec::with_capacity(bytes);
    file.take(bytes as u64).read_to_end(&mut block).map_err(|cause| Error::reading(path, cause))?;
    Ok(block)
}

/// Counts the line feeds in `text`.
pub fn count_lines(text: &str) -> u64 {
    text.matches('\n').count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn read_saved(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path())
    }

    #[test]
    fn every_kind_of_line_end_becomes_a_line_feed() {
        assert_eq!(read_saved(b"a\r\n\r\nb\r\rc\n\nd\r").unwrap(), "a\n\nb\n\nc\n\nd\n");
    }

    #[test]
    fn a_line_end_or_a_character_may_straddle_two_blocks() {
        for padding in BLOCK_BYTES - 7..=BLOCK_BYTES {
            let text = "a".repeat(padding) + "\r\n🦀b";
            let found = read_saved(text.as_bytes()).unwrap();
            assert!(found == text.replace('\r', ""), "after {padding}");
        }
    }

    #[test]
    fn utf16_is_read_in_both_byte_orders_and_without_a_mark_the_message_names_the_cause() {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<_> = "\u{feff}a crab: 🦀\r\n".encode_utf16().flat_map(order).collect();
            assert_eq!(read_saved(&bytes).unwrap(), "a crab: 🦀\n");
            let error = read_saved(&bytes[2..]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Input);
            assert!(error.to_string().contains("UTF-16 without a byte-order mark"), "{error}");
        }
    }

    #[test]
    fn half_a_surrogate_pair_is_refused_and_not_replaced() {
        let error = read_saved(b"\xff\xfe\x3e\xd8a\0").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
    }

    #[test]
    fn what_does_not_decode_is_named_with_its_line() {
        let lines = "line\r\n".repeat(20_000).into_bytes();
        for (fault, words) in
            [(&b"caf\xe9 "[..], "not valid UTF-8"), (b"\xf0\x9f", "not valid"), (b"a\0\n", "NUL")]
        {
            let message = read_saved(&[&lines, fault].concat()).unwrap_err().to_string();
            assert!(message.contains("line 20001:") && message.contains(words), "{message}");
        }
    }
}
