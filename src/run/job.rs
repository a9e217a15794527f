//! All of a run that stays the same under every layout: its settings, model and data, each checked.

use std::sync::Arc;

use indicatif::HumanCount;
use itertools::Itertools;

use super::data_source::{self, OwnExamples, RunData};
use super::extension::{self, Rollback};
use super::folder::RunFolder;
use super::held_out::{self, Part};
use super::identity;
use super::model_source::{self, SourcedModel};
use super::reference::{Reference, ReferenceNeeds};
use crate::checkpoint::{Checkpoint, RunInfo};
use crate::config::{CONFIG, RunSettings, Settings};
use crate::error::{Error, Result};
use crate::events::{self, Event, Subject, Warning};
use crate::model::Model;
use crate::optim::RateSchedule;
use crate::placement::{Layout, PlanRequest};
use crate::setting::{EVAL_DATA, EVAL_FRACTION, MODEL, PATIENCE};
use crate::train::{Batches, Examples, warn_of_notices};

pub struct Job {
    /// With the steps, the learning rate and its warm-up filled in.
    pub settings: RunSettings,
    /// As `settings`, but `steps` is only what the user gave, so a resume derives it from `epochs` again.
    pub settings_to_store: RunSettings,
    pub model: Model,
    pub batches: Batches,
    pub rates: RateSchedule,
    pub held_out: Option<Arc<Examples>>,
    pub held_out_parts: Vec<Part>,
    /// None unless its objective needs one.
    pub reference: Option<Reference>,
    /// What each checkpoint records of the run. `Session::start` adds the plan.
    pub info: RunInfo,
    /// Whether the run's first losses were measured on the data that it has now.
    pub is_data_unchanged: bool,
    facts: Vec<(Subject, String)>,
}

/// A job, with the folder that it will write to and the checkpoint that it goes on from.
pub struct PreparedRun {
    pub job: Job,
    pub folder: RunFolder,
    pub checkpoint: Option<Checkpoint>,
}

impl Job {
    /// Makes every check that needs no device. It creates nothing in the folder of a new run.
    pub fn prepare(
        mut settings: RunSettings,
        own_model: Option<Model>,
        own_examples: OwnExamples,
    ) -> Result<PreparedRun> {
        settings.check()?;
        settings.check_out()?;
        own_examples.check_against(&settings)?;
        let folder = settings
            .out
            .as_deref()
            .map(|out| RunFolder::named(out, settings.resume))
            .transpose()?;
        let checkpoint = folder.as_ref().map(RunFolder::newest).transpose()?.flatten();
        let stored = settings
            .out
            .as_ref()
            .filter(|_| checkpoint.is_some())
            .and_then(|out| RunSettings::from_file(out.join(CONFIG)).ok());
        if let Some(stored) = &stored {
            settings.inherit_derived_values(stored);
            settings.changes_from(stored)?.into_iter().for_each(events::emit);
        }

        let names_no_model =
            own_model.is_none() && settings.model.is_none() && settings.adapter.is_none();
        if let Some(out) = settings
            .out
            .as_ref()
            .filter(|_| settings.resume && checkpoint.is_none() && names_no_model)
        {
            return Err(Error::input(format!(
                "{} holds no run to resume, and there is no {MODEL} to start one from",
                out.display()
            )));
        }

        let names_same_template =
            stored.as_ref().is_some_and(|stored| stored.chat_template == settings.chat_template);
        let names_same_model = stored.is_some_and(|stored| settings.names_same_model_as(&stored));
        let model = match (own_model, &checkpoint) {
            (Some(model), _) => model_source::adopt(&settings, model)?.into(),
            (None, Some(checkpoint)) if names_same_model => {
                model_source::reopen(&settings, checkpoint)?
            }
            (None, Some(checkpoint)) if names_same_template => {
                model_source::open(&model_source::with_saved_template(&settings, checkpoint))?
                    .into()
            }
            (None, _) => model_source::open(&settings)?.into(),
        };
        let (job, stable) = Self::new(settings, model, own_examples, checkpoint.as_ref())?;
        let mut folder =
            folder.unwrap_or_else(|| RunFolder::numbered(&model_name(&job.settings, &job.model)));
        // A setting that cannot be stored is refused before the folder is made.
        job.settings_to_store.to_stored_toml(&folder.path()?)?;
        let ends = stable.as_ref().zip(checkpoint.as_ref());
        folder.rollback = ends.map(|(stable, decayed)| Rollback::new(stable, decayed));
        Ok(PreparedRun { job, folder, checkpoint: stable.or(checkpoint) })
    }

