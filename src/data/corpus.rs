//! A store cut into examples of a given length.

use std::ops::Range;

use itertools::Itertools;

use super::cache::read_failed;
use super::example::Example;
use super::form::DataForm;
use super::sequence::Sequence;
use super::store::{StoredFile, TokenStore};
use super::summary::ExampleCounts;
use crate::error::Result;

/// Every example of some files, numbered in file order.
pub struct Corpus {
    store: TokenStore,
    /// For each file, the number of examples in it and in all files before it.
    ends: Vec<u64>,
    /// For each file, its documents that take several windows, in order.
    long_documents: Vec<Vec<LongDocument>>,
    /// The tokenizer's start tokens. They open every window of text, because they open every prompt
    /// that the model will see.
    start: Vec<u32>,
    seq_len: usize,
}

struct LongDocument {
    row: u64,
    /// How many ids the document has.
    ids: usize,
    /// Its windows, as indices among the file's examples.
    examples: Range<u64>,
}

/// An example's ids and labels, before they are shifted into inputs and targets.
pub struct Unshifted {
    pub sequence: Sequence,
    /// In a preference pair, the rejected side. `sequence` is then the chosen one.
    pub rejected: Option<Box<Self>>,
    is_truncated: bool,
    /// How many trained tokens were lost to truncation.
    lost_tokens: u64,
}

impl Corpus {
    pub fn new(store: TokenStore, start: Vec<u32>, seq_len: usize) -> Result<Self> {
        let mut corpus =
            Self { store, ends: Vec::new(), long_documents: Vec::new(), start, seq_len };
        for part in corpus.store.parts() {
            let long = corpus.find_long_documents(part)?;
            let examples = match (part.kind.is_stream(), long.last()) {
                (true, _) => corpus.windows_in_stream(part),
                (false, Some(last)) => last.examples.end + (part.length - last.row - 1),
                (false, None) if part.kind.is_pairs() => part.length / 2,
                (false, None) => part.length,
            };
            corpus.ends.push(corpus.len() + examples);
            corpus.long_documents.push(long);
        }
        Ok(corpus)
    }

    fn find_long_documents(&self, part: &StoredFile) -> Result<Vec<LongDocument>> {
        let mut long = Vec::new();
        let mut examples = 0;
        if part.found.longest_row <= self.seq_len {
            return Ok(long);
        }
        for (row, sequence) in (0..).zip(self.store.rows(part)) {
            let sequence = sequence.map_err(read_failed)?;
            let first = examples;
            examples += self.windows_in_row(part, &sequence) as u64;
            if examples > first + 1 {
                long.push(LongDocument { row, ids: sequence.ids.len(), examples: first..examples });
            }
        }
        Ok(long)
    }

    pub fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn seq_len(&self) -> usize {
        self.seq_len
    }

    /// What the store holds of each data file, in order.
    pub fn parts(&self) -> &[StoredFile] {
        self.store.parts()
    }

    /// Returns the example with this number, and the form of the file that it comes from.
    pub fn get(&self, number: u64) -> Result<(DataForm, Unshifted)> {
        let file = self.ends.partition_point(|&end| end <= number);
        let part = &self.parts()[file];
        let index = number - self.numbers(file).start;
        if part.kind.is_stream() {
            return Ok((part.kind, self.window(part, index)?));
        }
        if part.kind.is_pairs() {
            let row = |side| self.store.row(part, 2 * index + side).map_err(read_failed);
            return Ok((part.kind, self.pair(row(0)?, row(1)?)));
        }
        let long = &self.long_documents[file];
        let begun = long.partition_point(|document| document.examples.start <= index);
        let cut = match long[..begun].last() {
            Some(document) if document.examples.contains(&index) => {
                let window = (index - document.examples.start) as usize;
                let (opening, ids) = self.document_window(part, document.ids, window);
                let ids = self.store.row_ids(part, document.row, ids).map_err(read_failed)?;
                Unshifted::whole([opening, &ids].concat())
            }
            before => {
                let row = before.map_or(index, |long| long.row + 1 + (index - long.examples.end));
                self.truncated(self.store.row(part, row).map_err(read_failed)?)
            }
        };
        Ok((part.kind, cut))
    }

    /// Visits the wanted examples of one file in order, with far fewer reads than
    /// [`get`](Self::get) would need.
    pub fn scan(
        &self,
        file: usize,
        is_wanted: impl Fn(u64) -> bool,
        mut visit: impl FnMut(Unshifted) -> Result<()>,
    ) -> Result<()> {
        let part = &self.parts()[file];
        let numbers = self.numbers(file);
        if part.kind.is_stream() {
            let mut wanted = (0..).zip(numbers).filter(|&(_, number)| is_wanted(number));
            return wanted.try_for_each(|(index, _)| visit(self.window(part, index)?));
        }
        if part.kind.is_pairs() {
            let rows = self.store.rows(part).map(|row| row.map_err(read_failed));
            let mut wanted = rows.tuples().zip(numbers).filter(|&(_, number)| is_wanted(number));
            return wanted
                .try_for_each(|((chosen, rejected), _)| visit(self.pair(chosen?, rejected?)));
        }
        let mut numbers = numbers;
        for row in self.store.rows(part) {
            let row = row.map_err(read_failed)?;
            let windows = self.windows_in_row(part, &row);
            if windows == 1 {
                if numbers.next().is_some_and(&is_wanted) {
                    visit(self.truncated(row))?;
                }
                continue;
            }
            for window in (0..windows).filter(|_| numbers.next().is_some_and(&is_wanted)) {
                let (opening, ids) = self.document_window(part, row.ids.len(), window);
                visit(Unshifted::whole([opening, &row.ids[ids]].concat()))?;
            }
        }
        Ok(())
    }

