//! Opens one checkpoint, and reads the state of parameters from it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::manifest::{self, Counters, RunInfo};
use crate::error::{Error, Result};
use crate::model::{ParameterSpec, Segment, hf};
use crate::run_layout::WEIGHT_FOLDERS;

/// The folders of Adam's two moments. A run with SGD has neither.
pub(super) const MOMENT_FOLDERS: [&str; 2] = ["first", "second"];

/// A checkpoint whose files have been verified.
pub struct Checkpoint {
    pub folder: PathBuf,
    pub counters: Counters,
    pub run: RunInfo,
    /// How many updates each tensor has had, which is Adam's t.
    updates: BTreeMap<String, u64>,
    /// The files of the master weights, and then those of any moments. This is empty at step 0,
    /// whose weights follow from the seed.
    tensors: Vec<hf::StoredWeights>,
}

/// What a checkpoint holds of one segment, without padding.
#[derive(Debug, PartialEq)]
pub struct SavedSegment {
    pub master: Vec<f32>,
    pub moments: Vec<Vec<f32>>,
    /// How often its parameter has been updated.
    pub updates: u64,
}

impl Checkpoint {
    /// Whether `folder` has a manifest. Nothing is verified.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(manifest::NAME).is_file()
    }

    /// Reads only the manifest.
    pub fn outline(folder: &Path) -> Result<manifest::Outline> {
        manifest::outline(folder).map_err(|cause| Error::reading(folder, cause))
    }

    /// The digest in the [outline](Self::outline), or None if `folder` has no readable manifest.
    pub fn digest_in(folder: &Path) -> Option<String> {
        Some(manifest::outline(folder).ok()?.digest)
    }

    /// The relative paths of the files in `folder`. Nothing is verified.
    pub fn file_names(folder: &Path) -> Result<Vec<String>> {
        manifest::file_names(folder).map_err(|cause| Error::reading(folder, cause))
    }

    /// Verifies the checkpoint of `step`, whose files had these `hashes` as they were put into `folder`.
    pub fn verify_received(
        folder: &Path,
        step: u64,
        hashes: &BTreeMap<String, String>,
    ) -> Result<()> {
        let hash = |name: &str| hashes.get(name).cloned().ok_or(io::ErrorKind::NotFound.into());
        let found = manifest::read_and_compare(folder, &"the checkpoint", hash)?.counters.step.0;
        if found != step {
            return Err(Error::other(format!("the checkpoint is that of step {found}")));
        }
        Ok(())
    }

    /// Verifies every file, and opens the tensors. A file that is missing or differs from what was
    /// written gives `ErrorKind::Damaged`. A file that verifies but cannot be opened does not.
    pub fn open(folder: &Path) -> Result<Self> {
        let manifest = manifest::read_verified(folder)?;
        let mut tensors = Vec::new();
        if let Some(weights) = weights_folder(folder) {
            if hf::is_adapter(&weights) {
                tensors.push(hf::AdapterConfig::read(&weights)?.1);
            } else {
                tensors.extend(hf::StoredWeights::open(&weights)?);
            }
            for moments in
                MOMENT_FOLDERS.map(|name| folder.join(name)).iter().filter(|path| path.exists())
            {
                tensors.extend(hf::StoredWeights::open(moments)?);
            }
        }
        let manifest::Manifest { counters, run, updates, .. } = manifest;
        Ok(Self { folder: folder.into(), counters, run, updates, tensors })
    }

    /// Returns the folder of the trained weights, which [`Model::open`](crate::Model::open) takes.
    pub fn weights_folder(&self) -> Result<PathBuf> {
        weights_folder(&self.folder).ok_or_else(|| self.nothing_trained())
    }

    /// The trained weights, in f32.
    pub fn masters(&self) -> Result<&hf::StoredWeights> {
        self.tensors.first().ok_or_else(|| self.nothing_trained())
    }

    fn nothing_trained(&self) -> Error {
        Error::input(format!(
            "{} is the start of its run: nothing has been trained yet",
            self.folder.display()
        ))
    }

    /// Returns the state of a segment of a parameter. It is `None` for a frozen parameter, and
    /// before the first step.
    pub fn state_of(
        &self,
        spec: &ParameterSpec,
        segment: &Segment,
    ) -> Result<Option<SavedSegment>> {
        let Some((master, moments)) = self.tensors.split_first().filter(|_| !spec.frozen) else {
            return Ok(None);
        };
        let read = |file| spec.read_segment(segment, file);
        Ok(Some(SavedSegment {
            master: read(master)?,
            moments: moments.iter().map(read).collect::<Result<_>>()?,
            updates: self.updates.get(spec.tensor_of(segment)).copied().unwrap_or(0),
        }))
    }
}

/// Finds the folder of the trained weights in a checkpoint, or in a finished run.
pub fn weights_folder(within: &Path) -> Option<PathBuf> {
    WEIGHT_FOLDERS.into_iter().map(|name| within.join(name)).find(|path| path.is_dir())
}
