//! The rows of a CSV or TSV file.

use std::io::{self, Read};

use csv::StringRecord;
use serde_json::{Map, Value};

use super::rows::{RawRow, RowSource, is_fence, too_large};
use crate::data::columns::Columns;
use crate::data::field_names::FieldName;
use crate::delimited::{self, DELIMITERS};
use crate::error::{Error, Result};
use crate::text_file::{TextReader, count_lines};

/// Text never holds a NUL, so with this delimiter every line is a single cell.
const NO_DELIMITER: u8 = 0;
/// How many lines are searched for the header. Spreadsheets often put a title above it.
const MAX_LINES_ABOVE: usize = 20;

/// Where a table names its columns, and what separates them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableHeader {
    lines_above: usize,
    delimiter: u8,
}

impl TableHeader {
    /// Finds the first line of `head` whose cells name the fields of some form of row.
    pub fn find(head: &str, columns: &Columns) -> Option<Self> {
        let lines = head.lines().take(MAX_LINES_ABOVE).enumerate();
        let mut headers = lines.filter_map(|(lines_above, line)| {
            let names_a_form = |&delimiter: &u8| {
                let cells = delimited::cells(line, delimiter);
                columns.complete_a_form(&cells.iter().map(unpadded).collect::<Vec<_>>())
            };
            let delimiter = [NO_DELIMITER].into_iter().chain(DELIMITERS).find(names_a_form)?;
            Some(Self { lines_above, delimiter })
        });
        headers.next()
    }

    pub fn name(self) -> &'static str {
        if self.delimiter == b'\t' { "TSV" } else { "CSV" }
    }
}

pub struct TableRows {
    parser: csv::Reader<RowBuffer>,
    delimiter: char,
    names: Vec<String>,
    /// Whether the header has a space after each delimiter. If so, spaces around cells are padding
    /// and not content.
    is_padded: bool,
    line: u64,
}

/// A row of the table, split into its cells.
struct SplitRow {
    /// The line that the row starts on.
    line: u64,
    /// An error here concerns only this row, which can be skipped.
    cells: Result<StringRecord>,
}

impl TableRows {
    pub fn new(mut reader: TextReader, header: TableHeader, max_row_bytes: usize) -> Result<Self> {
        let mut text = String::new();
        reader.read(&mut text, 1)?;
        let above: usize = text.split_inclusive('\n').take(header.lines_above).map(str::len).sum();
        let text =
            RowBuffer { reader, text, used: above, given: above, max_row_bytes, fault: None };
        let mut table = Self {
            parser: delimited::parser(header.delimiter).from_reader(text),
            delimiter: header.delimiter.into(),
            names: Vec::new(),
            is_padded: false,
            line: header.lines_above as u64 + 1,
        };
        if let Some(SplitRow { line, cells: names }) = table.next_cells()? {
            let names = names.map_err(|error| table.at(line, error))?;
            table.is_padded =
                names.len() > 1 && names.iter().skip(1).all(|name| name.starts_with(' '));
            table.names = names.iter().map(|name| unpadded(name).into()).collect();
        }
        Ok(table)
    }

    fn next_cells(&mut self) -> Result<Option<SplitRow>> {
        let mut cells = StringRecord::new();
        let start = self.parser.position().byte();
        let read = self.parser.read_record(&mut cells);
        let length = (self.parser.position().byte() - start) as usize;
        let text = self.parser.get_mut();
        if let Some(fault) = text.fault.take() {
            return Err(fault);
        }
        let spelled = &text.text[text.used..];
        let line = self.line + spelled.bytes().take_while(|&byte| byte == b'\n').count() as u64;
        match read {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(cause) => {
                return Err(self.at(line, Error::input(cause.to_string()).with_source(cause)));
            }
        }
        text.used += length;
        self.line += count_lines(&spelled[..length]);
        let spelled = spelled[..length].trim_matches('\n');
        if is_well_quoted(spelled, &cells, self.delimiter) {
            return Ok(Some(SplitRow { line, cells: Ok(cells) }));
        }
        let fault = Error::input(
            "a quoted cell is cut off or goes on after its closing quote; close it, and write \
             each \" inside it twice",
        );
        // The lines that the quote swallowed may be rows of their own. They could not be counted as
        // skipped, so the error is final.
        if spelled.contains('\n') {
            Err(self.at(line, fault))
        } else {
            Ok(Some(SplitRow { line, cells: Err(fault) }))
        }
    }

