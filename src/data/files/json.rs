//! Splits a stream of JSON into its rows, without ever holding the whole file.
//!
//! JSONL, arrays and indented objects differ only in what stands between the rows, so one reader
//! serves them all.

use serde_json::value::RawValue;

use super::reader::{Reader, count_lines};
use super::{Place, Record, Rows, is_fence, too_large};
use crate::error::{Error, Result};

pub struct JsonRows {
    reader: Reader,
    max_row_bytes: usize,
    buffer: String,
    /// How much of the buffer has been used up, and the line that this reaches.
    position: usize,
    line: u64,
    /// How much of that line lies behind, if it is all white space.
    indent: Option<usize>,
    in_array: bool,
}

impl Rows for JsonRows {
    fn next_row(&mut self) -> Result<Option<Record>> {
        let Some(first) = self.skip_to_row()? else { return Ok(None) };
        let line = self.line;
        let json = if first == '{' { self.take_row()? } else { Err(self.no_object()) };
        if let Err(fault) = &json {
            // In an array on one line, nothing shows where the next row starts.
            if self.in_array && self.indent.is_none() || !self.skip_broken_row()? {
                return Err(fault.clone().within(Place(self.reader.path(), line)));
            }
        }
        Ok(Some(Record { line, json }))
    }

    fn bytes_read(&self) -> u64 {
        self.reader.bytes_read()
    }
}

impl JsonRows {
    pub fn new(reader: Reader, max_row_bytes: usize) -> Self {
        let (buffer, indent) = (String::new(), Some(0));
        Self { reader, max_row_bytes, buffer, position: 0, line: 1, indent, in_array: false }
    }

    /// The first character of the next row, if there is one.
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

    /// Whether there was one.
    fn skip_fence(&mut self) -> Result<bool> {
        let length = self.line_length()?.unwrap_or(0);
        let line = self.rest()[..length].trim_end();
        let fence = is_fence(line).then_some(line.len());
        self.position += fence.unwrap_or(0);
        Ok(fence.is_some())
    }

    /// The inner error is that of a broken row, which is left where it stands.
    fn take_row(&mut self) -> Result<Result<String>> {
        loop {
            // Stopping at a brace keeps a number that the buffer cuts short from looking broken.
            let (rest, finished) = (self.rest(), self.reader.is_finished());
            let end = if finished { rest.len() } else { rest.rfind('}').map_or(1, |at| at + 1) };
            let mut values = serde_json::Deserializer::from_str(&rest[..end]).into_iter();
            match values.next().expect("a row starts here") {
                Ok::<&RawValue, _>(row) if row.get().len() <= self.max_row_bytes => {
                    let json = row.get().to_owned();
                    self.position += json.len();
                    self.line += count_lines(&json);
                    self.indent = None;
                    return Ok(Ok(json));
                }
                Err(cause) if finished || !cause.is_eof() => {
                    // Past the line of the fault, a quote may close a string or open one.
                    let lines = cause.line() - usize::from(cause.column() == 0);
                    let end = rest[..end].split_inclusive('\n').take(lines).map(str::len).sum();
                    let mended = nulls_for_non_finite(&rest[..end]);
                    if mended == rest[..end] {
                        return Ok(Err(self.broken(&cause)));
                    }
                    self.buffer.replace_range(self.position..self.position + end, &mended);
                }
                Err(_) if rest.len() <= self.max_row_bytes => self.read_more()?,
                _ => return Err(self.fault(&too_large(self.max_row_bytes))),
            }
        }
    }

    /// Moves past the row's line, and past the indented lines of a row that has several. False if
    /// the row's end cannot be told.
    fn skip_broken_row(&mut self) -> Result<bool> {
        let indent = self.indent.replace(0).unwrap_or(0);
        let Some(mut length) = self.line_length()? else { return Ok(false) };
        let is_indented = self.rest()[..length].trim() == "{";
        loop {
            self.line += count_lines(&self.rest()[..length]);
            self.position += length;
            let Some(next) = self.line_length()? else { return Ok(false) };
            let (line, text) = (&self.rest()[..next], self.rest()[..next].trim_start());
            let is_outside = line.len() - text.len() <= indent && text.starts_with(['{', ']']);
            if !is_indented || is_outside || line.is_empty() {
                return Ok(true);
            }
            length = next;
        }
    }

    /// What is left of the line, with its end, unless that is more than a row may take.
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

    /// Doubles what is unread, so that all attempts at a long row together cost linear time.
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
        Error::input(message).within(Place(self.reader.path(), self.line))
    }
}

/// JSON has no NaN or Infinity, but Python writes them, as a rule for a missing value in a field
/// that is not trained on.
fn nulls_for_non_finite(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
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

/// The parser's message without its position, which is not one in the file.
pub fn reason(cause: &serde_json::Error) -> String {
    let message = cause.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason).into()
}
