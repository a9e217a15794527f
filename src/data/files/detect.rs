//! Decides a data file's format from its name and its first bytes.
//!
//! Any text can be tokenized as running text, and a run that misreads its file in that way looks
//! healthy. So a file is running text only when no other format fits.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use csv::StringRecord;

use super::bin::TokenFile;
use super::compression::{Compression, content_extension};
use super::table::TableHeader;
use crate::data::columns::Columns;
use crate::data::row_form::FORMS;
use crate::delimited::{self, DELIMITERS};
use crate::error::{Error, Result};
use crate::file_content::FileContent;
use crate::setting::COLUMNS;
use crate::text_file::{FileLine, TextReader, read_up_to};

const HEAD_BYTES: usize = 16 << 10;
const PARQUET_SIGNATURE: &[u8] = b"PAR1\x15";

const UNPACK: &str = "unpack it first";
const TO_ROWS: &str = "save it as CSV, JSONL or Parquet";
const TO_IDS: &str = "give the text that it was made from, or JSONL rows with `input_ids`";
const TO_TEXT: &str = "save its text as a UTF-8 file";

/// A format that is recognised only so that the refusal can name it.
struct UnsupportedFormat {
    name: &'static str,
    /// Bytes that such a file begins with, and that no ordinary text begins with.
    signatures: &'static [&'static [u8]],
    extensions: &'static [&'static str],
    /// What the user should do instead.
    fix: &'static str,
}

const fn unsupported(
    name: &'static str,
    signatures: &'static [&'static [u8]],
    extensions: &'static [&'static str],
    fix: &'static str,
) -> UnsupportedFormat {
    UnsupportedFormat { name, signatures, extensions, fix }
}

static UNSUPPORTED: [UnsupportedFormat; 9] = [
    unsupported("an xz file", &[b"\xfd7zXZ"], &["xz"], UNPACK),
    unsupported("a bzip2 file", &[b"BZh91AY&SY"], &["bz2"], UNPACK),
    unsupported("a spreadsheet", &[], &["xlsx", "xls", "ods"], TO_ROWS),
    unsupported(
        "a formatted document",
        &[b"%PDF-", b"{\\rtf"],
        &["pdf", "docx", "doc", "odt", "rtf", "epub"],
        TO_TEXT,
    ),
    unsupported("an archive", &[b"PK\x03\x04"], &["zip", "tar", "tgz", "7z"], UNPACK),
    unsupported("an Arrow file", &[b"ARROW1\0"], &["arrow", "feather"], TO_ROWS),
    unsupported("a NumPy file", &[b"\x93NUMPY"], &["npy"], TO_IDS),
    unsupported("UTF-32 text", &[b"\xff\xfe\0\0", b"\0\0\xfe\xff"], &[], TO_TEXT),
    unsupported(
        "a Git LFS pointer",
        &[b"version https://git-lfs"],
        &[],
        "fetch the data with `git lfs pull`",
    ),
];

/// Column names that mark even a two-line file as a table.
const KNOWN_COLUMNS: [&str; 7] =
    ["text", "input_ids", "prompt", "completion", "instruction", "question", "messages"];

/// How a file is divided into examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    /// Running text: one stream, which is cut into windows.
    Text,
    /// One stream of token ids, which is cut into windows too.
    Tokens(TokenFile),
    /// Rows, each of which holds an example.
    Rows(RowFormat),
}

/// How rows are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowFormat {
    /// Objects, one after another or in an array.
    Json,
    Table(TableHeader),
    Parquet,
}

/// A data file whose format has been recognised.
#[derive(Debug)]
pub struct DataFile<'a> {
    pub path: &'a Path,
    /// The size of the file on the disk.
    pub bytes: u64,
    pub compression: Option<Compression>,
    pub format: FileFormat,
}

