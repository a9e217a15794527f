//! Examples by number, from any number of files.

use std::path::{Path, PathBuf};

use super::cache::{Cache, read_failed};
use super::example::Example;
use super::form::Source;
use super::ingest::Ingest;
use super::store::{Kind, Part, Sequence, Store};
use super::summary::{Counts, Summary};
use super::tokenizer::Tokenizer;
use crate::error::{Error, Result};

/// What the run and its model can take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most ids in an example, which then has one input fewer.
    pub seq_len: usize,
    pub vocab_size: usize,
}

/// The examples of some files, in file order. Every one has been checked.
pub struct Dataset {
    store: Store,
    /// For each file, the examples in it and in those before it.
    ends: Vec<u64>,
    /// Opens every window of running text, as it opens every prompt that the model will see.
    start: Vec<u32>,
    seq_len: usize,
    summary: Summary,
}

impl Dataset {
    /// Reads and checks all of the files, so that no fault in them can end a run halfway.
    pub fn open(files: &[PathBuf], tokenizer: &Tokenizer, limits: Limits) -> Result<Self> {
        let ingest = Ingest::new(tokenizer, limits.vocab_size);
        Self::open_with(files, &ingest, limits.seq_len, &Cache::of_user())
    }

    pub(super) fn open_with(
        files: &[PathBuf],
        ingest: &Ingest,
        seq_len: usize,
        cache: &Cache,
    ) -> Result<Self> {
        let start = ingest.tokenizer.start().to_vec();
        let shortest = start.len().max(1) + 1;
        if seq_len < shortest {
            return Err(Error::input(format!(
                "a --seq-len of {seq_len} leaves no token to predict; give at least {shortest}"
            )));
        }
        if files.is_empty() {
            return Err(Error::input("there is no data; name a text or JSONL file with --data"));
        }
        let sources = files.iter().map(|path| Source::detect(path)).collect::<Result<Vec<_>>>()?;
        let store = cache.store(&sources, ingest)?;

        let reads_bytes = ingest.tokenizer.is_bytes();
        let mut summary = Summary { reads_bytes, seq_len, ..Summary::default() };
        let mut ends = Vec::new();
        for (path, part) in files.iter().zip(store.parts()) {
            let counts = match part.kind {
                Kind::Text => count_windows(part.length, start.len() as u64, seq_len as u64),
                Kind::TextRows | Kind::IdRows => count_rows(&store, part, seq_len)?,
            };
            if counts.trained_tokens == 0 {
                return Err(nothing_to_train(path, part, counts, seq_len));
            }
            summary.counts += counts;
            ends.push(summary.counts.examples);
            if !summary.kinds.contains(&part.kind) {
                summary.kinds.push(part.kind);
            }
        }
        Ok(Self { store, ends, start, seq_len, summary })
    }

    /// How many examples there are: at least one. Rows with nothing to train count too.
    pub fn len(&self) -> usize {
        self.summary.counts.examples as usize
    }

    /// Fails only if the disk does.
    pub fn example(&self, index: usize) -> Result<Example> {
        assert!(index < self.len(), "example {index} of {}", self.len());
        let file = self.ends.partition_point(|&end| end <= index as u64);
        let index = index as u64 - self.ends[..file].last().unwrap_or(&0);
        let part = &self.store.parts()[file];
        match part.kind {
            Kind::Text => {
                let stride = self.seq_len - self.start.len();
                let ids = self.store.ids(part, index * stride as u64, stride);
                Ok(Example::new(&[&self.start[..], &ids.map_err(read_failed)?].concat()))
            }
            Kind::TextRows | Kind::IdRows => {
                truncated(&self.store.row(part, index).map_err(read_failed)?, self.seq_len)
            }
        }
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }
}

fn truncated(row: &Sequence, seq_len: usize) -> Result<Example> {
    let length = row.ids.len().min(seq_len);
    match &row.labels {
        Some(labels) => Example::with_labels(&row.ids[..length], &labels[..length]),
        None => Ok(Example::new(&row.ids[..length])),
    }
}

fn count_windows(ids: u64, start_tokens: u64, seq_len: u64) -> Counts {
    let stride = seq_len - start_tokens;
    let (whole, rest) = (ids / stride, ids % stride);
    let keeps_rest = rest > 0 && start_tokens + rest >= 2;
    let examples = whole + u64::from(keeps_rest);
    let tokens = whole * seq_len + if keeps_rest { start_tokens + rest } else { 0 };
    let longest = tokens.min(seq_len);
    Counts { examples, tokens, trained_tokens: tokens - examples, longest, ..Counts::default() }
}

fn count_rows(store: &Store, part: &Part, seq_len: usize) -> Result<Counts> {
    let mut counts = Counts::default();
    for row in store.rows(part) {
        let row = row.map_err(read_failed)?;
        let trained_tokens = truncated(&row, seq_len)?.trained_tokens() as u64;
        counts += Counts {
            examples: 1,
            tokens: row.ids.len().min(seq_len) as u64,
            trained_tokens,
            truncated_rows: (row.ids.len() > seq_len).into(),
            longest: row.ids.len().min(seq_len) as u64,
            untrained_rows: (trained_tokens == 0).into(),
        };
    }
    Ok(counts)
}

fn nothing_to_train(path: &Path, part: &Part, counts: Counts, seq_len: usize) -> Error {
    let cause = if part.length == 0 {
        "it is empty; check the path, or leave the file out".into()
    } else if counts.truncated_rows > 0 {
        format!("every label in each row's first {seq_len} tokens is masked; raise --seq-len")
    } else if part.kind == Kind::IdRows {
        "every row is masked or has fewer than two ids; a row needs a label other than -100 after \
         its first"
            .into()
    } else {
        "it holds no text of two tokens or more; add text, or leave the file out".into()
    };
    Error::input(format!("{} has nothing to train on: {cause}", path.display()))
}
