//! Splits a stream of JSON into its rows, without ever holding the whole file.
//!
//! JSONL, arrays and indented objects differ only in what stands between the rows, so one reader
//! serves them all.

use serde_json::value::RawValue;

use super::rows::{RawRow, RowSource, is_fence, too_large};
use crate::error::{Error, Result};
use crate::text_file::{TextReader, count_lines};

pub struct JsonRows {
    reader: TextReader,
    max_row_bytes: usize,
    buffer: String,
    /// How many bytes of the buffer have been consumed.
    position: usize,
    /// The number of the line that `position` is on.
    line: u64,
    /// How far into that line `position` is, if the line has only white space before it.
    indent: Option<usize>,
    in_array: bool,
}

impl RowSource for JsonRows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        let Some(first) = self.skip_to_row()? else { return Ok(None) };
        let line = self.line;
        let row = if first == '{' {
            self.take_row()?
        } else {
            RawRow { line, json: Err(self.no_object()) }
        };
        if let Err(fault) = &row.json {
            // In an array on one line, nothing shows where the next row starts.
            if self.in_array && self.indent.is_none() || !self.skip_broken_row()? {
                return Err(fault.clone().within(self.reader.at_line(line)));
            }
        }
        Ok(Some(row))
    }

    fn bytes_read(&self) -> u64 {
        self.reader.bytes_read()
    }
}

impl JsonRows {
    pub fn new(reader: TextReader, max_row_bytes: usize) -> Self {
        let buffer = String::new();
        let indent = Some(0);
        Self { reader, max_row_bytes, buffer, position: 0, line: 1, indent, in_array: false }
    }

    /// Moves to the start of the next row, if there is one, and returns its first character.
    fn skip_to_row(&mut self) -> Result<Option<char>> {
        loop {
            let Some(next) = self.rest().chars().next() else {
                if !self.reader.is_finished() {
                    self.read_more()?;
                    continue;
                }
                if self.in_array {
                    return Err(self.fault("the array has no closing ], so the file is cut off"));
                }
                return Ok(None);
            };
            match next {
                '[' if !self.in_array => self.in_array = true,
                ']' if self.in_array => self.in_array = false,
                // Joining files leaves their byte-order marks, and on Windows a final Ctrl-Z.
                ',' | '\u{feff}' | '\x1a' => {}
                _ if next.is_whitespace() => {}
                '`' if self.skip_fence()? => continue,
                _ => return Ok(Some(next)),
            }
            self.position += next.len_utf8();
            self.line += u64::from(next == '\n');
            self.indent = match next {
                '\n' => Some(0),
                _ => self.indent.filter(|_| next.is_whitespace()).map(|indent| indent + 1),
            };
        }
    }

    /// Skips a Markdown code fence if one starts here, and returns whether it did.
    fn skip_fence(&mut self) -> Result<bool> {
        let length = self.line_length()?.unwrap_or(0);
        let line = self.rest()[..length].trim_end();
        let fence = is_fence(line).then_some(line.len());
        self.position += fence.unwrap_or(0);
        Ok(fence.is_some())
    }

    /// Takes the row that starts here. A broken row is returned with its error but is not consumed,
    /// so the caller must skip it.
    fn take_row(&mut self) -> Result<RawRow> {
        let line = self.line;
        loop {
            // Stopping at a brace keeps a number that the buffer cuts short from looking broken.
            let rest = self.rest();
            let finished = self.reader.is_finished();
            let end = if finished { rest.len() } else { rest.rfind('}').map_or(1, |at| at + 1) };
            let mut values = serde_json::Deserializer::from_str(&rest[..end]).into_iter();
            match values.next().expect("a row starts here") {
                Ok::<&RawValue, _>(row) if row.get().len() <= self.max_row_bytes => {
                    let json = row.get().to_owned();
                    self.position += json.len();
                    self.line += count_lines(&json);
                    self.indent = None;
                    return Ok(RawRow { line, json: Ok(json) });
                }
                Err(cause) if finished || !cause.is_eof() => {
                    // NaN is replaced only up to the line of the error, because after that line it
                    // is unknown which text is inside a string.
                    let lines = cause.line() - usize::from(cause.column() == 0);
                    let end = rest[..end].split_inclusive('\n').take(lines).map(str::len).sum();
                    let mended = nulls_for_non_finite(&rest[..end]);
                    if mended == rest[..end] {
                        return Ok(RawRow { line, json: Err(self.broken(&cause)) });
                    }
                    self.buffer.replace_range(self.position..self.position + end, &mended);
                }
                Err(_) if rest.len() <= self.max_row_bytes => self.read_more()?,
                _ => return Err(self.fault(&too_large(self.max_row_bytes))),
            }
        }
    }

