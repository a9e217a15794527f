//! The examples that a run trains or evaluates on: read from files, or made by its program.

use sha2::{Digest, Sha256};

use crate::data::{Dataset, Example, Mixture};
use crate::error::Result;
use crate::placement::Lengths;

pub enum Examples {
    FromFiles(Box<Dataset>),
    InMemory(Vec<Example>),
}

impl Examples {
    pub fn len(&self) -> usize {
        match self {
            Self::FromFiles(dataset) => dataset.len(),
            Self::InMemory(examples) => examples.len(),
        }
    }

    pub fn get(&self, index: usize) -> Result<Example> {
        match self {
            Self::FromFiles(dataset) => dataset.example(index),
            Self::InMemory(examples) => Ok(examples[index].clone()),
        }
    }

    /// The order in which a run takes them.
    pub fn order(&self, shuffle_seed: Option<u64>) -> Mixture {
        match self {
            Self::FromFiles(dataset) => dataset.order(shuffle_seed),
            Self::InMemory(examples) => Mixture::unweighted(examples.len(), shuffle_seed),
        }
    }

    /// All of them once, in their own order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<Example>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Whether they are preference pairs. Either all are, or none.
    pub fn has_pairs(&self) -> bool {
        match self {
            Self::FromFiles(dataset) => dataset.summary().has_pairs(),
            Self::InMemory(examples) => examples.iter().any(Example::is_pair),
        }
    }

    pub fn lengths(&self) -> Lengths {
        match self {
            Self::FromFiles(dataset) => {
                let summary = dataset.summary();
                Lengths { mean: dataset.mean_tokens(), most: summary.most_tokens() }
            }
            Self::InMemory(examples) => {
                let sequences = examples.iter().flat_map(Example::sequences);
                let lengths: Vec<_> = sequences.map(|sequence| sequence.inputs.len()).collect();
                let mean = lengths.iter().sum::<usize>() as f64 / lengths.len() as f64;
                Lengths { mean, most: lengths.into_iter().max().unwrap_or(0) }
            }
        }
    }

    /// The length that longer rows were cut to. Examples in memory are never cut.
    pub fn seq_len(&self) -> Option<usize> {
        match self {
            Self::FromFiles(dataset) => Some(dataset.summary().seq_len()),
            Self::InMemory(_) => None,
        }
    }

    /// It changes whenever any example does.
    pub fn fingerprint(&self) -> String {
        match self {
            Self::FromFiles(dataset) => dataset.fingerprint(),
            Self::InMemory(examples) => {
                let mut hash = Sha256::new();
                for example in examples {
                    hash.update((example.inputs().len() as u64).to_le_bytes());
                    for (input, target) in example.inputs().iter().zip(example.targets()) {
                        hash.update(input.to_le_bytes());
                        hash.update(target.unwrap_or(u32::MAX).to_le_bytes());
                    }
                }
                format!("{:x}", hash.finalize())
            }
        }
    }

    /// Their number and size, in words.
    pub fn summary(&self) -> String {
        match self {
            Self::FromFiles(dataset) => dataset.summary().to_string(),
            Self::InMemory(examples) => {
                let trained: usize = examples.iter().map(Example::trained_tokens).sum();
                format!("{} examples in memory, with {trained} trained tokens", examples.len())
            }
        }
    }
}

impl From<Dataset> for Examples {
    fn from(dataset: Dataset) -> Self {
        Self::FromFiles(Box::new(dataset))
    }
}
