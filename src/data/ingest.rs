//! Tokenizes files into a store: a batch at a time, each batch on all cores.

use std::io::Write;
use std::ops::Range;

use rayon::prelude::*;

use super::files::{self, DataFile, FileFormat, MAX_ROW_BYTES, RawRow, RowSource};
use super::form::DataForm;
use super::options::ReadOptions;
use super::row::Row;
use super::store::{FileStats, SkippedRows, TokenStoreWriter};
use super::tokenizer::Tokenizer;
use super::{chunks, row};
use crate::error::{Error, Result};
use crate::setting::SKIP_BAD_ROWS;
use crate::text_file::{TextReader, count_lines};

/// A callback that is given the number of bytes read so far.
pub type OnProgress<'a> = &'a dyn Fn(u64);

/// Tokenizes the files of a data set, all with the same tokenizer and options.
pub struct Ingest<'a> {
    pub tokenizer: &'a Tokenizer,
    pub options: &'a ReadOptions,
    /// How much text is held in memory at once. It never changes the result.
    pub batch_bytes: usize,
}

/// A failure to tokenize running text.
struct TextError {
    /// A position in the text, on the line that causes the failure.
    offset: usize,
    error: Error,
}

impl<'a> Ingest<'a> {
    pub fn new(tokenizer: &'a Tokenizer, options: &'a ReadOptions) -> Self {
        // A batch has several chunks for each core, so that few cores stand idle at its end.
        let batch_bytes = rayon::current_num_threads() * (512 << 10);
        Self { tokenizer, options, batch_bytes }
    }

    /// Tokenizes all of `sources` into one store.
    pub fn write(
        &self,
        sources: &[DataFile],
        out: &mut dyn Write,
        progress: OnProgress,
    ) -> Result<()> {
        let mut store = TokenStoreWriter::new(out);
        let mut bytes_before = 0;
        for source in sources {
            let progress = &|bytes| progress(bytes_before + bytes);
            let mut found = FileStats::default();
            let mut push_ids = |ids: &[u32]| {
                found.added_tokens.extend(self.tokenizer.added_among(ids));
                store.push_ids(ids)
            };
            let kind = match source.format {
                FileFormat::Text => {
                    self.text(source.text()?, push_ids, progress)?;
                    DataForm::Text
                }
                FileFormat::Tokens(file) => {
                    file.read(
                        source.path,
                        source.content()?,
                        self.options.vocab_size,
                        |ids, bytes_read| {
                            progress(bytes_read);
                            push_ids(ids)
                        },
                    )?;
                    DataForm::Tokens
                }
                FileFormat::Rows(format) => {
                    let mut rows = files::open_rows(source, format, &self.options.columns)?;
                    self.rows(source, &mut *rows, &mut store, &mut found, progress)?
                }
            };
            store.end_part(kind, found);
            bytes_before += source.bytes;
        }
        store.finish()
    }

    fn text(
        &self,
        mut reader: TextReader,
        mut push_ids: impl FnMut(&[u32]) -> Result<()>,
        progress: OnProgress,
    ) -> Result<()> {
        let checked =
            self.tokenizer.check_vocabulary(self.tokenizer.start(), self.options.vocab_size);
        checked.map_err(|error| error.within(reader.path().display()))?;
        // `text` begins on `first_line`, and `text[..done]` is only there as context.
        let mut text = String::new();
        let mut done = 0;
        let mut first_line = 1;
        while !reader.is_finished() {
            reader.read(&mut text, self.batch_bytes)?;
            let at_offset = |at: usize| reader.at_line(first_line + count_lines(&text[..at]));
            let chunks = chunks::divide(&text, done, !reader.is_finished(), self.tokenizer);
            done = chunks.last().map_or(done, |chunk| chunk.end);
            if text.len() - done > MAX_ROW_BYTES {
                let limit = MAX_ROW_BYTES >> 20;
                let fault = format!("{limit} MiB follow without a word break; add line breaks");
                return Err(Error::input(fault).within(at_offset(done)));
            }
            let encoded: Vec<_> = chunks.into_par_iter().map(|at| self.chunk(&text, at)).collect();
            for ids in encoded {
                push_ids(
                    &ids.map_err(|TextError { offset, error }| error.within(at_offset(offset)))?,
                )?;
            }
            let used_up = chunks::context_start(&text, done);
            first_line += count_lines(text.drain(..used_up).as_str());
            done -= used_up;
            progress(reader.bytes_read());
        }
        Ok(())
    }