    /// Also returns the earlier checkpoint that the job goes on from, if it extends a stable part.
    fn new(
        mut settings: RunSettings,
        sourced: SourcedModel,
        own_examples: OwnExamples,
        resumed: Option<&Checkpoint>,
    ) -> Result<(Self, Option<Checkpoint>)> {
        warn_of_notices(&sourced.model);
        sourced.model.check()?;
        let stored_info = resumed.map(|checkpoint| &checkpoint.run);
        let RunData { mut model, training, held_out, held_out_parts, file_names, commits } =
            data_source::open(&settings, sourced.model, own_examples, stored_info)?;

        // A resumed run keeps its dropout, whatever its adapter's own files say.
        if let Some(stored) = stored_info.filter(|_| model.adapter.is_some()) {
            model =
                model.with_lora_dropout(settings.lora_dropout.unwrap_or(stored.lora_dropout))?;
        }
        settings.training.quantize = model.resolved_quantize(settings.training.quantize);

        let epochs = settings.last_epoch();
        let mut batches = Batches::new(training, &settings.training, epochs, !settings.no_shuffle);
        let mut stable = None;
        if let Some(checkpoint) = resumed {
            batches = batches.resumed_at(&checkpoint.counters);
            let asked = Settings { steps: Some(batches.steps()), ..settings.training.clone() };
            stable = extension::stable_checkpoint(checkpoint, &asked.rate_schedule(&model)?);
        }
        if let Some(checkpoint) = &stable {
            batches = batches.resumed_at(&checkpoint.counters);
        }
        let asked_steps = settings.training.steps.replace(batches.steps());
        settings.training.lr = Some(settings.training.resolved_lr(&model));
        settings.training.warmup_steps = Some(settings.training.resolved_warmup());
        let mut rates = settings.training.rate_schedule(&model)?;
        let mut settings_to_store = settings.clone();
        settings_to_store.training.steps = asked_steps;

        let of_model = match resumed {
            Some(checkpoint) if sourced.has_lost_base => checkpoint.run.identity.clone(),
            _ => model.identity()?,
        };
        let mut info = RunInfo {
            identity: identity::of_run(of_model, &model, &settings, &batches.examples),
            result_dtype: settings.save_dtype,
            data_summary: Some(batches.examples.summary()),
            held_out_fingerprint: held_out.as_ref().map(Examples::fingerprint),
            data_files: file_names,
            data_commits: commits,
            trained_tokens: model.trained_tokens(),
            lora_dropout: model.lora_dropout(),
            ..RunInfo::default()
        };
        let mut is_data_unchanged = true;
        if let Some(checkpoint) = resumed {
            identity::check_resumable(checkpoint, &info, &settings)?;
            let changes = identity::data_changes(&checkpoint.run, &info);
            is_data_unchanged = changes.is_empty();
            if !is_data_unchanged && checkpoint.counters.step.0 > 0 {
                check_redrawn_split(&settings)?;
            }
            changes.into_iter().for_each(events::emit);
            let start = stable.as_ref().unwrap_or(checkpoint);
            rates = extension::continued(start, rates, settings.rewarm_steps)?;
        }
        info.rates = Some(rates);

        let facts =
            describe(&model_name(&settings, &model), &model, &batches.examples, held_out.as_ref());
        for (subject, description) in facts.iter().cloned() {
            events::emit(Event::Described { subject, description });
        }
        let held_out = held_out.map(Arc::new);
        let reference = Reference::prepare(&ReferenceNeeds {
            settings: &settings,
            model: &model,
            batches: &batches,
            held_out: held_out.as_ref(),
            resumed,
        })?;
        let job = Self {
            reference,
            settings,
            settings_to_store,
            model,
            batches,
            rates,
            held_out,
            held_out_parts,
            info,
            is_data_unchanged,
            facts,
        };
        Ok((job, stable))
    }

