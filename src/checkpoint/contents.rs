//! Joins the pieces that the workers own into the files of one checkpoint.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;

use super::manifest::{self, Counters, RunInfo};
use super::reader::MOMENT_FOLDERS;
use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::{Model, hf};

/// The state of the piece of a parameter that one worker owns.
#[derive(Debug)]
pub struct SavedPiece {
    pub parameter: Parameter,
    /// Which of the parameter's stored numbers these are.
    pub numbers: Range<usize>,
    /// How many updates the parameter has had.
    pub updates: u64,
    /// The master values, and then any moments, as the bytes of f32 numbers.
    pub tensors: Vec<Bytes>,
}

/// Writes a checkpoint's files into `folder`, with the manifest last. `pieces` are those of all
/// workers, or none at step 0.
pub(super) fn write(
    folder: &Path,
    model: &Model,
    pieces: &[SavedPiece],
    counters: &Counters,
    run: &RunInfo,
) -> Result<()> {
    // `slot` is an index into `SavedPiece::tensors`.
    let tensor = |slot: usize, name: &str| {
        let parameter = model.find(name)?;
        let mut stored = vec![0.0; model.spec(parameter).stored_len()];
        let own = || pieces.iter().filter(|piece| piece.parameter == parameter);
        // A missing piece would be stored as zeros, and the hash would vouch for them.
        if own().map(|piece| piece.numbers.len()).sum::<usize>() != stored.len() {
            return Err(Error::other(format!("the workers sent only a part of {name}")));
        }
        for piece in own() {
            stored[piece.numbers.clone()].copy_from_slice(&Dtype::F32.decode(&piece.tensors[slot]));
        }
        Ok(model.spec(parameter).extract(name, &stored))
    };
    for slot in 0..pieces.first().map_or(0, |piece| piece.tensors.len()) {
        let fetch = |name: &str| tensor(slot, name);
        match slot.checked_sub(1) {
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
