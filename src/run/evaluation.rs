//! The loss of a stored model on some files, outside any run.

use std::path::Path;

use super::folder::weights_in;
use super::held_out;
use crate::checkpoint::Store;
use crate::config::{CONFIG, Optimizer, RunSettings};
use crate::data::{Commits, SourceFinder, files_of};
use crate::error::{Error, Result};
use crate::events::{self, Event, LongTask, Subject, TaskProgress};
use crate::model::Model;
use crate::optim::Decay;
use crate::placement::{Placer, PlanRequest};
use crate::setting::{COLUMNS, IGNORE_COLUMNS};
use crate::train::{Examples, Loader, LossSums, StartOptions, Trainer, warn_of_notices};

pub struct FileLoss {
    pub name: String,
    pub examples: usize,
    pub sums: LossSums,
}

/// The settings to evaluate `model` under. If it is a run or a part of one, it keeps those that decide
/// its validation loss.
pub fn evaluation_settings(model: &str) -> Result<RunSettings> {
    let mut settings = RunSettings::default();
    let is_run =
        |folder: &&Path| Store::of_run(folder).folder().is_dir() && folder.join(CONFIG).is_file();
    let weights = weights_in(model)?;
    let weights = Path::new(&weights);
    let levels_up = if Store::holds(weights) { 3 } else { 1 };
    if let Some(run) =
        weights.ancestors().nth(levels_up).filter(|run| weights.is_dir() && is_run(run))
    {
        let stored = RunSettings::from_file(run.join(CONFIG))?.training;
        settings.training.seq_len = stored.seq_len;
    }
    Ok(settings)
}

/// Evaluates the model with this `name` on the `eval_data` of the settings, as a run would. An adapter's `base` may have moved.
pub fn evaluate(
    name: &str,
    base: Option<&str>,
    mut settings: RunSettings,
) -> Result<Vec<FileLoss>> {
    // No step is taken, so these only spare memory and checks.
    settings.training.optimizer = Optimizer::Sgd;
    settings.training.lr_schedule = Decay::Constant;
    settings.check()?;
    let training = &settings.training;
    let model = Model::open_on(&weights_in(name)?, base)?;
    if model.stored_weights().is_none() {
        return Err(Error::input(format!(
            "{name} has no weights, so there is nothing to evaluate"
        )));
    }
    warn_of_notices(&model);
    model.check()?;

    let sources = SourceFinder::new(Commits::new()).held_out(&settings.eval_data)?;
    let loader = Loader::new(&model, training.seq_len, &settings.rows)?;
    let dataset = loader.open(&files_of(&sources))?.drawn_from(&sources, &[])?;
    loader.check_columns([&dataset].into_iter())?;
    let parts = held_out::parts(&dataset, &sources, usize::MAX);
    let examples = Examples::from(dataset);
    if examples.has_pairs() {
        return Err(Error::input(format!(
            "the data holds preference pairs, whose loss needs a run's reference. Evaluate the better \
             answers with {COLUMNS} completion=chosen (messages=chosen if that is the whole chat) and \
             {IGNORE_COLUMNS} rejected"
        )));
    }
    events::emit(Event::Described { subject: Subject::Data, description: examples.summary() });

    let model = model.quantized(training.quantize)?.frozen();
    let layout = Placer::on_this_host(PlanRequest::new(&model, training, examples.lengths()))?;
    events::emit(Event::Described { subject: Subject::Plan, description: layout.to_string() });
    let mut trainer = Trainer::start(model, training, &layout, StartOptions::default())?;
    let progress = TaskProgress::start(LongTask::Evaluate, 0, examples.len() as u64);
    let advance = |index| {
        progress.set_done(index as u64);
        Ok(())
    };
    let loss_of = |part: held_out::Part| {
        let count = part.examples.len();
        let sums = held_out::evaluate(&mut trainer, &examples, part.examples, advance)?;
        Ok(FileLoss { name: part.name, examples: count, sums })
    };
    parts.into_iter().map(loss_of).collect()
}