    pub fn plan_request(&self) -> PlanRequest<'_> {
        let lengths = data_source::lengths(&self.batches.examples, self.held_out.as_deref());
        PlanRequest::new(&self.model, &self.settings.training, lengths).with_checkpoints()
    }

    /// Whether the held-out data is evaluated after this step, where 0 is the run's start.
    pub fn evaluates_after(&self, step: u64) -> bool {
        let steps = self.batches.steps();
        // A short run needs more evaluations than usual before its patience can run out.
        let least = if self.settings.patience().is_some() { 1 } else { 50 };
        let every = self.settings.eval_every.unwrap_or((steps / 10).max(least));
        self.held_out.is_some() && (step.is_multiple_of(every) || step == steps)
    }

    pub fn evaluation_mark(&self) -> Option<String> {
        held_out::mark(&self.info, self.settings.training.dpo_beta)
    }

    /// Whether a longer run would go on from this step, which must therefore be saved.
    pub fn is_stable_end(&self, step: u64) -> bool {
        self.rates.stable_end() == Some(step)
    }

    /// The labelled lines at the top of the run's report.
    pub fn facts_with(&self, layout: &Layout) -> Vec<(String, String)> {
        let facts = self.facts.iter().cloned().chain([(Subject::Plan, layout.to_string())]);
        facts.map(|(subject, description)| (subject.to_string(), description)).collect()
    }
}

/// A fraction of other data is drawn afresh, and so holds out examples that have been trained on.
fn check_redrawn_split(settings: &RunSettings) -> Result<()> {
    if settings.eval_fraction.is_none() {
        return Ok(());
    }
    let notice = format!(
        "{EVAL_FRACTION} now holds out other examples, which may have been trained on, so the \
         validation loss may be too low. Hold out a file with {EVAL_DATA}"
    );
    if settings.patience().is_some() {
        return Err(Error::input(format!("{notice}, or give {PATIENCE} 0")));
    }
    events::warn(Warning::DataNotice { notice });
    Ok(())
}

fn model_name(settings: &RunSettings, model: &Model) -> String {
    let opened_as = model.origin.as_ref().map(|origin| origin.name.clone());
    settings.model.clone().or(opened_as).unwrap_or_else(|| "own-model".into())
}

/// Says what is about to be trained.
fn describe(
    name: &str,
    model: &Model,
    training: &Examples,
    held_out: Option<&Examples>,
) -> Vec<(Subject, String)> {
    let kind = match (&model.adapter, model.stored_weights()) {
        (Some(_), _) => " in a LoRA adapter",
        (None, Some(_)) => "",
        (None, None) => ", from random weights",
    };
    let dropout = Some(model.lora_dropout()).filter(|&rate| rate > 0.0);
    let dropout = dropout.map_or(String::new(), |rate| format!(" with dropout {rate}"));
    let parameters = HumanCount(model.size() as u64);
    let mut facts = vec![
        (Subject::Model, format!("{name}, {parameters} parameters{kind}{dropout}")),
        (Subject::Data, training.summary()),
    ];
    facts.extend(held_out.map(|examples| (Subject::HeldOutData, examples.summary())));
    facts.extend(model.objective.as_ref().map(|own| (Subject::Objective, own.to_string())));
    let tokens = model.trained_tokens();
    if !tokens.is_empty() {
        facts.push((Subject::TrainedTokens, tokens.iter().join(", ")));
    }
    facts
}
