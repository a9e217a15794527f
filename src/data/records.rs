//! Splits a stream of JSON into its rows, without ever holding the whole file.
//!
//! JSONL, arrays and indented objects differ only in what stands between the rows, so one reader
//! serves them all.

use serde_json::value::RawValue;

use super::reader::{Place, Reader, count_lines};
use crate::error::{Error, Result};

/// One JSON object, not yet interpreted.
pub struct Record {
    pub line: u64,
    pub json: String,
}

pub struct Records {
    reader: Reader,
    max_row_bytes: usize,
    buffer: String,
    /// How much of the buffer has been used up, and the line that this reaches.
    position: usize,
    line: u64,
    in_array: bool,
}

impl Records {
    pub fn new(reader: Reader, max_row_bytes: usize) -> Self {
        Self { reader, max_row_bytes, buffer: String::new(), position: 0, line: 1, in_array: false }
    }

    /// The next rows, until they hold `bytes`. Empty at the end of the file.
    pub fn next_batch(&mut self, bytes: usize) -> Result<Vec<Record>> {
        let (mut batch, mut held) = (Vec::new(), 0);
        while held < bytes && self.skip_to_row()? {
            let record = self.take_row()?;
            held += record.json.len();
            batch.push(record);
        }
        Ok(batch)
    }

    /// Whether there is another row.
    fn skip_to_row(&mut self) -> Result<bool> {
        loop {
            let Some(next) = self.rest().chars().next() else {
                if !self.reader.is_finished() {
                    self.read_more()?;
                    continue;
                }
                if self.in_array {
                    return Err(self.fault("the array has no closing ], so the file is cut off"));
                }
                return Ok(false);
            };
            match next {
                '{' => return Ok(true),
                '[' if !self.in_array => self.in_array = true,
                ']' if self.in_array => self.in_array = false,
                // Joining files leaves their byte-order marks, and on Windows a final Ctrl-Z.
                ',' | '\u{feff}' | '\x1a' => {}
                _ if next.is_whitespace() => {}
                _ => {
                    let found: String =
                        self.rest().chars().take_while(|&c| c != '\n').take(30).collect();
                    return Err(self.fault(&format!(
                        "found `{found}` where a row should start; each row must be a JSON \
                         object, such as {{\"text\": \"...\"}} or {{\"input_ids\": [...]}}"
                    )));
                }
            }
            self.position += next.len_utf8();
            self.line += u64::from(next == '\n');
        }
    }

    fn take_row(&mut self) -> Result<Record> {
        loop {
            // Stopping at a brace keeps a number that the buffer cuts short from looking broken.
            let (rest, finished) = (self.rest(), self.reader.is_finished());
            let end = if finished { rest.len() } else { rest.rfind('}').map_or(1, |at| at + 1) };
            let mut values = serde_json::Deserializer::from_str(&rest[..end]).into_iter();
            match values.next().expect("a row starts here") {
                Ok::<&RawValue, _>(row) if row.get().len() <= self.max_row_bytes => {
                    let record = Record { line: self.line, json: row.get().into() };
                    self.position += record.json.len();
                    self.line += count_lines(&record.json);
                    return Ok(record);
                }
                Err(cause) if finished || !cause.is_eof() => {
                    let mended = nulls_for_non_finite(&rest[..end]);
                    if mended == rest[..end] {
                        return Err(self.broken(&cause));
                    }
                    self.buffer.replace_range(self.position..self.position + end, &mended);
                }
                Err(_) if rest.len() <= self.max_row_bytes => self.read_more()?,
                _ => {
                    let limit = self.max_row_bytes >> 20;
                    return Err(self.fault(&format!(
                        "this row is larger than the limit of {limit} MiB; split it into several"
                    )));
                }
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
        self.fault(&format!(
            "this row is cut off or not valid JSON ({} at {at}); mend or remove it",
            reason(cause)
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
