//! Files as people save them. Those that hold rows all give them as JSON objects.

mod bin;
mod form;
mod json;
mod parquet;
mod reader;
mod table;

use std::fmt;
use std::path::Path;

pub use self::form::{Container, Form, Source};
pub use self::json::{JsonRows, reason};
use self::parquet::ParquetRows;
pub use self::reader::{Reader, count_lines};
pub use self::table::TableRows;
use super::MAX_ROW_BYTES;
use super::columns::Columns;
use crate::error::Result;

/// One row, not yet interpreted.
pub struct Record {
    /// Its first line, or its number in a file without lines. From 1.
    pub line: u64,
    /// An error here concerns this row alone, and does not yet say where it is.
    pub json: Result<String>,
}

/// A file that is read a row at a time.
pub trait Rows {
    /// Fails if it cannot tell where the following row starts, so that nothing can be skipped.
    fn next_row(&mut self) -> Result<Option<Record>>;

    /// How much of the file lies behind.
    fn bytes_read(&self) -> u64;
}

pub fn open_rows(
    source: &Source,
    container: Container,
    columns: &Columns,
) -> Result<Box<dyn Rows>> {
    let text = || Reader::open(source.path, source.encoding);
    Ok(match container {
        Container::Json => Box::new(JsonRows::new(text()?, MAX_ROW_BYTES)),
        Container::Table(header) => Box::new(TableRows::new(text()?, header, MAX_ROW_BYTES)?),
        Container::Parquet => Box::new(ParquetRows::open(source, columns)?),
    })
}

/// A line of a file, from 1, as errors name it.
pub struct Place<'a>(pub &'a Path, pub u64);

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.0.display(), self.1)
    }
}

/// Data that a chat model wrote is often saved with the Markdown fence around it.
fn is_fence(line: &str) -> bool {
    let language = line.trim().strip_prefix("```");
    language.is_some_and(|language| language.chars().all(|c| c.is_ascii_alphabetic()))
}

fn too_large(max_row_bytes: usize) -> String {
    let limit = max_row_bytes >> 20;
    format!("this row is larger than the limit of {limit} MiB; split it into several")
}
