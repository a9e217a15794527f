//! Tokens as llm.c and nanoGPT store them: little-endian ids, with or without a header.

use std::path::Path;

use crate::error::{Error, Result};
use crate::file_content::FileContent;
use crate::text_file::read_up_to;

/// llm.c's header is 256 words: a magic number, a version, the count of tokens, and zeros.
const HEADER_BYTES: u64 = 1024;
const MAGIC_16_BITS: u32 = 20_240_520;
const MAGIC_32_BITS: u32 = 20_240_801;
const MAGIC_OF_EVALUATION: u32 = 20_240_522;
const BLOCK_BYTES: usize = 1 << 20;
/// A file without a header needs this many bytes before they show what it holds.
const MIN_BYTES_TO_JUDGE: usize = 64;

/// How a .bin file is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenFile {
    has_header: bool,
    id_bytes: usize,
}

impl TokenFile {
    /// Finds the layout of a file that begins with `head` and is `bytes` long. An error says what
    /// is wrong with the file.
    pub fn detect(head: &[u8], bytes: u64) -> Result<Self, String> {
        let words: Vec<u32> = head.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let (id_bytes, count) = match words[..] {
            [MAGIC_16_BITS, 1, count, ..] => (2, count),
            [MAGIC_32_BITS, 7, count, ..] => (4, count),
            [MAGIC_OF_EVALUATION, ..] => {
                return Err("it holds llm.c's multiple-choice questions; give its tokens".into());
            }
            [MAGIC_16_BITS | MAGIC_32_BITS, ..] => {
                return Err("its llm.c header is cut off or of an unknown version".into());
            }
            _ => return Self::without_header(head, &words, bytes),
        };
        let expected = HEADER_BYTES + u64::from(count) * id_bytes as u64;
        if bytes != expected {
            return Err(format!(
                "its header promises {count} tokens in {expected} bytes, but it has {bytes}; \
                 download or write it again"
            ));
        }
        Ok(Self { has_header: true, id_bytes })
    }

    fn without_header(head: &[u8], words: &[u32], bytes: u64) -> Result<Self, String> {
        let is_long_enough = head.len() >= MIN_BYTES_TO_JUDGE;
        // Any two letters read as an id below 32,768, so a text file would pass the check of the
        // vocabulary.
        let is_text = |text: &str| text.chars().all(|c| !c.is_control() || c.is_whitespace());
        let text = head.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        if is_long_enough && text.len() + 3 >= head.len() && is_text(text) {
            return Err("it holds text and not tokens; name it .txt, .jsonl or .csv".into());
        }
        // No vocabulary is much larger than 2^18, so the upper bits of 32-bit ids are zero.
        let is_wide = is_long_enough
            && words.iter().all(|&word| word < 1 << 19)
            && words.iter().any(|&word| word as u16 >= 1 << 3);
        let id_bytes = if is_wide { 4 } else { 2 };
        if !bytes.is_multiple_of(id_bytes as u64) {
            return Err(format!(
                "its {bytes} bytes are no whole number of {}-bit ids; download or write it again",
                8 * id_bytes
            ));
        }
        Ok(Self { has_header: false, id_bytes })
    }

    pub fn name(self) -> &'static str {
        match (self.has_header, self.id_bytes) {
            (true, _) => "llm.c's .bin",
            (false, 2) => "a .bin of 16-bit ids",
            (false, _) => "a .bin of 32-bit ids",
        }
    }

    /// Calls `take` with each block of the ids in `content`, and with the number of bytes read so far.
    pub fn read(
        self,
        path: &Path,
        mut content: FileContent,
        vocab_size: usize,
        mut take: impl FnMut(&[u32], u64) -> Result<()>,
    ) -> Result<()> {
        if self.has_header {
            read_up_to(&mut content, HEADER_BYTES as usize, path)?;
        }
        let mut count = 0;
        loop {
            let block = read_up_to(&mut content, BLOCK_BYTES, path)?;
            if block.is_empty() {
                return Ok(());
            }
            let id = |bytes: &[u8]| bytes.iter().rfold(0, |id, &byte| id << 8 | u32::from(byte));
            let ids: Vec<u32> = block.chunks_exact(self.id_bytes).map(id).collect();
            if let Some(at) = ids.iter().position(|&id| id as usize >= vocab_size) {
                return Err(Error::input(format!(
                    "{}, token {}: the id {} is outside the model's vocabulary of {vocab_size}; \
                     tokenize the data with this model's tokenizer",
                    path.display(),
                    count + at as u64 + 1,
                    ids[at]
                )));
            }
            count += ids.len() as u64;
            take(&ids, content.position())?;
        }
    }
}
