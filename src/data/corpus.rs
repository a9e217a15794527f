//! A store cut into examples of a given length.

use std::ops::Range;

use super::cache::read_failed;
use super::example::Example;
use super::store::{Kind, Part, Sequence, Store};
use super::summary::Counts;
use crate::error::Result;

/// Every example of some files, numbered in file order.
pub struct Corpus {
    store: Store,
    /// For each file, the examples in it and in those before it.
    ends: Vec<u64>,
    /// Opens every window of running text, as it opens every prompt that the model will see.
    start: Vec<u32>,
    seq_len: usize,
}

/// An example before it is shifted.
pub struct Cut {
    pub sequence: Sequence,
    is_truncated: bool,
}

impl Corpus {
    pub fn new(store: Store, start: Vec<u32>, seq_len: usize) -> Self {
        let mut corpus = Self { store, ends: Vec::new(), start, seq_len };
        for part in corpus.store.parts() {
            corpus.ends.push(corpus.len() + corpus.examples_in(part));
        }
        corpus
    }

    pub fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn seq_len(&self) -> usize {
        self.seq_len
    }

    /// One for each file, in order.
    pub fn parts(&self) -> &[Part] {
        self.store.parts()
    }

    /// The kind of file that the example comes from, and the example.
    pub fn get(&self, number: u64) -> Result<(Kind, Cut)> {
        let file = self.ends.partition_point(|&end| end <= number);
        let (part, index) = (&self.parts()[file], number - self.numbers(file).start);
        let cut = match part.kind.is_stream() {
            true => self.window(part, index)?,
            false => self.truncated(self.store.row(part, index).map_err(read_failed)?),
        };
        Ok((part.kind, cut))
    }

    /// The wanted examples of one file, in far fewer reads than asking for each.
    pub fn scan(
        &self,
        file: usize,
        is_wanted: impl Fn(u64) -> bool,
        mut visit: impl FnMut(Cut) -> Result<()>,
    ) -> Result<()> {
        let (part, numbers) = (&self.parts()[file], self.numbers(file));
        if part.kind.is_stream() {
            let mut wanted = (0..).zip(numbers).filter(|&(_, number)| is_wanted(number));
            return wanted.try_for_each(|(index, _)| visit(self.window(part, index)?));
        }
        for (row, number) in self.store.rows(part).zip(numbers) {
            let row = row.map_err(read_failed)?;
            if is_wanted(number) {
                visit(self.truncated(row))?;
            }
        }
        Ok(())
    }

    fn numbers(&self, file: usize) -> Range<u64> {
        self.ends[..file].last().copied().unwrap_or(0)..self.ends[file]
    }

    /// Ids that were made elsewhere are trained as they stand.
    fn start_of(&self, part: &Part) -> &[u32] {
        if part.kind.is_ids() { &[] } else { &self.start }
    }

    fn examples_in(&self, part: &Part) -> u64 {
        if !part.kind.is_stream() {
            return part.length;
        }
        let start = self.start_of(part).len() as u64;
        let stride = self.seq_len as u64 - start;
        let rest = part.length % stride;
        part.length / stride + u64::from(rest > 0 && start + rest >= 2)
    }

    fn window(&self, part: &Part, index: u64) -> Result<Cut> {
        let start = self.start_of(part);
        let stride = self.seq_len - start.len();
        let ids = self.store.ids(part, index * stride as u64, stride).map_err(read_failed)?;
        let sequence = Sequence { ids: [start, &ids].concat(), labels: None };
        Ok(Cut { sequence, is_truncated: false })
    }

    fn truncated(&self, mut sequence: Sequence) -> Cut {
        let is_truncated = sequence.ids.len() > self.seq_len;
        sequence.ids.truncate(self.seq_len);
        sequence.labels.iter_mut().for_each(|labels| labels.truncate(self.seq_len));
        Cut { sequence, is_truncated }
    }
}

impl Cut {
    pub fn example(&self) -> Result<Example> {
        match &self.sequence.labels {
            Some(labels) => Example::with_labels(&self.sequence.ids, labels),
            None => Ok(Example::new(&self.sequence.ids)),
        }
    }

    /// Whether the token at this position enters the loss. Nothing predicts the first.
    pub fn is_trained(&self, at: usize) -> bool {
        at > 0 && self.sequence.labels.as_ref().is_none_or(|labels| labels[at].is_some())
    }

    pub fn counts(&self) -> Counts {
        let tokens = self.sequence.ids.len();
        let trained_tokens = (0..tokens).filter(|&at| self.is_trained(at)).count() as u64;
        Counts {
            examples: 1,
            tokens: tokens as u64,
            trained_tokens,
            truncated_rows: self.is_truncated.into(),
            untrained_rows: (trained_tokens == 0).into(),
            longest: tokens as u64,
        }
    }
}
