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
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::SpooledTempFile;

use super::notes::Notes;
use crate::error::{Error, Result};
use crate::file_at::FileAt;

const ID_BYTES: u64 = 4;
const OFFSET_BYTES: u64 = 8;
const DIGEST_BYTES: u64 = 32;
/// A row's length, and whether it has labels.
const HEADER_WORDS: usize = 2;
const MASKED: u32 = u32::MAX;
/// Two million rows' worth; the index of more waits on disk until the tokens are written.
const INDEX_BYTES_IN_MEMORY: usize = 16 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// What a file turned out to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Text,
    Tokens,
    TextRows,
    IdRows,
    Messages,
    ShareGpt,
    Alpaca,
    Completions,
}

impl Kind {
    /// Whether it is one stream, to be cut into windows, rather than rows.
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Text | Self::Tokens)
    }

    /// Whether the file held ids, so that the tokenizer had no part in it.
    pub fn is_ids(self) -> bool {
        matches!(self, Self::Tokens | Self::IdRows)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Text => "running text",
            Self::Tokens => "tokens",
            Self::TextRows => "`text` rows",
            Self::IdRows => "`input_ids` rows",
            Self::Messages => "`messages` chats",
            Self::ShareGpt => "ShareGPT chats",
            Self::Alpaca => "Alpaca rows",
            Self::Completions => "`prompt`/`completion` rows",
        })
    }
}

/// The bad rows of a file that were left out on request.
#[derive(Clone, Serialize, Deserialize)]
pub struct Skipped {
    pub rows: u64,
    pub first_line: u64,
    pub first_fault: String,
}

/// A row's tokens, unshifted. Without labels, all are trained, and the row is a document that may
/// be cut into windows.
#[derive(Default)]
pub struct Sequence {
    pub ids: Vec<u32>,
    pub labels: Option<Vec<Option<u32>>>,
}

impl Sequence {
    /// The position of the last token that has a label.
    pub fn last_trained(&self) -> Option<usize> {
        match &self.labels {
            Some(labels) => labels.iter().rposition(Option::is_some),
            None => self.ids.len().checked_sub(1),
        }
    }

    /// Unless the last trained token is one of `stops`, trains the first of them after it.
    pub fn end_with_one_of(&mut self, stops: &[u32]) {
        let Some((last, &stop)) = self.last_trained().zip(stops.first()) else { return };
        if !stops.contains(&self.ids[last]) {
            self.ids.splice(last + 1.., [stop]);
            if let Some(labels) = &mut self.labels {
                labels.splice(last + 1.., [Some(stop)]);
            }
        }
    }
}

/// What reading a file has found out, besides its tokens.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub skipped: Option<Skipped>,
    pub notes: Notes,
    /// The ids in its longest row, and that row's line.
    pub longest_row: usize,
    pub longest_line: u64,
    /// The tokenizer's added tokens that it holds.
    pub added_tokens: BTreeSet<u32>,
}

/// One file's share of a store.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub kind: Kind,
    /// Ids of a stream, or else rows.
    pub length: u64,
    pub found: Findings,
    offset: u64,
    first_row: u64,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    parts: Vec<Part>,
    index_offset: u64,
}

/// Writes a store front to back. Its errors, and no reader's, are of the kind `Other`.
pub struct Writer<'a> {
    out: BufWriter<Hashing<&'a mut dyn Write>>,
    index: BufWriter<SpooledTempFile>,
    parts: Vec<Part>,
    written: Extent,
    before_part: Extent,
}

