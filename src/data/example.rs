//! One sequence to train on.

use crate::error::{Error, Result};

/// One sequence to train on, already shifted: having read `inputs()[..=t]`, the model should
/// predict `targets()[t]`.
///
/// Inputs after the last trained target are dropped, because in a causal model they change neither
/// the loss nor a gradient. An example with nothing to train is therefore empty.
#[derive(Clone, Debug, Eq)]
pub struct Example {
    inputs: Vec<u32>,
    targets: Vec<Option<u32>>,
    /// The number of ids that it was made of, before any was dropped.
    pub(crate) row_length: usize,
}

/// Examples are equal if they have the same inputs and targets, whatever was dropped after those.
impl PartialEq for Example {
    fn eq(&self, other: &Self) -> bool {
        self.inputs == other.inputs && self.targets == other.targets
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

    fn shifted(ids: &[u32], targets: Vec<Option<u32>>) -> Self {
        Self { inputs: ids[..targets.len()].to_vec(), targets, row_length: ids.len() }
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
