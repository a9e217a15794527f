//! A tokenized data set as one run of bytes, in memory or in a file.
//!
//! ```text
//! tokens     for a stream, its ids; for each row, its length, whether it has labels,
//!            its ids and any labels. All u32
//! index      where each row starts, as u64
//! contents   JSON: the parts, and where the index starts
//! footer     where the contents start, as u64; the SHA-256 of all before it
//! ```
//!
//! Numbers are little-endian. Nothing depends on the sequence length, so one store serves any.

use std::collections::BTreeSet;

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;

use positioned_io::{Cursor, ReadAt, Size};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::SpooledTempFile;

use super::form::DataForm;
use super::notes::RowNotes;
use super::sequence::Sequence;
use crate::error::{Error, Result};

const ID_BYTES: u64 = 4;
const OFFSET_BYTES: u64 = 8;
const DIGEST_BYTES: u64 = 32;
/// Each row starts with two words: its length, and whether it has labels.
const HEADER_WORDS: usize = 2;
const MASKED: u32 = u32::MAX;
/// Enough for the index of two million rows. A larger index is kept in a temporary file until the
/// tokens are written.
const INDEX_BYTES_IN_MEMORY: usize = 16 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// The bad rows of a file that were left out on request.
#[derive(Clone, Serialize, Deserialize)]
pub struct SkippedRows {
    pub rows: u64,
    pub first_line: u64,
    pub first_fault: String,
}

/// What was learnt about a file while it was tokenized.
#[derive(Default, Serialize, Deserialize)]
pub struct FileStats {
    pub skipped: Option<SkippedRows>,
    pub notes: RowNotes,
    /// The number of ids in the file's longest row.
    pub longest_row: usize,
    /// The line that the longest row starts on.
    pub longest_line: u64,
    /// The ids of the tokenizer's added tokens that occur in the file.
    pub added_tokens: BTreeSet<u32>,
}

/// The part of a store that came from one data file.
#[derive(Serialize, Deserialize)]
pub struct StoredFile {
    pub kind: DataForm,
    /// The number of ids if the file is one stream, or else the number of rows.
    pub length: u64,
    pub found: FileStats,
    offset: u64,
    first_row: u64,
}

#[derive(Serialize, Deserialize)]
struct TableOfContents {
    parts: Vec<StoredFile>,
    index_offset: u64,
}

/// Writes a store front to back. Its errors are of the kind `Other`, which tells them from errors
/// in the data.
pub struct TokenStoreWriter<'a> {
    out: BufWriter<Hashing<&'a mut dyn Write>>,
    index: BufWriter<SpooledTempFile>,
    parts: Vec<StoredFile>,
    written: Extent,
    before_part: Extent,
}

#[derive(Clone, Copy, Default)]
struct Extent {
    bytes: u64,
    rows: u64,
}

impl<'a> TokenStoreWriter<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self {
            out: BufWriter::with_capacity(BUFFER_BYTES, Hashing { out, hasher: Sha256::new() }),
            index: BufWriter::new(SpooledTempFile::new(INDEX_BYTES_IN_MEMORY)),
            parts: Vec::new(),
            written: Extent::default(),
            before_part: Extent::default(),
        }
    }

    pub fn push_ids(&mut self, ids: &[u32]) -> Result<()> {
        let words: Vec<[u8; 4]> = ids.iter().map(|id| id.to_le_bytes()).collect();
        self.written.bytes += ids.len() as u64 * ID_BYTES;
        self.out.write_all(words.as_flattened()).map_err(write_failed)
    }

    pub fn push_row(&mut self, row: &Sequence) -> Result<()> {
        self.index.write_all(&self.written.bytes.to_le_bytes()).map_err(write_failed)?;
        self.written.rows += 1;
        let length = u32::try_from(row.ids.len()).expect("rows are limited in size");
        self.push_ids(&[length, row.labels.is_some().into()])?;
        self.push_ids(&row.ids)?;
        let labels = row.labels.iter().flatten().map(|label| label.unwrap_or(MASKED));
        self.push_ids(&labels.collect::<Vec<_>>())
    }

    /// Records all that was pushed since the last call as the content of one data file.
    pub fn end_part(&mut self, kind: DataForm, found: FileStats) {
        let Extent { bytes: offset, rows: first_row } =
            std::mem::replace(&mut self.before_part, self.written);
        let length = if kind.is_stream() {
            (self.written.bytes - offset) / ID_BYTES
        } else {
            self.written.rows - first_row
        };
        self.parts.push(StoredFile { kind, length, found, offset, first_row });
    }

    pub fn finish(self) -> Result<()> {
        self.write_ending().map_err(write_failed)
    }

    fn write_ending(mut self) -> io::Result<()> {
        let mut index = self.index.into_inner()?;
        index.rewind()?;
        let index_offset = self.written.bytes;
        let contents_offset = index_offset + io::copy(&mut index, &mut self.out)?;
        serde_json::to_writer(&mut self.out, &TableOfContents { parts: self.parts, index_offset })?;
        self.out.write_all(&contents_offset.to_le_bytes())?;
        let Hashing { out, hasher } = self.out.into_inner()?;
        out.write_all(&hasher.finalize())
    }
}

