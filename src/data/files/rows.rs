//! What the readers of JSON, CSV and Parquet rows have in common.

use crate::error::Result;

/// The largest row, and the longest stretch of running text without a word break. A row of a
/// million ids with their labels takes a quarter of this.
pub const MAX_ROW_BYTES: usize = 64 << 20;

/// One row as its file holds it, before its fields are interpreted.
pub struct RawRow {
    /// The line that the row starts on, or in Parquet the row's number. Both count from 1.
    pub line: u64,
    /// The row as a JSON object. An error here concerns only this row, which can be skipped. The
    /// error does not name the file or the line yet.
    pub json: Result<String>,
}

/// A file that is read one row at a time.
pub trait RowSource {
    /// Returns the next row, or None at the end of the file. It fails if it cannot tell where the
    /// following row starts, because then the bad row cannot be skipped.
    fn next_row(&mut self) -> Result<Option<RawRow>>;

    /// How many bytes of the file have been read, for reporting progress.
    fn bytes_read(&self) -> u64;
}

/// Whether the line opens or closes a Markdown code block. Data that a chat model wrote is often
/// saved with those lines around it.
pub fn is_fence(line: &str) -> bool {
    let language = line.trim().strip_prefix("```");
    language.is_some_and(|language| language.chars().all(|c| c.is_ascii_alphabetic()))
}

/// The message for a row that is over the limit.
pub fn too_large(max_row_bytes: usize) -> String {
    let limit = max_row_bytes >> 20;
    format!("this row is larger than the limit of {limit} MiB; split it into several")
}
