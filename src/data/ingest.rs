//! Tokenizes files into a store: a batch at a time, each batch on all cores.

use std::io::Write;
use std::ops::Range;

use rayon::prelude::*;

use super::files::{self, Form, Place, Reader, Record, Rows, Source, count_lines};
use super::options::ReadOptions;
use super::row::Row;
use super::store::{Findings, Kind, Skipped, Writer};
use super::tokenizer::Tokenizer;
use super::{MAX_ROW_BYTES, pieces, row};
use crate::error::{Error, Result};

/// Is told how many bytes have been read.
pub type Progress<'a> = &'a dyn Fn(u64);

/// What every file of a data set is tokenized with.
pub struct Ingest<'a> {
    pub tokenizer: &'a Tokenizer,
    pub options: &'a ReadOptions,
    /// The text in memory at once. It never changes the result.
    pub batch_bytes: usize,
}

impl<'a> Ingest<'a> {
    pub fn new(tokenizer: &'a Tokenizer, options: &'a ReadOptions) -> Self {
        // Several pieces for each core, so that few stand idle at the end of a batch.
        let batch_bytes = rayon::current_num_threads() * (512 << 10);
        Self { tokenizer, options, batch_bytes }
    }

    /// Writes a whole store, with one part for each source.
    pub fn write(&self, sources: &[Source], out: &mut dyn Write, progress: Progress) -> Result<()> {
        let (mut store, mut bytes_before) = (Writer::new(out), 0);
        for source in sources {
            let progress = &|bytes| progress(bytes_before + bytes);
            let mut found = Findings::default();
            let mut push_ids = |ids: &[u32]| {
                found.added_tokens.extend(self.tokenizer.added_among(ids));
                store.push_ids(ids)
            };
            let kind = match source.form {
                Form::Text => {
                    self.text(Reader::open(source.path, source.encoding)?, push_ids, progress)?;
                    Kind::Text
                }
                Form::Tokens(file) => {
                    file.read(source.path, self.options.vocab_size, |ids, bytes_read| {
                        progress(bytes_read);
                        push_ids(ids)
                    })?;
                    Kind::Tokens
                }
                Form::Rows(container) => {
                    let mut rows = files::open_rows(source, container, &self.options.columns)?;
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
        mut reader: Reader,
        mut push_ids: impl FnMut(&[u32]) -> Result<()>,
        progress: Progress,
    ) -> Result<()> {
        let checked =
            self.tokenizer.check_vocabulary(self.tokenizer.start(), self.options.vocab_size);
        checked.map_err(|error| error.within(reader.path().display()))?;
        // `text` begins on `first_line`, and `text[..done]` is only there as context.
        let (mut text, mut done, mut first_line) = (String::new(), 0, 1);
        while !reader.is_finished() {
            reader.read(&mut text, self.batch_bytes)?;
            let place = |at: usize| Place(reader.path(), first_line + count_lines(&text[..at]));
            let pieces = pieces::divide(&text, done, !reader.is_finished(), self.tokenizer);
            done = pieces.last().map_or(done, |piece| piece.end);
            if text.len() - done > MAX_ROW_BYTES {
                let limit = MAX_ROW_BYTES >> 20;
                let fault = format!("{limit} MiB follow without a word break; add line breaks");
                return Err(Error::input(fault).within(place(done)));
            }
            let encoded: Vec<_> = pieces.into_par_iter().map(|at| self.piece(&text, at)).collect();
            for ids in encoded {
                push_ids(&ids.map_err(|(at, error)| error.within(place(at)))?)?;
            }
            let used_up = pieces::context_start(&text, done);
            first_line += count_lines(text.drain(..used_up).as_str());
            done -= used_up;
            progress(reader.bytes_read());
        }
        Ok(())
    }

    /// An error comes with a position in the line that causes it.
    fn piece(&self, text: &str, piece: Range<usize>) -> Result<Vec<u32>, (usize, Error)> {
        let checked = |ids: Result<Vec<u32>>| {
            ids.and_then(|ids| {
                self.tokenizer.check_vocabulary(&ids, self.options.vocab_size).map(|()| ids)
            })
        };
        checked(pieces::encode(text, piece.clone(), self.tokenizer)).map_err(|error| {
            let mut at = piece.start;
            for line in text[piece.clone()].split_inclusive('\n') {
                if let Err(error) = checked(self.tokenizer.encode(line)) {
                    return (at, error);
                }
                at += line.len();
            }
            (piece.start, error)
        })
    }

    fn rows(
        &self,
        source: &Source,
        rows: &mut dyn Rows,
        store: &mut Writer,
        found: &mut Findings,
        progress: Progress,
    ) -> Result<Kind> {
        let tokenize = |Record { line, json }| {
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
                    Ok(Row { unsettled: Some(error), .. }) => {
                        return Err(error.within(source.place(line)));
                    }
                    Ok(Row { kind, sequences, notes, unsettled: None }) => {
                        // Never skipped: the stray row may well be the first.
                        let first = *first_kind.get_or_insert(kind);
                        if kind != first {
                            let fault =
                                format!("{kind} follow {first}; give each form its own file");
                            return Err(Error::input(fault).within(source.place(line)));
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
                        let first = || Skipped {
                            rows: 0,
                            first_line: line,
                            first_fault: fault.to_string(),
                        };
                        found.skipped.get_or_insert_with(first).rows += 1;
                    }
                    // Until a row has been good, the fault may be the model's or the whole file's.
                    Err(fault) if first_kind.is_some() => {
                        let fault = format!("{fault} (--skip-bad-rows leaves such rows out)");
                        return Err(Error::input(fault).within(source.place(line)));
                    }
                    Err(fault) => return Err(fault.within(source.place(line))),
                }
            }
            has_more = filled?;
            progress(rows.bytes_read());
        }
        match (first_kind, &found.skipped) {
            (None, Some(Skipped { first_line, first_fault, .. })) => Err(Error::input(format!(
                "every row is bad, and the first is {}: {first_fault}",
                source.place(*first_line)
            ))),
            (kind, _) => Ok(kind.unwrap_or(Kind::IdRows)),
        }
    }

    /// Whether more rows may follow.
    fn fill(&self, batch: &mut Vec<Record>, rows: &mut dyn Rows) -> Result<bool> {
        /// About what a fault takes, so that a file of nothing else is not held whole.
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
