//! What a file holds, judged by its name and its first bytes.
//!
//! Anything can be tokenized as running text, and a run on the wrong reading of a file looks
//! healthy. So text is what remains when no other form fits.

use std::fs::{self, File};
use std::path::Path;

use encoding_rs::Encoding;

use super::Place;
use super::bin::TokenFile;
use super::reader::{detect_encoding, read_up_to};
use super::table::Header;
use crate::data::columns::{Columns, FORMS};
use crate::error::{Error, Result};

const HEAD_BYTES: usize = 16 << 10;
const PARQUET_SIGNATURE: &[u8] = b"PAR1\x15";

const UNPACK: &str = "unpack it first";
const TO_ROWS: &str = "save it as CSV, JSONL or Parquet";
const TO_IDS: &str = "give the text that it was made from, or JSONL rows with `input_ids`";
const TO_TEXT: &str = "save its text as a UTF-8 file";

/// A form that is recognised only to be refused.
struct Unread {
    name: &'static str,
    /// Only ones that no text begins with.
    signatures: &'static [&'static [u8]],
    extensions: &'static [&'static str],
    fix: &'static str,
}

const fn unread(
    name: &'static str,
    signatures: &'static [&'static [u8]],
    extensions: &'static [&'static str],
    fix: &'static str,
) -> Unread {
    Unread { name, signatures, extensions, fix }
}

const UNREAD: [Unread; 11] = [
    unread("a gzip file", &[b"\x1f\x8b"], &["gz", "tgz"], UNPACK),
    unread("a Zstandard file", &[b"\x28\xb5\x2f\xfd"], &["zst"], UNPACK),
    unread("an xz file", &[b"\xfd7zXZ"], &["xz"], UNPACK),
    unread("a bzip2 file", &[b"BZh91AY&SY"], &["bz2"], UNPACK),
    unread("a spreadsheet", &[], &["xlsx", "xls", "ods"], TO_ROWS),
    unread(
        "a formatted document",
        &[b"%PDF-", b"{\\rtf"],
        &["pdf", "docx", "doc", "odt", "rtf", "epub"],
        TO_TEXT,
    ),
    unread("an archive", &[b"PK\x03\x04"], &["zip", "tar", "7z"], UNPACK),
    unread("an Arrow file", &[b"ARROW1\0"], &["arrow", "feather"], TO_ROWS),
    unread("a NumPy file", &[b"\x93NUMPY"], &["npy"], TO_IDS),
    unread("UTF-32 text", &[b"\xff\xfe\0\0", b"\0\0\xfe\xff"], &[], TO_TEXT),
    unread(
        "a Git LFS pointer",
        &[b"version https://git-lfs"],
        &[],
        "fetch the data with `git lfs pull`",
    ),
];

/// Column names that mark even a two-line file as a table.
const COLUMNS: [&str; 7] =
    ["text", "input_ids", "prompt", "completion", "instruction", "question", "messages"];

/// How a file is divided into examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// One stream, cut into windows.
    Text,
    /// The same, already tokenized.
    Tokens(TokenFile),
    Rows(Container),
}

/// How rows are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// Objects, one after another or in an array.
    Json,
    Table(Header),
    Parquet,
}

/// A file that can be read, and how.
#[derive(Debug)]
pub struct Source<'a> {
    pub path: &'a Path,
    pub bytes: u64,
    pub encoding: &'static Encoding,
    pub form: Form,
}

impl<'a> Source<'a> {
    pub fn detect(path: &'a Path, columns: &Columns) -> Result<Self> {
        let refuse = |what: &str, fix: &str| {
            Error::input(format!("{} is {what}, which Motley does not read; {fix}", path.display()))
        };
        let unreadable = |cause| Error::reading(path, format!("{cause}; check the path"));
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if metadata.is_dir() {
            let example = path.join("*.jsonl");
            return Err(refuse(
                "a folder",
                &format!("name its files, as in {}", example.display()),
            ));
        }
        if !metadata.is_file() {
            return Err(refuse("a pipe or a device", "save the data to a file first"));
        }

        let head = read_up_to(&File::open(path).map_err(unreadable)?, HEAD_BYTES, path)?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_named = |extensions: &[&str]| extensions.contains(&extension.as_str());
        // Two bytes could as well be a file's first token.
        let is_signed = |signature: &&[u8]| {
            head.starts_with(signature) && (signature.len() > 2 || !is_named(&["bin"]))
        };
        let is_unread =
            |form: &&Unread| is_named(form.extensions) || form.signatures.iter().any(is_signed);
        if let Some(form) = UNREAD.iter().find(is_unread) {
            return Err(refuse(form.name, form.fix));
        }

        let (bytes, encoding) = (metadata.len(), detect_encoding(&head));
        let text =
            encoding.decode_with_bom_removal(&head).0.replace("\r\n", "\n").replace('\r', "\n");
        let form = if is_named(&["parquet"]) || head.starts_with(PARQUET_SIGNATURE) {
            Form::Rows(Container::Parquet)
        } else if is_named(&["bin"]) {
            Form::Tokens(
                TokenFile::detect(&head, bytes).map_err(|fault| Error::reading(path, fault))?,
            )
        } else if is_binary(&text) {
            return Err(refuse(
                "a binary file",
                "give text or rows, or name a file of tokens .bin",
            ));
        } else if is_named(&["json", "jsonl", "ndjson"]) || is_json(&text) {
            Form::Rows(Container::Json)
        } else if text.trim().is_empty() {
            Form::Text
        } else if is_named(&["csv", "tsv"]) || is_table(&text, head.len() < HEAD_BYTES) {
            Form::Rows(Container::Table(
                Header::find(&text, columns).ok_or_else(|| no_header(path, &text))?,
            ))
        } else {
            Form::Text
        };
        Ok(Self { path, bytes, encoding, form })
    }

