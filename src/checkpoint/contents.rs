//! Writes the files of one checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use super::manifest::{self, Counters, RunInfo};
use super::reader::MOMENT_FOLDERS;
use super::references::References;
use super::state::{FragmentSource, Quantity, TrainedState};
use crate::durable::write_file;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::model::{Model, hf};

/// Writes a checkpoint's files into `folder`, with the manifest last. Each number is read once.
pub(super) fn write(
    folder: &Path,
    model: &Model,
    state: &mut TrainedState<impl FragmentSource>,
    counters: &Counters,
    run: &RunInfo,
) -> Result<()> {
    let mut updates = BTreeMap::new();
    let mut choice = run.result_dtype.is_none().then(|| model.result_dtype_choice());
    model.export(&folder.join(model.result_name()), Dtype::F32, |name, sink| {
        let count = state.read(model, Quantity::Master, name, &mut |values| {
            choice.iter_mut().for_each(|choice| choice.see(name, values));
            sink(values)
        })?;
        choice.iter_mut().for_each(|choice| choice.end_tensor());
        updates.insert(name.to_owned(), count);
        Ok(())
    })?;
    if state.has_moments {
        let moments = [Quantity::FirstMoment, Quantity::SecondMoment];
        for (moment, to) in moments.into_iter().zip(MOMENT_FOLDERS) {
            hf::export(&folder.join(to), None, Dtype::F32, &model.tensors(), |name, sink| {
                state.read(model, moment, name, sink).map(drop)
            })?;
        }
    }
    if let Some(references) = &run.references {
        write_file(&folder.join(References::NAME), &references.encode())?;
    }
    let result_dtype = run.result_dtype.or(choice.map(|choice| choice.dtype()));
    manifest::write(folder, counters.clone(), RunInfo { result_dtype, ..run.clone() }, updates)
}
