//! The stored state of a run. It is keyed by tensor name, never by rank, so it opens on any layout.
//!
//! ```text
//! checkpoints/step-00000040/
//!     model/ or adapter/     master weights in f32: a folder that transformers or PEFT loads
//!     first/, second/        Adam's moments, under the same names
//!     manifest.json          counters, what the run is, its plan, and every file's hash
//! ```

mod manifest;
mod scales;
mod store;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use manifest::{Counters, Identity, RunInfo};
pub use scales::{load_scales, store_scales};
pub use store::Store;
pub use writer::Writer;

use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::{Model, hf};

pub const WEIGHT_FOLDERS: [&str; 2] = ["model", "adapter"];
const MOMENT_FOLDERS: [&str; 2] = ["first", "second"];

/// One worker's copy of a piece of a parameter: its master values, and then any moments.
#[derive(Debug)]
pub struct SavedPiece {
    pub parameter: Parameter,
    pub numbers: Range<usize>,
    pub updates: u64,
    pub tensors: Vec<Bytes>,
}

/// A checkpoint whose files have been verified.
pub struct Checkpoint {
    pub folder: PathBuf,
    pub counters: Counters,
    pub run: RunInfo,
    updates: BTreeMap<String, u64>,
    /// The master weights, and then any moments. None at step 0, which needs only the seed.
    tensors: Vec<hf::Weights>,
}

impl Checkpoint {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(manifest::NAME).is_file()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let manifest = manifest::read_verified(folder)?;
        let mut tensors = Vec::new();
        if let Some(weights) = weights_folder(folder) {
            match hf::is_adapter(&weights) {
                true => tensors.push(hf::AdapterConfig::read(&weights)?.1),
                false => tensors.extend(hf::Weights::open(&weights)?),
            }
            for moments in
                MOMENT_FOLDERS.map(|name| folder.join(name)).iter().filter(|path| path.exists())
            {
                tensors.extend(hf::Weights::open(moments)?);
            }
        }
        let manifest::Manifest { counters, run, updates, .. } = manifest;
        Ok(Self { folder: folder.into(), counters, run, updates, tensors })
    }

    /// A folder that [`Model::open`] takes.
    pub fn weights_folder(&self) -> Result<PathBuf> {
        weights_folder(&self.folder).ok_or_else(|| {
            Error::input(format!(
                "{} is the start of its run: nothing has been trained yet",
                self.folder.display()
            ))
        })
    }

    /// A trained parameter's master values and moments as a device stores them, and how often it
    /// has been updated. None before the first step.
    pub fn state_of(
        &self,
        model: &Model,
        parameter: Parameter,
    ) -> Result<Option<(Vec<Vec<f32>>, u64)>> {
        let spec = model.spec(parameter);
        if self.tensors.is_empty() || spec.frozen {
            return Ok(None);
        }
        let values = self.tensors.iter().map(|file| spec.assemble(|name, _| file.read(name)));
        let updates = spec.names().next().and_then(|name| self.updates.get(name));
        Ok(Some((values.collect::<Result<_>>()?, updates.copied().unwrap_or(0))))
    }
}

/// The trained weights in a checkpoint, or in a finished run.
pub fn weights_folder(within: &Path) -> Option<PathBuf> {
    WEIGHT_FOLDERS.into_iter().map(|name| within.join(name)).find(|path| path.is_dir())
}

/// Fills `folder`, the manifest last. `pieces` are those of all workers, or none at step 0.
fn write(
    folder: &Path,
    model: &Model,
    pieces: &[SavedPiece],
    counters: &Counters,
    run: &RunInfo,
) -> Result<()> {
    let tensor = |kind: usize, name: &str| {
        let parameter = model.find(name)?;
        let mut stored = vec![0.0; model.spec(parameter).stored_len()];
        let own = || pieces.iter().filter(|piece| piece.parameter == parameter);
        // A gap would be stored as zeros, under a good hash.
        if own().map(|piece| piece.numbers.len()).sum::<usize>() != stored.len() {
            return Err(Error::other(format!("the workers sent only a part of {name}")));
        }
        for piece in own() {
            stored[piece.numbers.clone()].copy_from_slice(&Dtype::F32.decode(&piece.tensors[kind]));
        }
        Ok(model.spec(parameter).extract(name, &stored))
    };
    for kind in 0..pieces.first().map_or(0, |piece| piece.tensors.len()) {
        let fetch = |name: &str| tensor(kind, name);
        match kind.checked_sub(1) {
            None => model.export(&folder.join(model.result_name()), Dtype::F32, fetch)?,
            Some(moment) => hf::export(
                &folder.join(MOMENT_FOLDERS[moment]),
                None,
                Dtype::F32,
                &model.tensors(),
                fetch,
            )?,
        }
    }
    let mut run = run.clone();
    if run.result_dtype.is_none() && !pieces.is_empty() {
        run.result_dtype = Some(model.result_dtype(|name| tensor(0, name))?);
    }
    let updates = pieces.iter().flat_map(|piece| {
        model.spec(piece.parameter).names().map(|name| (name.to_owned(), piece.updates))
    });
    manifest::write(folder, counters.clone(), run, updates.collect())
}
