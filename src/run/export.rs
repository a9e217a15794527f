//! A run's weights for other tools: a folder, or a GGUF file. It needs no GPU.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::folder::{self, ResultSteps, newest_checkpoint};
use crate::checkpoint::{Checkpoint, Store, weights_folder};
use crate::data::Tokenizer;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Dtype;
use crate::model::hf::names::CONFIG;
use crate::model::{Config, Model, hf, locate_without_weights};
use crate::quant::{Format, Quantize};
use crate::report::Standing;
use crate::setting::{BEST, DTYPE, EVAL_DATA, EVAL_FRACTION, MERGE, STEP, TO};
use crate::stop::StopToken;
use crate::train::add_stop_tokens;

/// Which of a run's steps is exported.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum WantedStep {
    /// That of its result if it has finished, and otherwise the newest.
    #[default]
    Usual,
    Best,
    Numbered(u64),
}

/// The weights that are to be exported.
struct Source {
    folder: PathBuf,
    step: Option<u64>,
    /// The type that their run was asked to write its result in.
    result_dtype: Option<Dtype>,
}

#[derive(Default)]
pub struct ExportOptions<'a> {
    pub step: WantedStep,
    /// Where an adapter's base is, if not where the adapter says.
    pub base: Option<&'a str>,
    pub format: Option<Format>,
    /// With this, the adapter is added to its base, which is first rounded as the setting says.
    pub merge: Option<Quantize>,
    pub stop: StopToken,
}

/// `from` is a run, one of its checkpoints, an adapter or a model's folder. Returns the step, where
/// that is known.
pub fn export(from: &Path, to: &Path, options: &ExportOptions) -> Result<Option<u64>> {
    let ExportOptions { step, base, format, merge, ref stop } = *options;
    let is_gguf = hf::has_gguf_extension(to);
    if !is_gguf {
        folder::refuse_file_name(TO, to)?;
    }
    let source = find_source(from, step)?;
    let mut model = Model::open_path_on(&source.folder, base)?;
    add_stop_tokens(&mut model, None);
    let is_adapter = hf::is_adapter(&source.folder);
    let result_dtype = source.result_dtype.filter(|_| merge.is_none());
    if let Some(quantize) = merge {
        model = model.quantized(quantize)?;
    }

    stop.watch_signals()?;
    if is_gguf && (merge.is_some() || !is_adapter) {
        let folder = model.folder().expect("the model was opened");
        let tokenizer = Tokenizer::open(folder)?;
        let format = format.or(result_dtype.map(Format::Float));
        model.export_gguf(to, format, merge.is_some(), tokenizer.parts(folder), stop)?;
        return Ok(source.step);
    }
    let dtype = format.map(require_float).transpose()?;
    if is_gguf {
        refuse_new_tokens(&model)?;
        model.export_gguf_adapter(to, dtype.unwrap_or(Dtype::F32))?;
    } else if merge.is_some() {
        model.export_merged(to, dtype, stop)?;
    } else {
        model.deliver_stored(to, dtype.or(result_dtype).unwrap_or(model.dtype()), stop)?;
    }
    Ok(source.step)
}

fn require_float(format: Format) -> Result<Dtype> {
    format.dtype().ok_or_else(|| {
        Error::input(format!(
            "{DTYPE} {} is only for a whole model in GGUF: give {TO} FILE.gguf, with {MERGE} for an \
             adapter",
            format.name()
        ))
    })
}

/// llama.cpp takes its tokenizer from the base, whatever adapter it is given.
fn refuse_new_tokens(model: &Model) -> Result<()> {
    let trained = model.trained_tokens();
    let Some(origin) = model.origin.as_ref().filter(|_| !trained.is_empty()) else { return Ok(()) };
    let base = locate_without_weights(&origin.name)?;
    let vocabulary = Config::read(&base)?.vocab_size;
    let (before, now) = (Tokenizer::open(base)?, Tokenizer::open(&origin.folder)?);
    if trained.iter().any(|&id| id as usize >= vocabulary || (before.lacks(id) && !now.lacks(id))) {
        return Err(Error::input(format!(
            "the adapter adds tokens to its base, which a GGUF adapter cannot do. Add {MERGE} to \
             write the whole model"
        )));
    }
    Ok(())
}

