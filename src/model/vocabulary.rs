//! Giving a model's embedding and head rows for tokens that it has never learnt.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::Model;
use super::definition::TableNames;
use super::hf::{ModelFolder, StoredWeights};
use super::origin::Origin;
use super::untrained_tokens::read_rows;
use crate::error::{Error, Result};
use crate::setting::MERGE;
use crate::threads::lock;

/// How many rows from all over a table stand in for the subwords of a token that has none.
const SAMPLED_ROWS: usize = 256;

/// A token that a chat template writes.
pub struct Marker {
    pub id: u32,
    /// Whether it has just been added to the tokenizer.
    pub is_new: bool,
    /// The tokens that spell it as plain text, each with how many of its bytes that covers.
    pub subwords: Vec<(u32, usize)>,
}

impl Marker {
    /// The size that a `vocabulary` must grow to, to hold `markers`.
    pub fn vocabulary_for(markers: &[Self], vocabulary: usize) -> usize {
        markers.iter().map(|marker| marker.id as usize + 1).fold(vocabulary, usize::max)
    }
}

impl Model {
    /// Takes the tokenizer in `folder`, and prepares the rows of its `markers`. Those that the model has
    /// not learnt start from the mean of their subwords: a place among the trained rows, and another for
    /// each marker. An adapter trains them. Call it once the model has its adapter.
    pub(crate) fn with_tokenizer(self, folder: ModelFolder, markers: &[Marker]) -> Result<Self> {
        let mut origin = self.origin.clone().expect("a model with a tokenizer was opened");
        Arc::make_mut(&mut origin.companions).take_tokenizer_from(&folder)?;
        origin.folder = folder;

        let before = self.vocabulary as u32;
        let after = Marker::vocabulary_for(markers, self.vocabulary) as u32;
        let ids = |is_new: bool| {
            markers.iter().filter(move |marker| marker.is_new == is_new).map(|marker| marker.id)
        };
        let new: BTreeSet<_> = ids(true).chain(before..after).collect();
        if !new.is_empty() && !self.trained_tokens().is_empty() {
            return Err(Error::input(format!(
                "the chat template needs new tokens, and the adapter trains the rows of others \
                 already. Merge it with `motley export {MERGE}`, and train on the result"
            )));
        }
        let known = ids(false).filter(|&id| id < before).collect();

        let mut first_rows = BTreeMap::<_, BTreeMap<_, _>>::new();
        for table in self.tables.iter().filter(|_| self.stored_weights().is_some()) {
            // A token that is only ever read is untrained in the head, and must keep its embedding.
            let unlearnt = &new | &self.untrained_in(table, &known)?;
            let row = |&id: &u32| {
                let marker = markers.iter().find(|marker| marker.id == id);
                let mut subwords = marker.map_or(Vec::new(), |marker| marker.subwords.clone());
                subwords.retain(|&(id, bytes)| id < before && bytes > 0 && !unlearnt.contains(&id));
                Ok((id, self.mean_row(table, subwords)?))
            };
            first_rows
                .insert(table.tensor.clone(), unlearnt.iter().map(row).collect::<Result<_>>()?);
        }
        origin.grow_vocabulary(&self.tables, after as usize);
        if self.adapter.is_some() {
            lock(&self.data_needs)
                .untrained_tokens
                .extend(first_rows.values().flat_map(BTreeMap::keys));
        }
        origin.first_rows = Arc::new(first_rows);
        let adapter = self.adapter.clone();
        Ok(self.rebuilt(origin, adapter))
    }

    /// The weighted mean of the stored rows of `subwords`, or without any that of the whole table.
    fn mean_row(&self, table: &TableNames, mut subwords: Vec<(u32, usize)>) -> Result<Vec<f32>> {
        if subwords.is_empty() {
            let step = self.vocabulary.div_ceil(SAMPLED_ROWS);
            subwords.extend((0..self.vocabulary as u32).step_by(step).map(|id| (id, 1)));
        }
        let (ids, lengths): (Vec<_>, Vec<_>) = subwords.into_iter().unzip();
        let total = lengths.iter().sum::<usize>() as f32;
        let weights = self.stored_weights().expect("only stored rows have a mean");
        let mut mean = vec![0.0; self.width.size()];
        for (row, length) in
            read_rows(weights, &table.tensor, &ids, mean.len())?.iter().zip(lengths)
        {
            mean.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * length as f32 / total);
        }
        Ok(mean)
    }

    /// The rows that training starts from in place of those stored for the tensor `name`, by token.
    pub(super) fn first_rows(&self, name: &str) -> Option<&BTreeMap<u32, Vec<f32>>> {
        self.origin.as_ref()?.first_rows.get(name).filter(|rows| !rows.is_empty())
    }

    /// Some `numbers` of a stored tensor, with its [`first_rows`](Self::first_rows) put in.
    pub(super) fn read_first_values(
        &self,
        weights: &StoredWeights,
        name: &str,
        numbers: Range<usize>,
    ) -> Result<Vec<f32>> {
        let mut values = weights.read_part(name, numbers.clone())?;
        for (&id, row) in self.first_rows(name).into_iter().flatten() {
            let places = (id as usize * row.len()..).zip(row);
            for (at, &value) in places.filter(|(at, _)| numbers.contains(at)) {
                values[at - numbers.start] = value;
            }
        }
        Ok(values)
    }
}

impl Origin {
    /// Lengthens its `tables` to `vocabulary` rows, if they have fewer. The new rows are stored as zeros.
    pub(super) fn grow_vocabulary(&mut self, tables: &[TableNames], vocabulary: usize) {
        if vocabulary <= self.config.vocab_size {
            return;
        }
        self.config.vocab_size = vocabulary;
        Arc::make_mut(&mut self.companions).set_vocabulary(vocabulary);
        if let Some(weights) = &mut self.weights {
            let weights = Arc::make_mut(weights);
            tables.iter().for_each(|table| weights.add_zero_rows(&table.tensor, vocabulary));
        }
    }
}
