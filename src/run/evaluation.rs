//! The loss of a stored model on some files, outside any run.

use std::sync::Arc;

use super::folder::weights_in;
use super::starting_model::StartingModel;
use super::{held_out, model_source};
use crate::checkpoint::References;
use crate::config::{CONFIG, ObjectiveKind, Optimizer, RowSettings, RunSettings, Settings};
use crate::data::{Commits, Dataset, Example, Source, SourceFinder, files_of};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, LongTask, Subject, TaskProgress};
use crate::model::Model;
use crate::optim::Decay;
use crate::placement::{Layout, Placer, PlanRequest};
use crate::quant::Quantize;
use crate::run_layout::run_that_wrote;
use crate::setting::{COLUMNS, IGNORE_COLUMNS};
use crate::train::{
    Examples, Loader, LossSums, StartOptions, Trainer, warn_of_notices, with_needed_rows,
};

pub struct FileLoss {
    pub name: String,
    pub examples: usize,
    pub sums: LossSums,
}

/// Evaluates the model with this `name` on the `eval_data` of the settings, as a run would. If it is a
/// run or a part of one, that lends the settings that decide its validation loss, unless they are
/// given. An adapter's `base` may have moved.
pub fn evaluate(
    name: &str,
    base: Option<&str>,
    mut settings: RunSettings,
) -> Result<Vec<FileLoss>> {
    let weights = weights_in(name)?;
    let run = run_that_wrote(weights.as_ref());
    let stored = run.as_ref().map(|run| RunSettings::from_file(run.join(CONFIG))).transpose()?;
    let stored = stored.unwrap_or_default();
    settings.training.seq_len = settings.training.seq_len.or(stored.training.seq_len);
    let asked_objective = settings.training.objective;
    // A run on pairs may still be evaluated on chats, so its objective only chooses between the two.
    if asked_objective == ObjectiveKind::Auto && stored.training.objective == ObjectiveKind::Dpo {
        settings.training.objective = ObjectiveKind::Dpo;
    }
    if asked_objective != ObjectiveKind::Sft {
        settings.training.dpo_beta = settings.training.dpo_beta.or(stored.training.dpo_beta);
    }
    // No step is taken, so these only spare memory and checks.
    settings.training.optimizer = Optimizer::Sgd;
    settings.training.lr_schedule = Decay::Constant;
    settings.check()?;
    let training = &settings.training;
    let model = Model::open_on(&weights, base)?;
    if model.stored_weights().is_none() {
        return Err(Error::input(format!(
            "{name} has no weights, so there is nothing to evaluate"
        )));
    }
    let with_template =
        |model| model_source::with_template_of(&settings, model).map(with_needed_rows);
    let mut model = with_template(model)?;
    warn_of_notices(&model);
    model.check()?;

    let sources = SourceFinder::new(Commits::new()).held_out(&settings.eval_data)?;
    let dataset = read(&model, &sources, &settings, &stored)?;
    let parts = held_out::parts(&dataset, &sources, usize::MAX);
    let examples = Examples::from(dataset);
    asked_objective.check_against(examples.has_pairs())?;
    describe(Subject::Data, examples.summary());

    let mut reference = None;
    if examples.has_pairs() {
        let StartingModel { model: start, name } = match &run {
            Some(run) => StartingModel::of_run(run, &stored, base)?,
            None => StartingModel::of_adapter(&model, &weights)?,
        };
        let objective = Settings { dpo_beta: training.dpo_beta, ..Settings::default() };
        model = objective.choose_objective(model, true)?;
        // Both are rounded alike, whatever a starting adapter was trained on.
        let start = with_template(start)?
            .with_base_quantize(Quantize::Auto)
            .quantized(model.resolved_quantize(training.quantize))?;
        reference = Some(objective.choose_objective(start, true)?.frozen());
        let objective = model.objective.as_ref().expect("pairs have an objective");
        describe(Subject::Objective, format!("{objective}, against {name}"));
    }

    let model = model.quantized(training.quantize)?.frozen();
    let layout = Placer::on_this_host(PlanRequest::new(&model, training, examples.lengths()))?;
    describe(Subject::Plan, layout.to_string());
    let references = reference.map(|start| references_of(start, &examples, training, &layout));
    let references = references.transpose()?.unwrap_or_default();
    let mut trainer = Trainer::start(model, training, &layout, StartOptions::default())?;
    trainer.references = references;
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

/// Reads the files under the `stored` run's columns, unless any are `given`. A renaming then applies
/// to the rows that have its field.
fn read(
    model: &Model,
    sources: &[Source],
    given: &RunSettings,
    stored: &RunSettings,
) -> Result<Dataset> {
    let names_columns =
        |rows: &RowSettings| !rows.columns.is_empty() || !rows.ignore_columns.is_empty();
    let is_lent = !names_columns(&given.rows) && names_columns(&stored.rows);
    let RowSettings { columns, ignore_columns, .. } =
        if is_lent { &stored.rows } else { &given.rows }.clone();
    let rows = RowSettings { columns, ignore_columns, ..given.rows };
    let loader = Loader::new(model, given.training.seq_len, &rows)?
        .preferring_pairs(given.training.asks_for_pairs(model));
    let explain = |error: Error| {
        if is_lent && error.kind() == ErrorKind::Input {
            error.with_line(format_args!(
                "It is read under the run's {COLUMNS} and {IGNORE_COLUMNS}. Either of those, if given, replaces both"
            ))
        } else {
            error
        }
    };
    let dataset = loader.open(&files_of(sources)).map_err(explain)?.drawn_from(sources, &[])?;
    if !is_lent {
        loader.check_columns([&dataset].into_iter())?;
    }
    Ok(dataset)
}

/// Runs the pairs through the model `start`, on workers that end again.
fn references_of(
    start: Model,
    pairs: &Examples,
    settings: &Settings,
    layout: &Layout,
) -> Result<Arc<References>> {
    let mut trainer = Trainer::start(start, settings, layout, StartOptions::default())?;
    let progress = TaskProgress::start(LongTask::Reference, 0, pairs.len() as u64);
    let all = (0..pairs.len()).inspect(|&index| progress.set_done(index as u64));
    let is_empty = |pair: &Example| pair.trained_tokens() == 0;
    let scored =
        all.map(|index| pairs.get(index)).filter(|pair| !pair.as_ref().is_ok_and(is_empty));
    trainer.compute_references(scored)?;
    let references = trainer.references.clone();
    trainer.stop(settings.host_timeout());
    Ok(references)
}

fn describe(subject: Subject, description: String) {
    events::emit(Event::Described { subject, description });
}