#[derive(Clone, Copy, Default)]
struct Extent {
    bytes: u64,
    rows: u64,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self {
            out: BufWriter::with_capacity(BUFFER_BYTES, Hashing(out, Sha256::new())),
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

    /// Makes a part of all that was pushed since the last one.
    pub fn end_part(&mut self, kind: Kind, found: Findings) {
        let Extent { bytes: offset, rows: first_row } =
            std::mem::replace(&mut self.before_part, self.written);
        let length = match kind.is_stream() {
            true => (self.written.bytes - offset) / ID_BYTES,
            false => self.written.rows - first_row,
        };
        self.parts.push(Part { kind, length, found, offset, first_row });
    }

    pub fn finish(self) -> Result<()> {
        self.write_ending().map_err(write_failed)
    }

    fn write_ending(mut self) -> io::Result<()> {
        let mut index = self.index.into_inner()?;
        index.rewind()?;
        let index_offset = self.written.bytes;
        let contents_offset = index_offset + io::copy(&mut index, &mut self.out)?;
        serde_json::to_writer(&mut self.out, &Contents { parts: self.parts, index_offset })?;
        self.out.write_all(&contents_offset.to_le_bytes())?;
        let Hashing(out, hasher) = self.out.into_inner()?;
        out.write_all(&hasher.finalize())
    }
}

fn write_failed(cause: io::Error) -> Error {
    Error::other(format!("cannot write the tokenized data: {cause}"))
}

struct Hashing<W>(W, Sha256);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Where a store's bytes are.
pub enum Medium {
    Memory(Vec<u8>),
    File(File),
}

impl Medium {
    fn len(&self) -> io::Result<u64> {
        match self {
            Self::Memory(bytes) => Ok(bytes.len() as u64),
            Self::File(file) => Ok(file.metadata()?.len()),
        }
    }

    fn at(&self, offset: u64) -> Cursor<'_> {
        Cursor { medium: self, offset }
    }
}

/// Has its own position, so that threads can share one open file without a lock.
struct Cursor<'a> {
    medium: &'a Medium,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match self.medium {
            Medium::Memory(bytes) => {
                bytes.get(self.offset as usize..).unwrap_or_default().read(buffer)
            }
            Medium::File(file) => FileAt { file, offset: self.offset }.read(buffer),
        }?;
        self.offset += read as u64;
        Ok(read)
    }
}

/// A store whose checksum is right.
pub struct Store {
    medium: Medium,
    contents: Contents,
}

impl Store {
    /// Reads every byte once: a flipped bit would otherwise be trained on, or end a long run.
    pub fn open(medium: Medium) -> io::Result<Self> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong");
        let footer = medium.len()?.checked_sub(OFFSET_BYTES + DIGEST_BYTES).ok_or_else(damaged)?;
        let digest = sha256(medium.at(0).take(footer + OFFSET_BYTES))?;
        if digest != read_array(medium.at(footer + OFFSET_BYTES))? {
            return Err(damaged());
        }
        let offset = u64::from_le_bytes(read_array(medium.at(footer))?);
        let json = medium.at(offset).take(footer.saturating_sub(offset));
        let contents = serde_json::from_reader(BufReader::new(json))?;
        Ok(Self { medium, contents })
    }

    /// One for each file, in order.
    pub fn parts(&self) -> &[Part] {
        &self.contents.parts
    }

    /// `count` ids of a stream from `first` on, or as many as there are.
    pub fn ids(&self, part: &Part, first: u64, count: usize) -> io::Result<Vec<u32>> {
        let count = (part.length - first).min(count as u64) as usize;
        read_ids(self.medium.at(part.offset + first * ID_BYTES), count)
    }

    pub fn row(&self, part: &Part, row: u64) -> io::Result<Sequence> {
        read_row(self.medium.at(self.offset_of(part, row)?))
    }

    /// Some ids of a row, which may be a whole book.
    pub fn row_ids(&self, part: &Part, row: u64, ids: Range<usize>) -> io::Result<Vec<u32>> {
        let first = self.offset_of(part, row)? + (HEADER_WORDS + ids.start) as u64 * ID_BYTES;
        read_ids(self.medium.at(first), ids.len())
    }

    fn offset_of(&self, part: &Part, row: u64) -> io::Result<u64> {
        crate::faults::before("data: reading", "a row".as_ref())?;
        let entry = self.contents.index_offset + (part.first_row + row) * OFFSET_BYTES;
        read_array(self.medium.at(entry)).map(u64::from_le_bytes)
    }

    /// All rows in order, in far fewer reads than asking for each.
    pub fn rows(&self, part: &Part) -> impl Iterator<Item = io::Result<Sequence>> {
        let mut tokens = BufReader::with_capacity(BUFFER_BYTES, self.medium.at(part.offset));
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
    let (length, has_labels) = (header[0] as usize, header[1] != 0);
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
