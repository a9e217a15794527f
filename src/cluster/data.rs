//! Data files for users of the library.

use std::path::{Path, PathBuf};

use super::{Settings, seq_len_for};
use crate::data::{Dataset, Example, Limits, Order, Tokenizer};
use crate::error::{Error, Result};
use crate::model::Model;

/// The examples in some files, read as `motley train --data` reads them.
pub struct Data {
    examples: Dataset,
    order: Order,
    batch_size: u64,
}

impl Data {
    /// Reads and checks all of the files, with an opened model's tokenizer and chat template.
    pub fn open(files: &[impl AsRef<Path>], model: &Model, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let origin = model.origin.as_ref().ok_or_else(|| {
            Error::input("a model of your own has no tokenizer. Make examples with `Example::new`")
        })?;
        let files: Vec<PathBuf> = files.iter().map(|file| file.as_ref().into()).collect();
        let seq_len = seq_len_for(&origin.config, settings.seq_len)?;
        let limits = Limits { seq_len, vocab_size: model.vocabulary };
        let examples = Dataset::open(&files, &Tokenizer::open(&origin.folder)?, limits)?;
        let order = Order::new(examples.len(), Some(settings.seed.into()));
        Ok(Self { examples, order, batch_size: settings.batch_size as u64 })
    }

    /// All of them once, in file order.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Result<Example>> {
        (0..self.examples.len()).map(|index| self.examples.example(index))
    }

    /// The shuffled batches that `motley train` would take, epoch after epoch without end.
    pub fn batches(&self) -> impl Iterator<Item = Result<Vec<Example>>> {
        (0..).map(|step| {
            let positions = step * self.batch_size..(step + 1) * self.batch_size;
            positions.map(|position| self.examples.example(self.order.index(position))).collect()
        })
    }
}