    fn numbers(&self, file: usize) -> Range<u64> {
        self.ends[..file].last().copied().unwrap_or(0)..self.ends[file]
    }

    /// The tokens that open each window of this file. A file of ids gets none: it is trained as it
    /// stands.
    fn start_of(&self, part: &StoredFile) -> &[u32] {
        if part.kind.is_ids() { &[] } else { &self.start }
    }

    fn windows_in_stream(&self, part: &StoredFile) -> u64 {
        let start = self.start_of(part).len() as u64;
        let stride = self.seq_len as u64 - start;
        let rest = part.length % stride;
        part.length / stride + u64::from(rest > 0 && start + rest >= 2)
    }

    fn window(&self, part: &StoredFile, index: u64) -> Result<Unshifted> {
        let start = self.start_of(part);
        let stride = self.seq_len - start.len();
        let ids = self.store.ids(part, index * stride as u64, stride).map_err(read_failed)?;
        Ok(Unshifted::whole([start, &ids].concat()))
    }

    /// How many new ids each window of a document has, after the first window. The rest of such a
    /// window is the start token, or else the last id of the window before, so that every id is
    /// predicted once.
    fn document_stride(&self, part: &StoredFile) -> usize {
        self.seq_len - self.start_of(part).len().max(1)
    }

    fn windows_in_row(&self, part: &StoredFile, row: &Sequence) -> usize {
        let beyond =
            if row.labels.is_none() { row.ids.len().saturating_sub(self.seq_len) } else { 0 };
        1 + beyond.div_ceil(self.document_stride(part))
    }

    /// For one window of a document of `ids` ids, returns the tokens that open it and the range of
    /// the document that follows them.
    fn document_window(
        &self,
        part: &StoredFile,
        ids: usize,
        window: usize,
    ) -> (&[u32], Range<usize>) {
        let opening = if window == 0 { &[] } else { self.start_of(part) };
        let end = self.seq_len + window * self.document_stride(part);
        (opening, end - (self.seq_len - opening.len())..end.min(ids))
    }

    /// Each side is cut at its end, as by TRL's `keep_start`.
    fn pair(&self, chosen: Sequence, rejected: Sequence) -> Unshifted {
        Unshifted { rejected: Some(self.truncated(rejected).into()), ..self.truncated(chosen) }
    }

    fn truncated(&self, mut sequence: Sequence) -> Unshifted {
        let is_truncated = sequence.ids.len() > self.seq_len;
        let lost = sequence.labels.iter().flatten().skip(self.seq_len).flatten();
        let lost_tokens = lost.count() as u64;
        sequence.ids.truncate(self.seq_len);
        if let Some(labels) = &mut sequence.labels {
            labels.truncate(self.seq_len);
        }
        Unshifted { sequence, rejected: None, is_truncated, lost_tokens }
    }
}

impl Unshifted {
    fn whole(ids: Vec<u32>) -> Self {
        Self {
            sequence: Sequence { ids, labels: None },
            rejected: None,
            is_truncated: false,
            lost_tokens: 0,
        }
    }

    pub fn example(&self) -> Result<Example> {
        let own = match &self.sequence.labels {
            Some(labels) => Example::with_labels(&self.sequence.ids, labels)?,
            None => Example::new(&self.sequence.ids),
        };
        match &self.rejected {
            Some(rejected) => Ok(own.preferred_to(rejected.example()?)),
            None => Ok(own),
        }
    }

    /// Whether the token at this position enters the loss. Nothing predicts the first.
    pub fn is_trained(&self, at: usize) -> bool {
        at > 0 && self.sequence.labels.as_ref().is_none_or(|labels| labels[at].is_some())
    }

    pub fn counts(&self) -> ExampleCounts {
        let mut counts = self.counts_of_sequence();
        let Some(rejected) = &self.rejected else { return counts };
        counts += rejected.counts();
        ExampleCounts {
            examples: 1,
            pairs: 1,
            truncated_rows: counts.truncated_rows.min(1),
            untrained_rows: (counts.trained_tokens == 0).into(),
            ..counts
        }
    }

    /// Without the rejected side of a pair.
    pub fn counts_of_sequence(&self) -> ExampleCounts {
        let tokens = self.sequence.ids.len();
        let trained_tokens = (0..tokens).filter(|&at| self.is_trained(at)).count() as u64;
        ExampleCounts {
            examples: 1,
            pairs: 0,
            tokens: tokens as u64,
            trained_tokens,
            truncated_rows: self.is_truncated.into(),
            lost_tokens: self.lost_tokens,
            untrained_rows: (trained_tokens == 0).into(),
            longest: tokens as u64,
        }
    }
}