fn write_failed(cause: io::Error) -> Error {
    Error::other(format!("cannot write the tokenized data: {cause}")).with_source(cause)
}

/// A writer that hashes all that passes through it.
struct Hashing<W> {
    out: W,
    hasher: Sha256,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// A buffer or an open file. It is read by position, so threads can share it without a lock.
type SharedBytes = dyn ReadAt + Send + Sync;

/// A store whose checksum is right.
pub struct TokenStore {
    bytes: Box<SharedBytes>,
    contents: TableOfContents,
}

impl TokenStore {
    /// Opens a store and verifies its checksum. A flipped bit would otherwise be trained on, or end
    /// a long run.
    pub fn open(bytes: impl ReadAt + Size + Send + Sync + 'static) -> io::Result<Self> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong");
        let at = |offset| Cursor::new_pos(&bytes, offset);
        let size = bytes.size()?.ok_or_else(damaged)?;
        let footer = size.checked_sub(OFFSET_BYTES + DIGEST_BYTES).ok_or_else(damaged)?;
        let digest = sha256(at(0).take(footer + OFFSET_BYTES))?;
        if digest != read_array(at(footer + OFFSET_BYTES))? {
            return Err(damaged());
        }
        let offset = u64::from_le_bytes(read_array(at(footer))?);
        let json = at(offset).take(footer.saturating_sub(offset));
        let contents = serde_json::from_reader(BufReader::new(json))?;
        Ok(Self { bytes: Box::new(bytes), contents })
    }

    fn at(&self, offset: u64) -> impl Read {
        Cursor::new_pos(&*self.bytes, offset)
    }

    /// What the store holds of each data file, in order.
    pub fn parts(&self) -> &[StoredFile] {
        &self.contents.parts
    }

    /// `count` ids of a stream from `first` on, or as many as there are.
    pub fn ids(&self, part: &StoredFile, first: u64, count: usize) -> io::Result<Vec<u32>> {
        let count = (part.length - first).min(count as u64) as usize;
        read_ids(self.at(part.offset + first * ID_BYTES), count)
    }

    pub fn row(&self, part: &StoredFile, row: u64) -> io::Result<Sequence> {
        read_row(self.at(self.offset_of(part, row)?))
    }

    /// Reads a range of a row's ids without the rest of the row, which may be a whole book.
    pub fn row_ids(&self, part: &StoredFile, row: u64, ids: Range<usize>) -> io::Result<Vec<u32>> {
        let first = self.offset_of(part, row)? + (HEADER_WORDS + ids.start) as u64 * ID_BYTES;
        read_ids(self.at(first), ids.len())
    }

    fn offset_of(&self, part: &StoredFile, row: u64) -> io::Result<u64> {
        crate::faults::before("data: reading", "a row".as_ref())?;
        let entry = self.contents.index_offset + (part.first_row + row) * OFFSET_BYTES;
        read_array(self.at(entry)).map(u64::from_le_bytes)
    }

    /// All rows in order, in far fewer reads than asking for each.
    pub fn rows(&self, part: &StoredFile) -> impl Iterator<Item = io::Result<Sequence>> {
        let mut tokens = BufReader::with_capacity(BUFFER_BYTES, self.at(part.offset));
        (0..part.length).map(move |_| read_row(&mut tokens))
    }
}

pub fn sha256(bytes: impl Read) -> io::Result<[u8; 32]> {
    let mut hasher = Sha256::new();
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, bytes), &mut hasher)?;
    Ok(hasher.finalize().into())
}

fn read_row(mut from: impl Read) -> io::Result<Sequence> {
    let header = read_ids(&mut from, HEADER_WORDS)?;
    let length = header[0] as usize;
    let has_labels = header[1] != 0;
    let ids = read_ids(&mut from, length)?;
    let labels = has_labels.then(|| read_ids(&mut from, length)).transpose()?;
    let unmasked = |label| (label != MASKED).then_some(label);
    Ok(Sequence { ids, labels: labels.map(|labels| labels.into_iter().map(unmasked).collect()) })
}

fn read_ids(mut from: impl Read, count: usize) -> io::Result<Vec<u32>> {
    let mut words = vec![[0; 4]; count];
    from.read_exact(words.as_flattened_mut())?;
    Ok(words.into_iter().map(u32::from_le_bytes).collect())
}

fn read_array<const N: usize>(mut from: impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes)?;
    Ok(bytes)
}