impl<'a> DataFile<'a> {
    pub fn detect(path: &'a Path, columns: &Columns) -> Result<Self> {
        let refuse = |what: &str, fix: &str| refusal(path, what, fix);
        let unreadable = |cause: std::io::Error| {
            Error::reading(path, format!("{cause}; check the path")).with_source(cause)
        };
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(refuse("a pipe or a device", "save the data to a file first"));
        }

        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let extension = content_extension(&name);
        // In a file of tokens, a signature may just be the first tokens.
        let compression_of =
            |head: &[u8], is_tokens: bool| Compression::detect(head).filter(|_| !is_tokens);
        let stored_head = read_up_to(File::open(path).map_err(unreadable)?, HEAD_BYTES, path)?;
        let compression = compression_of(&stored_head, name.to_lowercase().ends_with(".bin"));
        let mut file = Self { path, bytes: metadata.len(), compression, format: FileFormat::Text };

        let head = read_up_to(file.content()?, HEAD_BYTES, path)?;
        if compression_of(&head, extension == "bin").is_some() {
            return Err(refuse("compressed twice", UNPACK));
        }
        let is_named = |extensions: &[&str]| extensions.contains(&extension.as_str());
        let is_signed = |signature: &&[u8]| head.starts_with(signature);
        let is_unsupported = |form: &&UnsupportedFormat| {
            is_named(form.extensions) || form.signatures.iter().any(is_signed)
        };
        if let Some(form) = UNSUPPORTED.iter().find(is_unsupported) {
            return Err(refuse(form.name, form.fix));
        }

        file.format = if is_named(&["parquet"]) || head.starts_with(PARQUET_SIGNATURE) {
            FileFormat::Rows(RowFormat::Parquet)
        } else if is_named(&["bin"]) {
            let tokens = TokenFile::detect(&head, file.content_bytes(u64::MAX)?);
            FileFormat::Tokens(tokens.map_err(|fault| Error::reading(path, fault))?)
        } else {
            text_format(file.text()?, &extension, columns)?
        };
        Ok(file)
    }

    /// Streams the file's bytes, unpacked.
    pub fn content(&self) -> Result<FileContent> {
        match self.compression {
            Some(compression) => FileContent::through(self.path, |file| compression.unpack(file)),
            None => FileContent::open(self.path),
        }
    }

    pub fn text(&self) -> Result<TextReader> {
        Ok(TextReader::new(self.path, self.content()?))
    }

    /// The size of its [`content`](Self::content), up to `limit`. A compressed file is read to find it.
    pub fn content_bytes(&self, limit: u64) -> Result<u64> {
        if self.compression.is_none() {
            return Ok(self.bytes.min(limit));
        }
        io::copy(&mut self.content()?.take(limit), &mut io::sink())
            .map_err(|cause| Error::reading(self.path, cause))
    }

    /// The name of the format for the summary. Text and JSON are the usual ones, and are not named.
    pub fn format_name(&self) -> Option<&'static str> {
        match self.format {
            FileFormat::Text | FileFormat::Rows(RowFormat::Json) => None,
            FileFormat::Tokens(file) => Some(file.name()),
            FileFormat::Rows(RowFormat::Table(header)) => Some(header.name()),
            FileFormat::Rows(RowFormat::Parquet) => Some("Parquet"),
        }
    }

    /// Names the file and the [`line`](super::RawRow::line) of one of its rows, for an error.
    pub fn at_line(&self, line: u64) -> String {
        match self.format {
            FileFormat::Rows(RowFormat::Parquet) => format!("{}, row {line}", self.path.display()),
            _ => FileLine { path: self.path, line }.to_string(),
        }
    }
}

fn refusal(path: &Path, what: &str, fix: &str) -> Error {
    Error::input(format!("{} is {what}, which Motley does not read; {fix}", path.display()))
}

fn unsupported_with(extension: &str) -> Option<&'static UnsupportedFormat> {
    UNSUPPORTED.iter().find(|form| form.extensions.contains(&extension))
}

pub fn is_unsupported_extension(extension: &str) -> bool {
    unsupported_with(extension).is_some()
}

