//! Data files for a program that takes its own steps with a [`Trainer`](crate::Trainer).

use std::path::{Path, PathBuf};

use super::batches::Batches;
use super::loader::Loader;
use crate::config::{RowSettings, Settings};
use crate::data::{Commits, Example, SourceFinder, files_of};
use crate::error::Result;
use crate::model::Model;

/// The examples in some files, read as a [`Run`](crate::Run) reads them.
pub struct Data(Batches);

impl Data {
    /// Reads and checks all of the files, with an opened model's tokenizer and chat template. As in a
    /// run, a name may also be a folder, a glob or a data set on the hub.
    ///
    /// Call it before [`Trainer::new`](crate::Trainer::new). The model remembers how long the examples
    /// are, whether they are pairs, and which of their tokens an adapter must learn from nothing.
    pub fn open(files: &[impl AsRef<Path>], model: &Model, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let files: Vec<PathBuf> = files.iter().map(|file| file.as_ref().into()).collect();
        let sources = SourceFinder::new(Commits::new()).training(&files)?;
        let loader = Loader::new(model, settings.seq_len, &RowSettings::default())?
            .preferring_pairs(settings.asks_for_pairs(model));
        let dataset = loader.open_for_training(&files_of(&sources))?;
        Ok(Self(Batches::new(dataset.into(), settings, None, true)))
    }

    /// All of them once, in file order.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Result<Example>> {
        self.0.examples.iter()
    }

    /// The shuffled batches that a run would take, epoch after epoch without end.
    pub fn batches(&self) -> impl Iterator<Item = Result<Vec<Example>>> {
        (1..).map(|step| self.0.of_step(step))
    }
}
