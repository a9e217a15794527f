//! A run's weights as a folder for other tools. It needs no GPU.

use std::path::Path;

use super::Float;
use super::data::list_stops;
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
    run_folder::refuse_file_name("--to", to)?;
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
            if checkpoint.counters.updates == 0 {
                return Err(Error::input(format!(
                    "{} holds nothing that was trained: no step of its run was applied",
                    from.display()
                )));
            }
            let usual = checkpoint.run.result_dtype;
            (checkpoint.weights_folder()?, Some(checkpoint.counters.step.0), usual)
        }
    };
    let mut model = Model::open_on(&folder.to_string_lossy(), base)?;
    list_stops(&mut model);
    match dtype.or(usual).unwrap_or(model.dtype()) {
        _ if merge => model.export_merged(to, dtype)?,
        dtype => model.deliver(to, dtype, |name| model.initial_tensor(name, 0))?,
    }
    Ok(step)
}