/// Refuses a file by its name alone, before it is downloaded.
pub fn refuse_by_extension(name: &str) -> Result<()> {
    let form = unsupported_with(&content_extension(name));
    form.map_or(Ok(()), |form| Err(refusal(name.as_ref(), form.name, form.fix)))
}

/// Tells whether a text file holds JSON rows, a table or running text.
fn text_format(mut reader: TextReader, extension: &str, columns: &Columns) -> Result<FileFormat> {
    let is_named_json = ["json", "jsonl", "ndjson"].contains(&extension);
    let is_named_table = ["csv", "tsv"].contains(&extension);
    let mut text = String::new();
    reader.read(&mut text, HEAD_BYTES).map_err(|error| {
        let is_named_text = is_named_json || is_named_table || extension == "txt";
        if is_named_text { error } else { error.with_advice("If it holds tokens, name it .bin") }
    })?;
    let head = &text[..text.floor_char_boundary(HEAD_BYTES)];

    if is_named_json || is_json(head) {
        Ok(FileFormat::Rows(RowFormat::Json))
    } else if head.trim().is_empty() {
        Ok(FileFormat::Text)
    } else if is_named_table || is_table(head, text.len() < HEAD_BYTES) {
        let header =
            TableHeader::find(head, columns).ok_or_else(|| no_header(reader.path(), head))?;
        Ok(FileFormat::Rows(RowFormat::Table(header)))
    } else {
        Ok(FileFormat::Text)
    }
}

fn no_header(path: &Path, head: &str) -> Error {
    let first = head.trim_start().lines().next().unwrap_or_default();
    Error::input(format!(
        "{} is a table that starts with `{first:.60}`; give it a header that names {FORMS}, or say \
         which columns to read, as in {COLUMNS} prompt=question,completion=answer",
        path.display()
    ))
}

/// Whether the text opens with a JSON row, or half of its lines do. The second test makes rows
/// under a title an error, where they would otherwise be trained as running text.
fn is_json(head: &str) -> bool {
    let opens_rows = |text: &str| {
        let start: String = text.chars().filter(|c| !c.is_whitespace()).take(3).collect();
        ["{\"", "{'", "[{\"", "[{'", "[[{"].iter().any(|opening| start.starts_with(opening))
    };
    let lines = || head.lines().filter(|line| !line.trim().is_empty());
    opens_rows(head)
        || 2 * lines().filter(|line| opens_rows(line)).count() >= lines().count().max(1)
}

/// Whether one of the first four rows is a table's header. Spreadsheets often put a title above it.
fn is_table(head: &str, is_whole_file: bool) -> bool {
    // Markdown draws its tables with bars, and such a document is running text.
    let mut delimiters = DELIMITERS.into_iter().filter(|&delimiter| delimiter != b'|');
    delimiters.any(|delimiter| {
        let mut rows: Vec<_> = delimited::rows(head, delimiter).collect();
        // The head's last row is cut short, and so would have too few cells.
        if !is_whole_file {
            rows.pop();
        }
        rows.retain(|row| !row.as_slice().trim().is_empty());
        (0..rows.len().min(4)).any(|at| is_header(&rows[at], &rows[at + 1..]))
    })
}

/// Whether `cells` are a list of names, and most of the `rows` below have a cell for each name.
fn is_header(cells: &StringRecord, rows: &[StringRecord]) -> bool {
    let names = || cells.iter().filter(|name| !name.is_empty());
    let is_known = |name: &str| KNOWN_COLUMNS.contains(&name.trim().to_lowercase().as_str());
    // Prose has a space after its commas, and verse ends its lines with them.
    let is_name = |name: &str| {
        name.len() <= 32
            && !name.starts_with(' ')
            && name.chars().all(|c| c.is_alphanumeric() || " _-.:".contains(c))
    };
    let fitting = rows.iter().filter(|row| row.len() == cells.len()).count();
    cells.len() > 1
        && (2 * fitting > rows.len() || (rows.is_empty() && names().all(is_name)))
        && (names().any(is_known) || (fitting > 1 && names().count() > 1 && names().all(is_name)))
}
