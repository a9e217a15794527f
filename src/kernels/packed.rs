//! A microbatch on the host: examples end to end, with no padding between them.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The word that stands for no id, target or place. Shaders know it by the same name.
pub(super) const NONE: u32 = u32::MAX;

/// A microbatch on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packed {
    ids: Vec<u32>,
    targets: Vec<Option<u32>>,
    examples: Vec<Range<usize>>,
    /// For each example, the length of the row that it is the start of.
    row_lengths: Vec<usize>,
    /// For each example, its number among all sequences of its step.
    numbers: Vec<usize>,
    /// If the examples are the two sides of preference pairs, in turn, the reference's
    /// log-probability of each. It is empty while those are being computed.
    references: Vec<f64>,
    /// How many tokens came before these, when one text is generated piece by piece.
    past: usize,
}

impl Packed {
    /// Adds an example in which `inputs[t]` should predict `targets[t]`.
    pub fn push(&mut self, inputs: &[u32], targets: &[Option<u32>]) {
        self.push_from_row(inputs, targets, inputs.len());
    }

    /// The same for an example that leaves out the end of its row, where nothing is trained.
    /// Longrope goes by the whole row's length, as it does in transformers.
    pub fn push_from_row(&mut self, inputs: &[u32], targets: &[Option<u32>], row_length: usize) {
        assert_eq!(inputs.len(), targets.len());
        self.row_lengths.push(row_length);
        self.numbers.push(self.examples.len());
        self.examples.push(self.ids.len()..self.ids.len() + inputs.len());
        self.ids.extend(inputs);
        self.targets.extend(targets);
    }

    /// Gives the last example its number in the step, and its reference if it has one.
    pub fn describe_last(&mut self, number: usize, reference: Option<f64>) {
        *self.numbers.last_mut().expect("an example has been pushed") = number;
        self.references.extend(reference);
    }

    /// The next tokens of a text, of which `past` tokens have gone through the model already.
    pub fn continuing(past: usize, inputs: &[u32]) -> Self {
        let mut packed = Self { past, ..Self::default() };
        packed.push(inputs, &vec![None; inputs.len()]);
        packed
    }

    /// The same for some `places` of a longer `text`, whose whole length longrope goes by.
    pub fn piece_of(text: &[u32], places: Range<usize>) -> Self {
        let mut packed = Self { past: places.start, ..Self::default() };
        let rest = text.len() - places.start;
        packed.push_from_row(&text[places.clone()], &vec![None; places.len()], rest);
        packed
    }

    pub fn past(&self) -> usize {
        self.past
    }

    /// The same examples, with each token's position in its example as its id.
    pub fn positions(&self) -> Self {
        let positions =
            self.examples.iter().flat_map(|example| self.past..self.past + example.len());
        let ids = positions.map(|position| position as u32).collect();
        let targets = vec![None; self.ids.len()];
        Self { ids, targets, ..self.clone() }
    }

    /// The same examples, with `new` for each input that is among `old`.
    pub fn replacing(&self, old: &[u32], new: u32) -> Self {
        let ids = self.ids.iter().map(|&id| if old.contains(&id) { new } else { id }).collect();
        Self { ids, ..self.clone() }
    }

    /// One example that trains nothing, with each id's place in `list` as its id. Ids that are not
    /// listed get one beyond every table.
    pub fn places_in(list: &[u32], ids: impl Iterator<Item = u32>) -> Self {
        let places: HashMap<_, _> = list.iter().copied().zip(0..).collect();
        Self::continuing(0, &ids.map(|id| *places.get(&id).unwrap_or(&NONE)).collect::<Vec<_>>())
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The largest id among the inputs and the targets.
    pub fn largest_id(&self) -> u32 {
        self.ids.iter().chain(self.targets.iter().flatten()).copied().max().unwrap_or(0)
    }

    pub fn targets(&self) -> &[Option<u32>] {
        &self.targets
    }

    pub fn examples(&self) -> &[Range<usize>] {
        &self.examples
    }

    pub fn numbers(&self) -> &[usize] {
        &self.numbers
    }

    pub fn references(&self) -> &[f64] {
        &self.references
    }

    /// How many tokens of the example at `index` have a target.
    pub fn trained_tokens_of(&self, index: usize) -> usize {
        self.targets[self.examples[index].clone()].iter().flatten().count()
    }

    pub(super) fn row_lengths(&self) -> &[usize] {
        &self.row_lengths
    }

    /// For each token, the places of its example.
    pub(super) fn spans(&self) -> impl Iterator<Item = &Range<usize>> {
        self.examples.iter().flat_map(|example| example.clone().map(move |_| example))
    }
}