    /// Tokenizes one chunk of `text`. If that fails, it tries each line alone to find the one at
    /// fault.
    fn chunk(&self, text: &str, chunk: Range<usize>) -> Result<Vec<u32>, TextError> {
        let checked = |ids: Result<Vec<u32>>| {
            ids.and_then(|ids| {
                self.tokenizer.check_vocabulary(&ids, self.options.vocab_size).map(|()| ids)
            })
        };
        checked(chunks::encode(text, chunk.clone(), self.tokenizer)).map_err(|error| {
            let mut at = chunk.start;
            for line in text[chunk.clone()].split_inclusive('\n') {
                if let Err(error) = checked(self.tokenizer.encode(line)) {
                    return TextError { offset: at, error };
                }
                at += line.len();
            }
            TextError { offset: chunk.start, error }
        })
    }

    fn rows(
        &self,
        source: &DataFile,
        rows: &mut dyn RowSource,
        store: &mut TokenStoreWriter,
        found: &mut FileStats,
        progress: OnProgress,
    ) -> Result<DataForm> {
        let tokenize = |RawRow { line, json }| {
            (line, json.and_then(|json| row::tokenize(&json, self.tokenizer, self.options)))
        };
        let mut first_kind = None;
        let mut has_more = true;
        while has_more {
            let mut batch = Vec::new();
            let filled = self.fill(&mut batch, rows);
            // Errors are looked at in file order, so that the one reported is always the first.
            for (line, row) in batch.into_par_iter().map(tokenize).collect::<Vec<_>>() {
                match row {
                    Ok(Row { field_error: Some(error), .. }) => {
                        return Err(error.within(source.at_line(line)));
                    }
                    Ok(Row { kind, sequences, notes, field_error: None }) => {
                        // A row of another form is never skipped as bad, because the first row may
                        // be the odd one.
                        let first = *first_kind.get_or_insert(kind);
                        if kind != first {
                            let fault =
                                format!("{kind} follow {first}; give each form its own file");
                            return Err(Error::input(fault).within(source.at_line(line)));
                        }
                        found.notes.add(&notes);
                        for sequence in &sequences {
                            if sequence.ids.len() > found.longest_row {
                                found.longest_row = sequence.ids.len();
                                found.longest_line = line;
                            }
                            found.added_tokens.extend(self.tokenizer.added_among(&sequence.ids));
                            store.push_row(sequence)?;
                        }
                    }
                    Err(fault) if self.options.skips_bad_rows => {
                        let first = || SkippedRows {
                            rows: 0,
                            first_line: line,
                            first_fault: fault.to_string(),
                        };
                        found.skipped.get_or_insert_with(first).rows += 1;
                    }
                    // Skipping is suggested only after a good row. Before that, the fault may be
                    // the model's or the whole file's.
                    Err(fault) if first_kind.is_some() => {
                        let message = format!("{fault} ({SKIP_BAD_ROWS} leaves such rows out)");
                        return Err(Error::input(message)
                            .with_source(fault)
                            .within(source.at_line(line)));
                    }
                    Err(fault) => return Err(fault.within(source.at_line(line))),
                }
            }
            has_more = filled?;
            progress(rows.bytes_read());
        }
        match (first_kind, &found.skipped) {
            (None, Some(SkippedRows { first_line, first_fault, .. })) => {
                Err(Error::input(format!(
                    "every row is bad, and the first is {}: {first_fault}",
                    source.at_line(*first_line)
                )))
            }
            (kind, _) => Ok(kind.unwrap_or(DataForm::IdRows)),
        }
    }

    /// Fills `batch` with the next rows, and returns whether more rows may follow.
    fn fill(&self, batch: &mut Vec<RawRow>, rows: &mut dyn RowSource) -> Result<bool> {
        /// Roughly the memory that a bad row's error takes. Counting it keeps a file of bad rows
        /// from being held whole.
        const FAULT_BYTES: usize = 256;
        let mut bytes = 0;
        while bytes < self.batch_bytes {
            let Some(record) = rows.next_row()? else { return Ok(false) };
            bytes += record.json.as_ref().map_or(FAULT_BYTES, String::len);
            batch.push(record);
        }
        Ok(true)
    }
}