    /// Moves past a broken row: its line, or all of its lines if it is indented over several.
    /// Returns false if the row's end cannot be found.
    fn skip_broken_row(&mut self) -> Result<bool> {
        let indent = self.indent.replace(0).unwrap_or(0);
        let Some(mut length) = self.line_length()? else { return Ok(false) };
        let is_indented = self.rest()[..length].trim() == "{";
        loop {
            self.line += count_lines(&self.rest()[..length]);
            self.position += length;
            let Some(next) = self.line_length()? else { return Ok(false) };
            let line = &self.rest()[..next];
            let text = self.rest()[..next].trim_start();
            let is_outside = line.len() - text.len() <= indent && text.starts_with(['{', ']']);
            if !is_indented || is_outside || line.is_empty() {
                return Ok(true);
            }
            length = next;
        }
    }

    /// The length of the rest of this line, with its line feed. None if that is over the limit of a
    /// row.
    fn line_length(&mut self) -> Result<Option<usize>> {
        loop {
            match self.rest().find('\n') {
                Some(at) => return Ok(Some(at + 1)),
                None if self.reader.is_finished() => return Ok(Some(self.rest().len())),
                None if self.rest().len() > self.max_row_bytes => return Ok(None),
                None => self.read_more()?,
            }
        }
    }

    fn rest(&self) -> &str {
        &self.buffer[self.position..]
    }

    /// Doubles the unconsumed text, so that all attempts to parse a long row together take linear
    /// time.
    fn read_more(&mut self) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.position));
        let held = self.buffer.len();
        self.reader.read(&mut self.buffer, held.min(self.max_row_bytes - held).max(1))
    }

    fn broken(&self, cause: &serde_json::Error) -> Error {
        // The parser counts lines from the start of the row.
        let noticed = self.line + cause.line() as u64 - 1;
        let at = match cause.column() {
            0 => format!("the end of line {}", noticed - 1),
            column if noticed == self.line => format!("byte {column} of the row"),
            column => format!("line {noticed}, column {column}"),
        };
        Error::input(format!(
            "this row is cut off or not valid JSON ({} at {at}); mend or remove it",
            reason(cause)
        ))
    }

    fn no_object(&self) -> Error {
        let found: String = self.rest().chars().take_while(|&c| c != '\n').take(30).collect();
        Error::input(format!(
            "found `{found}` where a row should start; each row must be a JSON object, such as \
             {{\"text\": \"...\"}} or {{\"messages\": [...]}}"
        ))
    }

    fn fault(&self, message: &str) -> Error {
        Error::input(message).within(self.reader.at_line(self.line))
    }
}

/// Replaces NaN and Infinity outside strings with null. JSON has neither, but Python writes them,
/// usually for a missing value in a field that is not trained on.
fn nulls_for_non_finite(json: &str) -> String {
    let mut in_string = false;
    let mut escaped = false;
    let is_quote = |c: char| {
        let is_quote = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        is_quote
    };
    let mut mended = String::with_capacity(json.len());
    for run in json.split_inclusive(is_quote) {
        if in_string {
            mended += run;
        } else {
            mended += &run
                .replace("-Infinity", "null")
                .replace("Infinity", "null")
                .replace("NaN", "null");
        }
        in_string = !in_string;
    }
    mended
}

/// The parser's message without its position, which counts from the row and not from the file.
pub fn reason(cause: &serde_json::Error) -> String {
    let message = cause.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason).into()
}
