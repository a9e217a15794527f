//! A text file as clean UTF-8, however it was saved.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::Place;
use crate::error::{Error, Result};

const BLOCK_BYTES: usize = 64 << 10;

/// Streams UTF-8 or UTF-16 without its byte-order mark, and with CRLF and CR as LF, which is how
/// Python reads text. Nothing is ever replaced: what does not decode is an error.
pub struct Reader {
    path: PathBuf,
    file: File,
    decoder: Decoder,
    line: u64,
    bytes_read: u64,
    after_carriage_return: bool,
    finished: bool,
}

impl Reader {
    pub fn open(path: &Path, encoding: &'static Encoding) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            file: File::open(path).map_err(|cause| Error::reading(path, cause))?,
            decoder: encoding.new_decoder_with_bom_removal(),
            line: 1,
            bytes_read: 0,
            after_carriage_return: false,
            finished: false,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Appends at least `bytes` to `text`, or all that is left.
    pub fn read(&mut self, text: &mut String, bytes: usize) -> Result<()> {
        let goal = text.len() + bytes;
        while text.len() < goal && !self.finished {
            self.read_block(text)?;
        }
        Ok(())
    }

    fn read_block(&mut self, text: &mut String) -> Result<()> {
        let block = read_up_to(&self.file, BLOCK_BYTES, &self.path)?;
        self.bytes_read += block.len() as u64;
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
            "there is a NUL byte, so the file is binary or damaged; give text or JSONL".into()
        } else if outcome != DecoderResult::InputEmpty {
            let encoding = self.decoder.encoding().name();
            format!("this is not valid {encoding}; save the file again as UTF-8")
        } else {
            return Ok(());
        };
        Err(Error::input(fault).within(Place(&self.path, self.line)))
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

/// The encoding of a file that begins with `head`.
pub fn detect_encoding(head: &[u8]) -> &'static Encoding {
    if let Some((encoding, _)) = Encoding::for_bom(head) {
        return encoding;
    }
    // Without a mark, UTF-16 shows in the zero bytes of its ASCII characters.
    let mostly_zero = |offset| {
        head.iter().skip(offset).step_by(2).filter(|&&byte| byte == 0).count() > head.len() / 4
    };
    match (mostly_zero(0), mostly_zero(1)) {
        (false, true) => UTF_16LE,
        (true, false) => UTF_16BE,
        _ => UTF_8,
    }
}

/// The next `bytes` of the file, or fewer at its end.
pub fn read_up_to(file: &File, bytes: usize, path: &Path) -> Result<Vec<u8>> {
    let mut block = Vec::with_capacity(bytes);
    file.take(bytes as u64).read_to_end(&mut block).map_err(|cause| Error::reading(path, cause))?;
    Ok(block)
}

pub fn count_lines(text: &str) -> u64 {
    text.matches('\n').count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{Folder, utf16};

    fn read(bytes: &[u8]) -> Result<String> {
        let (folder, mut text) = (Folder::new(), String::new());
        let mut reader = Reader::open(&folder.write("a.txt", bytes), detect_encoding(bytes))?;
        while !reader.is_finished() {
            reader.read(&mut text, 1)?;
        }
        Ok(text)
    }

    #[test]
    fn every_kind_of_line_end_becomes_a_line_feed() {
        assert_eq!(read(b"a\r\n\r\nb\r\rc\n\nd\r").unwrap(), "a\n\nb\n\nc\n\nd\n");
    }

    #[test]
    fn a_line_end_or_a_character_may_straddle_two_blocks() {
        for padding in BLOCK_BYTES - 7..=BLOCK_BYTES {
            let text = "a".repeat(padding) + "\r\n🦀b";
            assert!(read(text.as_bytes()).unwrap() == text.replace('\r', ""), "after {padding}");
        }
    }

    #[test]
    fn utf16_is_read_in_both_byte_orders_with_or_without_a_mark() {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            for text in ["\u{feff}a crab: 🦀\r\n", "a crab: 🦀\r\n"] {
                assert_eq!(read(&utf16(text, order)).unwrap(), "a crab: 🦀\n");
            }
        }
    }

    #[test]
    fn what_does_not_decode_is_named_with_its_line() {
        let lines = "line\r\n".repeat(20_000).into_bytes();
        for (fault, words) in
            [(&b"caf\xe9 "[..], "not valid UTF-8"), (b"\xf0\x9f", "not valid"), (b"a\0\n", "NUL")]
        {
            let message = read(&[&lines, fault].concat()).unwrap_err().to_string();
            assert!(message.contains("line 20001:") && message.contains(words), "{message}");
        }
    }
}