    fn to_json(&self, cells: &StringRecord) -> Result<String> {
        let needed = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |at| at + 1);
        if cells.len() < needed || cells.iter().skip(needed).any(|cell| !cell.trim().is_empty()) {
            return Err(Error::input(format!(
                "the header has {needed} columns but this row has {}; complete it, and put quotes \
                 around text that holds a {:?} or a line break",
                cells.len(),
                self.delimiter
            )));
        }
        let mut row = Map::new();
        for (number, (name, cell)) in (1..).zip(self.names.iter().zip(cells)) {
            let name = if name.is_empty() { format!("column {number}") } else { name.clone() };
            let cell = if self.is_padded { unpadded(cell) } else { cell };
            let value = if cell.is_empty() { Value::Null } else { cell.into() };
            let earlier = row.insert(name.clone(), value.clone());
            if earlier.is_some_and(|earlier| earlier != value)
                && !FieldName::new(&name).is_descriptive()
            {
                return Err(Error::input(format!("two columns are named `{name}`; remove one")));
            }
        }
        Ok(Value::Object(row).to_string())
    }

    fn at(&self, line: u64, error: Error) -> Error {
        error.within(self.parser.get_ref().reader.at_line(line))
    }
}

impl RowSource for TableRows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        while let Some(SplitRow { line, cells }) = self.next_cells()? {
            // Spreadsheets leave empty rows, and joining files repeats the header.
            let is_no_row = |cells: &StringRecord| {
                cells.iter().all(|cell| cell.trim().is_empty())
                    || cells.iter().map(unpadded).eq(&self.names)
                    || (cells.len() == 1 && is_fence(&cells[0]))
            };
            if !cells.as_ref().is_ok_and(is_no_row) {
                return Ok(Some(RawRow {
                    line,
                    json: cells.and_then(|cells| self.to_json(&cells)),
                }));
            }
        }
        Ok(None)
    }

    fn bytes_read(&self) -> u64 {
        self.parser.get_ref().reader.bytes_read()
    }
}

/// Removes the spaces around a cell, and the quotes that the parser overlooks after a space.
fn unpadded(cell: &str) -> &str {
    let bare = cell.trim_start_matches('\u{feff}').trim();
    let inside = bare.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inside.filter(|inside| cell.starts_with(' ') && !inside.contains('"')).unwrap_or(bare)
}

/// Whether `spelled`, the row's text in the file, is a correct way to write `cells`. The parser
/// accepts any text, so an unclosed quote would silently swallow the rows after it.
fn is_well_quoted(spelled: &str, cells: &StringRecord, delimiter: char) -> bool {
    let rest = cells.iter().try_fold(spelled, |rest, cell| {
        let rest = match rest.strip_prefix('"') {
            Some(rest) => rest.strip_prefix(&cell.replace('"', "\"\""))?.strip_prefix('"')?,
            None => rest.strip_prefix(cell)?,
        };
        Some(rest.strip_prefix(delimiter).unwrap_or(rest))
    });
    rest == Some("")
}

/// Feeds text to the CSV parser, and keeps the text of the current row so that its quotes can be
/// checked.
struct RowBuffer {
    reader: TextReader,
    text: String,
    /// Where in `text` the current row starts.
    used: usize,
    /// How much of `text` the parser has been given.
    given: usize,
    max_row_bytes: usize,
    /// An error from `reader`. It is kept here because the parser passes on only I/O errors.
    fault: Option<Error>,
}

impl Read for RowBuffer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.given - self.used > self.max_row_bytes {
            return Err(io::Error::other(too_large(self.max_row_bytes) + ", or close its quote"));
        }
        if self.given == self.text.len() {
            self.text.drain(..self.used);
            self.given -= std::mem::take(&mut self.used);
            self.fault = self.reader.read(&mut self.text, 1).err();
        }
        if self.fault.is_some() {
            return Ok(0);
        }
        let read = (&self.text.as_bytes()[self.given..]).read(buffer)?;
        self.given += read;
        Ok(read)
    }
}
