//! Files that would be both trained on and held out. A folder or a glob never lists them, but a shell
//! expands `data/*` into names, and the splits of a data set may overlap.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::choose::listed;
use super::source::Source;
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::setting::{DATA, DATA_WEIGHTS, EVAL_FRACTION};

/// The real paths of held-out files.
#[derive(Default)]
pub struct HeldOutFiles(HashSet<PathBuf>);

impl HeldOutFiles {
    pub fn add<'a>(&mut self, sources: impl IntoIterator<Item = &'a Source>) {
        let files = sources.into_iter().flat_map(|source| &source.files);
        self.0.extend(files.filter_map(|file| file.canonicalize().ok()));
    }

    pub fn contains(&self, file: &Path) -> bool {
        file.canonicalize().is_ok_and(|real| self.0.contains(&real))
    }

    fn covers(&self, source: &Source) -> bool {
        source.files.iter().all(|file| self.contains(file))
    }

    fn remove_from(&self, source: Source) -> Source {
        let all = source.files.into_iter().zip(source.file_names);
        let (files, file_names) = all.filter(|(file, _)| !self.contains(file)).unzip();
        Source { files, file_names, ..source }
    }
}

/// What decides whether a held-out file can be left out of training.
pub struct Overlap<'a> {
    pub held_out: &'a [Source],
    /// Whether each training source has a weight.
    pub is_weighted: bool,
    /// For a resumed run, the names of the files that it has trained on. They are empty if it did
    /// not record them.
    pub trained_files: Option<&'a [String]>,
}

impl Overlap<'_> {
    /// The `training` sources without the held-out files. Two kinds of run keep those, with a warning:
    /// one that names all its files for both purposes, and one that has trained on them already.
    pub fn resolve(&self, training: Vec<Source>) -> Result<Vec<Source>> {
        let mut held_out = HeldOutFiles::default();
        held_out.add(self.held_out);
        let shared = shared_names(&training, &held_out);
        if shared.is_empty() {
            return Ok(training);
        }
        let shared = listed(&shared);
        if self.is_asked_for(&training) || self.has_trained_on(&training) {
            let notice = format!(
                "the validation loss will hide overfitting, since the run trains on what it holds out: {shared}"
            );
            events::warn(Warning::DataNotice { notice });
            return Ok(training);
        }
        let (emptied, left): (Vec<_>, Vec<_>) =
            training.into_iter().partition(|source| held_out.covers(source));
        match emptied.first() {
            Some(source) if left.is_empty() => Err(nothing_left_of(&source.name)),
            Some(source) if self.is_weighted => Err(Error::input(format!(
                "{} is held out, so it cannot have a share of the training. Take it out of {DATA} and \
                 {DATA_WEIGHTS}",
                source.name
            ))),
            _ => {
                let notice =
                    format!("what is held out is not trained on, though {DATA} names it: {shared}");
                events::warn(Warning::DataNotice { notice });
                Ok(left.into_iter().map(|source| held_out.remove_from(source)).collect())
            }
        }
    }

    /// Whether every training file is named by itself for both purposes, which can only mean that.
    fn is_asked_for(&self, training: &[Source]) -> bool {
        let mut named = HeldOutFiles::default();
        named.add(self.held_out.iter().filter(|source| source.is_single_file()));
        training.iter().all(|source| source.is_single_file() && named.covers(source))
    }

    fn has_trained_on(&self, training: &[Source]) -> bool {
        let names = training.iter().flat_map(|source| &source.file_names);
        self.trained_files.is_some_and(|trained| trained.is_empty() || names.eq(trained))
    }
}

fn shared_names(training: &[Source], held_out: &HeldOutFiles) -> Vec<String> {
    let all = training.iter().flat_map(|source| source.files.iter().zip(&source.file_names));
    all.filter(|(file, _)| held_out.contains(file)).map(|(_, name)| name.clone()).collect()
}

pub fn nothing_left_of(name: &str) -> Error {
    Error::input(format!(
        "all of {name} is held out, so none of it is left to train on. To hold out a part, use \
         {EVAL_FRACTION}"
    ))
}
