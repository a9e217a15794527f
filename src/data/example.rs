//! One sequence to train on, or one preference pair.

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// One sequence to train on, already shifted: having read `inputs()[..=t]`, the model should
/// predict `targets()[t]`.
///
/// Inputs after the last trained target are dropped, because in a causal model they change neither
/// the loss nor a gradient. An example with nothing to train is therefore empty.
///
/// A [preference pair](Self::pair) is one example too, of two sequences that lie end to end.
#[derive(Clone, Debug, Eq)]
pub struct Example {
    inputs: Vec<u32>,
    targets: Vec<Option<u32>>,
    /// For each sequence, the number of ids that it was made of, before any was dropped.
    row_lengths: [usize; 2],
    /// In a pair, the first input of the rejected sequence.
    rejected_start: Option<usize>,
}

/// One sequence of an example.
#[derive(Clone, Copy)]
pub(crate) struct ExampleSequence<'a> {
    pub inputs: &'a [u32],
    pub targets: &'a [Option<u32>],
    pub row_length: usize,
}

/// Examples are equal if they have the same inputs and targets, whatever was dropped after those.
impl PartialEq for Example {
    fn eq(&self, other: &Self) -> bool {
        self.inputs == other.inputs
            && self.targets == other.targets
            && self.rejected_start == other.rejected_start
    }
}

impl Example {
    /// An example in which every token after the first is trained.
    pub fn new(ids: &[u32]) -> Self {
        Self::shifted(ids, ids.iter().skip(1).copied().map(Some).collect())
    }

    /// An example with labels as transformers takes them: `labels[t]` belongs to `ids[t]`, so the
    /// first is never used. `None` masks a token, as -100 does there.
    ///
    /// # Errors
    ///
    /// If there is not exactly one label for each id.
    pub fn with_labels(ids: &[u32], labels: &[Option<u32>]) -> Result<Self> {
        if ids.len() != labels.len() {
            return Err(Error::input(format!(
                "an example has {} ids but {} labels; give one label for each id, unshifted",
                ids.len(),
                labels.len()
            )));
        }
        let last_trained = labels.iter().rposition(Option::is_some).unwrap_or(0);
        Ok(Self::shifted(ids, labels.iter().skip(1).take(last_trained).copied().collect()))
    }

    /// A preference pair: a prompt, the completion that is preferred, and the one that is not.
    pub fn pair(prompt: &[u32], chosen: &[u32], rejected: &[u32]) -> Self {
        let [chosen, rejected] = [chosen, rejected].map(|completion| {
            let labels = prompt.iter().map(|_| None).chain(completion.iter().copied().map(Some));
            Self::with_labels(&[prompt, completion].concat(), &labels.collect::<Vec<_>>())
                .expect("one label for each id")
        });
        chosen.preferred_to(rejected)
    }

    /// The pair of two single sequences.
    pub(super) fn preferred_to(self, rejected: Self) -> Self {
        Self {
            rejected_start: Some(self.inputs.len()),
            row_lengths: [self.row_lengths[0], rejected.row_lengths[0]],
            inputs: [self.inputs, rejected.inputs].concat(),
            targets: [self.targets, rejected.targets].concat(),
        }
    }

    fn shifted(ids: &[u32], targets: Vec<Option<u32>>) -> Self {
        let inputs = ids[..targets.len()].to_vec();
        Self { inputs, targets, row_lengths: [ids.len(), 0], rejected_start: None }
    }

    /// Whether it is a preference pair.
    pub fn is_pair(&self) -> bool {
        self.rejected_start.is_some()
    }

    /// Its one sequence, or a pair's chosen one and then its rejected one.
    pub(crate) fn sequences(&self) -> impl Iterator<Item = ExampleSequence<'_>> {
        let first = 0..self.rejected_start.unwrap_or(self.inputs.len());
        let second = self.rejected_start.map(|start| start..self.inputs.len());
        [first].into_iter().chain(second).zip(self.row_lengths).map(|(at, row_length)| {
            ExampleSequence {
                inputs: &self.inputs[at.clone()],
                targets: &self.targets[at],
                row_length,
            }
        })
    }

    /// The inputs of its longest sequence.
    pub(crate) fn most_inputs(&self) -> usize {
        self.sequences().map(|sequence| sequence.inputs.len()).max().unwrap_or(0)
    }

    /// A hash of all that a model's loss on it depends on. Runs store it, so it must never change.
    pub(crate) fn key(&self) -> [u8; 16] {
        let mut words = Vec::new();
        for ExampleSequence { inputs, targets, row_length } in self.sequences() {
            words.extend([inputs.len() as u32, row_length as u32]);
            words.extend(inputs);
            words.extend(targets.iter().map(|target| target.unwrap_or(u32::MAX)));
        }
        let bytes: Vec<_> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        *Sha256::digest(bytes).first_chunk().expect("a hash has 32 bytes")
    }

    /// The ids that the model reads.
    pub fn inputs(&self) -> &[u32] {
        &self.inputs
    }

    /// For each input, the id that should follow it, or `None` where nothing is trained.
    pub fn targets(&self) -> &[Option<u32>] {
        &self.targets
    }

    /// How many targets enter the loss.
    pub fn trained_tokens(&self) -> usize {
        self.targets.iter().flatten().count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_input_predicts_the_next_id() {
        let example = Example::new(&[5, 6, 7]);
        assert_eq!(example.inputs(), [5, 6]);
        assert_eq!(example.targets(), [Some(6), Some(7)]);
    }

    #[test]
    fn labels_are_shifted_and_the_masked_tail_is_dropped() {
        let labels = [Some(1), None, Some(9), None, None];
        let example = Example::with_labels(&[1, 2, 3, 4, 5], &labels).unwrap();
        assert_eq!(example.inputs(), [1, 2]);
        assert_eq!(example.targets(), [None, Some(9)]);
        assert_eq!(example.trained_tokens(), 1);
    }

    #[test]
    fn an_example_with_nothing_to_train_is_empty() {
        for example in [
            Example::new(&[]),
            Example::new(&[1]),
            Example::with_labels(&[], &[]).unwrap(),
            Example::with_labels(&[1, 2], &[Some(1), None]).unwrap(),
            Example::with_labels(&[1, 2], &[None, None]).unwrap(),
        ] {
            assert!(example.inputs().is_empty() && example.targets().is_empty());
        }
    }

    #[test]
    fn labels_of_another_length_are_refused_and_the_message_says_why() {
        let error = Example::with_labels(&[1, 2], &[Some(2)]).unwrap_err();
        assert!(error.to_string().contains("2 ids but 1 labels"), "{error}");
    }
}
