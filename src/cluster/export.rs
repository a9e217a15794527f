//! A run's weights as a folder for other tools. It needs no GPU.

use std::path::Path;

use clap::ValueEnum;

use super::Float;
use super::run_folder::{self, newest_checkpoint};
use crate::checkpoint::{Checkpoint, Store, weights_folder};
use crate::error::{Error, Result};
use crate::model::{Model, hf};

/// `from` is a run, one of its checkpoints, or an adapter. Returns the step, where that is known.
pub fn export(
    from: &Path,
    to: &Path,
    base: Option<&str>,
    dtype: Option<Float>,
    merge: bool,
) -> Result<Option<u64>> {
    let newest = Store::of_run(from).newest_step()?;
    // A checkpoint has the masters in f32, but the last one may not have fitted on the disk.
    let result = weights_folder(from).filter(|result| run_folder::step_of(result) > newest);
    let (folder, step, usual) = match result.or(hf::is_adapter(from).then(|| from.into())) {
        Some(folder) => (folder.clone(), run_folder::step_of(&folder), None),
        None => {
            let checkpoint = match Checkpoint::is_in(from) {
                true => Checkpoint::open(from).map_err(|error| Error::input(error.to_string()))?,
                false => newest_checkpoint(from)?,
            };
            let usual = Float::from_str(&checkpoint.run.dtype, false).ok();
            (checkpoint.weights_folder()?, Some(checkpoint.counters.step.0), usual)
        }
    };
    let model = Model::open_on(&folder.to_string_lossy(), base)?;
    match dtype.or(usual).map_or(model.dtype(), Into::into) {
        _ if merge => model.export_merged(to, dtype.map(Into::into))?,
        dtype => model.export(to, dtype, |name| model.initial_tensor(name, 0))?,
    }
    Ok(step)
}