fn find_source(from: &Path, wanted: WantedStep) -> Result<Source> {
    if from.is_file() {
        return Err(Error::input(format!(
            "{} is a file. Name the folder of a run, a checkpoint, an adapter or a model",
            from.display()
        )));
    }
    let newest = Store::of_run(from).newest_step()?;
    let result = weights_folder(from).and_then(|result| ResultSteps::of(&result));
    let current_result = result.filter(|result| Some(result.last) >= newest);
    let last_step = current_result.map(|result| result.last).or(newest);
    match (wanted, current_result, last_step) {
        (WantedStep::Usual, ..) if hf::is_adapter(from) || from.join(CONFIG).is_file() => {
            Ok(Source { step: folder::step_of(from), folder: from.into(), result_dtype: None })
        }
        (WantedStep::Usual, ..) if Checkpoint::is_in(from) => source_in(open(from)?, from),
        (WantedStep::Usual, Some(result), _) if Some(result.weights) != newest => {
            source_of_step(from, result.weights)
        }
        (WantedStep::Usual, ..) => source_in(newest_checkpoint(from)?, from),
        (_, _, None) => Err(Error::input(format!(
            "{BEST} and {STEP} choose among a run's checkpoints, and {} holds none. Name the run's folder",
            from.display()
        ))),
        (WantedStep::Best, _, Some(last)) => source_of_step(from, best_step(from, last)?),
        (WantedStep::Numbered(step), ..) => source_of_step(from, step),
    }
}

fn best_step(run: &Path, last_step: u64) -> Result<u64> {
    match Standing::read(run, last_step)?.best().map(|best| best.step) {
        None => Err(Error::input(format!(
            "{} has no validation loss, so no step is its best. That takes {EVAL_DATA} or \
             {EVAL_FRACTION} in training",
            run.display()
        ))),
        Some(0) => Err(Error::input(format!(
            "no saved step of {} has a lower validation loss than the model that it started from",
            run.display()
        ))),
        Some(step) => Ok(step),
    }
}

fn source_of_step(run: &Path, step: u64) -> Result<Source> {
    let store = Store::of_run(run);
    let checkpoint = store.folder_of(step);
    if checkpoint.exists() {
        return source_in(open(&checkpoint)?, &checkpoint);
    }
    // A checkpoint has the masters in f32, but the last one may not have fitted on the disk.
    if let Some(result) = weights_folder(run).filter(|result| folder::step_of(result) == Some(step))
    {
        return Ok(Source { folder: result, step: Some(step), result_dtype: None });
    }
    let kept =
        store.list()?.into_iter().rev().map(|(step, _)| step).filter(|&step| step > 0).join(", ");
    let advice = if kept.is_empty() {
        "It has saved no step".into()
    } else {
        format!("{STEP} takes one of {kept}")
    };
    Err(Error::input(format!("{} has no checkpoint of step {step}. {advice}", run.display())))
}

fn open(checkpoint: &Path) -> Result<Checkpoint> {
    Checkpoint::open(checkpoint).map_err(|error| error.with_kind(ErrorKind::Input))
}

/// `from` is what messages call it.
fn source_in(checkpoint: Checkpoint, from: &Path) -> Result<Source> {
    if checkpoint.counters.updates == 0 {
        return Err(Error::input(format!(
            "{} holds nothing that was trained: no step of its run was applied",
            from.display()
        )));
    }
    Ok(Source {
        folder: checkpoint.weights_folder()?,
        step: Some(checkpoint.counters.step.0),
        result_dtype: checkpoint.run.result_dtype,
    })
}
