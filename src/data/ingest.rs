//! Tokenizes files into a store: a batch at a time, each batch on all cores.

use std::io::Write;
use std::ops::Range;

use rayon::prelude::*;

use super::form::{Form, Source};
use super::reader::{Place, Reader, count_lines};
use super::records::{Record, Records};
use super::store::{Kind, Writer};
use super::tokenizer::Tokenizer;
use super::{MAX_ROW_BYTES, pieces, row};
use crate::error::{Error, Result};

/// What every file of a data set is tokenized with.
pub struct Ingest<'a> {
    pub tokenizer: &'a Tokenizer,
    pub vocab_size: usize,
    /// The text in memory at once. It never changes the result.
    pub batch_bytes: usize,
}

impl<'a> Ingest<'a> {
    pub fn new(tokenizer: &'a Tokenizer, vocab_size: usize) -> Self {
        // Several pieces for each core, so that few stand idle at the end of a batch.
        Self { tokenizer, vocab_size, batch_bytes: rayon::current_num_threads() * (512 << 10) }
    }

    /// Writes a whole store, with one part for each source.
    pub fn write(&self, sources: &[Source], out: &mut dyn Write) -> Result<()> {
        let mut store = Writer::new(out);
        for source in sources {
            let reader = Reader::open(source.path, source.encoding)?;
            let kind = match source.form {
                Form::Text => self.text(reader, &mut store)?,
                Form::Json => self.rows(source, Records::new(reader, MAX_ROW_BYTES), &mut store)?,
            };
            store.end_part(kind);
        }
        store.finish()
    }

    fn text(&self, mut reader: Reader, store: &mut Writer) -> Result<Kind> {
        let checked = self.tokenizer.check_vocabulary(self.tokenizer.start(), self.vocab_size);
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
                store.push_ids(&ids.map_err(|(at, error)| error.within(place(at)))?)?;
            }
            let used_up = pieces::context_start(&text, done);
            first_line += count_lines(text.drain(..used_up).as_str());
            done -= used_up;
        }
        Ok(Kind::Text)
    }

    /// An error comes with a position in the line that causes it.
    fn piece(&self, text: &str, piece: Range<usize>) -> Result<Vec<u32>, (usize, Error)> {
        let checked = |ids: Result<Vec<u32>>| {
            ids.and_then(|ids| self.tokenizer.check_vocabulary(&ids, self.vocab_size).map(|()| ids))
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

    fn rows(&self, source: &Source, mut records: Records, store: &mut Writer) -> Result<Kind> {
        let tokenize = |row: &Record| row::tokenize(&row.json, self.tokenizer, self.vocab_size);
        let mut first_kind = None;
        loop {
            let batch = records.next_batch(self.batch_bytes)?;
            if batch.is_empty() {
                return Ok(first_kind.unwrap_or(Kind::IdRows));
            }
            // Errors are looked at in file order, so that the one reported is always the same.
            let rows: Vec<_> = batch.par_iter().map(tokenize).collect();
            for (record, row) in batch.iter().zip(rows) {
                let place = || Place(source.path, record.line);
                let (kind, sequence) = row.map_err(|error| error.within(place()))?;
                let first = *first_kind.get_or_insert(kind);
                if kind != first {
                    let fault = format!("{kind} follow {first}; give each form its own file");
                    return Err(Error::input(fault).within(place()));
                }
                store.push_row(&sequence)?;
            }
        }
    }
}