    /// What the file is, unless it is text or JSON, which go without saying.
    pub fn format(&self) -> Option<&'static str> {
        match self.form {
            Form::Text | Form::Rows(Container::Json) => None,
            Form::Tokens(file) => Some(file.name()),
            Form::Rows(Container::Table(header)) => Some(header.name()),
            Form::Rows(Container::Parquet) => Some("Parquet"),
        }
    }

    /// Names a [`Record`](super::Record)'s line.
    pub fn place(&self, line: u64) -> String {
        match self.form {
            Form::Rows(Container::Parquet) => format!("{}, row {line}", self.path.display()),
            _ => Place(self.path, line).to_string(),
        }
    }
}

fn no_header(path: &Path, head: &str) -> Error {
    let first = head.trim_start().lines().next().unwrap_or_default();
    Error::input(format!(
        "{} is a table that starts with `{first:.60}`; give it a header that names {FORMS}, or say \
         which columns to read, as in --columns prompt=question,completion=answer",
        path.display()
    ))
}

/// A tenth of random bytes are control characters; text has few but white space and colour codes.
fn is_binary(head: &str) -> bool {
    let is_control = |c: &char| c.is_ascii_control() && !c.is_whitespace() && *c != '\x1b';
    let controls = head.chars().filter(is_control).count();
    controls > 1 && controls > head.chars().count() / 32
}

/// Looks past the first line too, so that rows under a title get an error instead of being text.
fn is_json(head: &str) -> bool {
    let opens_rows = |text: &str| {
        let start: String = text.chars().filter(|c| !c.is_whitespace()).take(3).collect();
        ["{\"", "{'", "[{\"", "[{'", "[[{"].iter().any(|opening| start.starts_with(opening))
    };
    let lines = || head.lines().filter(|line| !line.trim().is_empty());
    opens_rows(head)
        || 2 * lines().filter(|line| opens_rows(line)).count() >= lines().count().max(1)
}

/// Whether one of the first lines is a header: spreadsheets often put a title above it.
fn is_table(head: &str, is_whole_file: bool) -> bool {
    let mut records = split_outside_quotes(head, '\n');
    // The head's last record is cut short, and so would have too few cells.
    if !is_whole_file {
        records.pop();
    }
    records.retain(|record| !record.trim().is_empty());
    (0..records.len().min(4)).any(|at| {
        let (header, rows) = (records[at], &records[at + 1..]);
        [',', ';', '\t'].into_iter().any(|delimiter| is_header(header, rows, delimiter))
    })
}

/// Whether `line` is a list of names, and most of the rows have a cell for each.
fn is_header(line: &str, rows: &[&str], delimiter: char) -> bool {
    let cells = split_outside_quotes(line, delimiter);
    let names = || cells.iter().map(|cell| cell.trim_matches('"')).filter(|name| !name.is_empty());
    let is_known = |name: &str| COLUMNS.contains(&name.trim().to_lowercase().as_str());
    // Prose has a space after its commas, and verse ends its lines with them.
    let is_name = |name: &str| {
        name.len() <= 32
            && !name.starts_with(' ')
            && name.chars().all(|c| c.is_alphanumeric() || " _-.:".contains(c))
    };
    let fitting =
        rows.iter().filter(|row| split_outside_quotes(row, delimiter).len() == cells.len());
    let fitting = fitting.count();
    cells.len() > 1
        && (2 * fitting > rows.len() || (rows.is_empty() && names().all(is_name)))
        && (names().any(is_known) || (fitting > 1 && names().count() > 1 && names().all(is_name)))
}

fn split_outside_quotes(text: &str, delimiter: char) -> Vec<&str> {
    let mut quoted = false;
    let is_delimiter = |c: char| {
        quoted ^= c == '"';
        c == delimiter && !quoted
    };
    text.split(is_delimiter).collect()
}
