//! How CSV and its relatives are split into cells, for data files and schedule files alike.

use csv::{ReaderBuilder, StringRecord};

/// The characters that may separate cells, in the order in which to try them. The semicolon is last
/// because a cell of a schedule may hold one, whatever the file's delimiter is.
pub const DELIMITERS: [u8; 4] = *b",\t|;";

/// A parser that treats a header like any other row, and allows rows of different lengths.
pub fn parser(delimiter: u8) -> ReaderBuilder {
    let mut parser = ReaderBuilder::new();
    parser.delimiter(delimiter).has_headers(false).flexible(true);
    parser
}

/// Splits text that is already in memory into rows of cells. Empty lines are skipped.
pub fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    // The parser fails only on I/O, invalid UTF-8 or uneven rows, and none of those can occur here.
    parser(delimiter).from_reader(text.as_bytes()).into_records().map_while(Result::ok)
}

/// Splits one line into its cells.
pub fn cells(line: &str, delimiter: u8) -> StringRecord {
    rows(line, delimiter).next().unwrap_or_default()
}
