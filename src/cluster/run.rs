//! A whole run, from its settings to its result, under as many layouts as its hosts make it take.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::HumanCount;

use super::batches::Batches;
use super::course::{self, Course};
use super::hosts::{Door, Launch};
use super::layout::Layout;
use super::muster::Muster;
use super::run_folder::{self, RunFolder};
use super::saver::Saver;
use super::{Job, JobSettings, Trainer, signals};
use crate::checkpoint::{Checkpoint, Counters, Identity, Run, Store};
use crate::console;
use crate::data::Dataset;
use crate::durable;
use crate::error::{Error, ErrorKind, Result};
use crate::report::{About, Outputs};

/// Trains, and returns the folder of the result. A launcher's other tasks only lend their devices.
pub fn train(settings: JobSettings) -> Result<Option<PathBuf>> {
    let mut door = match Launch::detect(&settings.hosts)? {
        Some(launch) if launch.rank > 0 => {
            return settings.check_flags().and_then(|()| launch.serve(&settings)).map(|()| None);
        }
        // First of all, so that the others hear why if the job turns out to be wrong.
        Some(launch) => Some(launch.open_door(&settings)?),
        None => None,
    };
    let outcome = Job::new(settings).and_then(|job| job.run(&mut door));
    door.iter().for_each(|door| door.close(outcome.as_ref().err()));
    outcome.map(Some)
}

/// What stays the same under every layout.
struct Campaign {
    folder: RunFolder,
    batches: Batches,
    held_out: Option<Dataset>,
    facts: Vec<(String, String)>,
    identity: Identity,
    config: String,
    has_checkpoint: bool,
}

impl Job {
    fn run(mut self, door: &mut Option<Arc<Door>>) -> Result<PathBuf> {
        let (mut campaign, mut resumed) = self.prepare()?;
        let lengths = self.lengths([&campaign.batches.data].into_iter().chain(&campaign.held_out));
        let mut muster =
            Muster::gather(&self, lengths, door, &mut campaign.folder, resumed.as_ref())?;
        loop {
            let saved = resumed.as_ref().map(|checkpoint| checkpoint.counters.step.0);
            let layout = muster.lay_out(resumed.as_ref()).map_err(|error| match saved {
                Some(step) if signals::asked() => course::interrupted(&campaign.folder.path, step),
                _ => error,
            })?;
            match campaign.follow(&self, (&mut muster, &layout), resumed) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => muster.policy.on_save(),
                Err(error) => {
                    let saved = campaign.folder.saved_step()?;
                    let advise = |error| with_advice(error, &campaign.folder.path, saved);
                    let outcome = muster.recover(error, saved).map_err(advise);
                    outcome.map_err(|error| muster.final_if_interrupted(error))?;
                }
            }
            resumed = campaign.newest()?;
        }
    }

    fn prepare(&mut self) -> Result<(Campaign, Option<Checkpoint>)> {
        self.model.check()?;
        let origin = self.model.origin.as_ref().map(|origin| origin.name.clone());
        let name = self.settings.model.clone().or(origin).unwrap_or_default();
        let (folder, resumed) =
            RunFolder::choose(self.settings.out.as_deref(), &name, self.settings.resume)?;
        let (data, held_out) = self.data()?;
        let mut batches = Batches::new(data, &self.settings);
        resumed.iter().for_each(|checkpoint| batches.resume(&checkpoint.counters));

        // Whole steps would not mean the same as the epochs that they were derived from.
        let mut stored = JobSettings { out: None, ..self.settings.clone() };
        let training = &mut self.settings.training;
        training.steps = Some(batches.steps());
        training.warmup_steps = Some(training.resolved_warmup());
        stored.training.warmup_steps = training.warmup_steps;
        training.rates(&self.model)?;
        let config = toml::to_string(&stored)
            .map_err(|cause| Error::input(format!("a setting cannot be stored: {cause}")))?;
        let identity = self.identity(&batches.data)?;
        resumed.iter().try_for_each(|checkpoint| self.check_resumable(checkpoint, &identity))?;
        let facts = self.facts(&name, &batches.data, held_out.as_ref());
        let has_checkpoint = resumed.is_some();
        Ok((
            Campaign { folder, batches, held_out, facts, identity, config, has_checkpoint },
            resumed,
        ))
    }

    /// Says what is about to be trained.
    fn facts(
        &self,
        name: &str,
        data: &Dataset,
        held_out: Option<&Dataset>,
    ) -> Vec<(String, String)> {
        let kind = match (&self.model.adapter, self.model.stored_weights()) {
            (Some(_), _) => " in a LoRA adapter",
            (None, Some(_)) => "",
            (None, None) => ", from random weights",
        };
        let model = format!("{name}, {} parameters{kind}", HumanCount(self.model.size() as u64));
        let facts = [fact("Model", model), fact("Data", data.summary())].into_iter();
        facts.chain(held_out.map(|data| fact("Held out", data.summary()))).collect()
    }
}

fn with_advice(error: Error, run: &Path, saved: Option<u64>) -> Error {
    match saved.filter(|_| matches!(error.kind(), ErrorKind::Fault | ErrorKind::Overflow)) {
        Some(step) => Error::new(
            error.kind(),
            format!(
                "{error}\nNothing after step {step} is saved. --resume --out {} goes on from there",
                run.display()
            ),
        ),
        None => error,
    }
}

fn fact(label: &str, value: impl std::fmt::Display) -> (String, String) {
    console::note(format_args!("{label}: {value}"));
    (label.into(), value.to_string())
}

impl Campaign {
    /// The checkpoint that the next layout starts from. None only before the first has been made.
    fn newest(&mut self) -> Result<Option<Checkpoint>> {
        let Some(checkpoint) = self.folder.newest()? else {
            let gone = format!(
                "the checkpoints in {} have gone, so the run cannot go on",
                self.folder.path.display()
            );
            return if self.has_checkpoint { Err(Error::other(gone)) } else { Ok(None) };
        };
        self.batches.resume(&checkpoint.counters);
        Ok(Some(checkpoint))
    }

    /// Trains under one layout. Returns the result, or None if the hosts call for another layout.
    fn follow(
        &mut self,
        job: &Job,
        (muster, layout): (&mut Muster, &Layout),
        resumed: Option<Checkpoint>,
    ) -> Result<Option<PathBuf>> {
        let (mut course, run) = self.start(job, (muster, layout), resumed)?;
        let first = course.done();
        if muster.policy.is_wary() {
            course.saver.hurry();
            muster.postpone_news(2 * job.settings.training.host_patience());
        }
        let mut train = || loop {
            course.train(|| muster.has_news())?;
            if course.is_over() {
                return course.conclude(&run, job.settings.save_dtype).map(Some);
            }
            if muster.wants_another_layout(layout) {
                match course.save_now()? {
                    Ok(()) => return Ok(None),
                    Err(error) => course.warn_of(&error),
                }
                muster.retry_change();
            }
        };
        let outcome = train();
        if course.done() > first + 1 {
            muster.policy.on_progress();
        }
        match outcome {
            Ok(Some(hash)) => {
                course.outputs.finish()?;
                console::note(format_args!("Weight hash: {hash:.16}"));
                Ok(Some(run.join(job.model.result_name())))
            }
            Err(error) if !(error.kind() == ErrorKind::Fault && muster.may_recover()) => {
                // A run that fails still finishes the checkpoint that it had begun.
                _ = course.finish_save();
                _ = course.outputs.finish();
                Err(error)
            }
            outcome => {
                course.outputs.hand_over();
                course.trainer.stop(job.settings.training.host_patience());
                outcome.map(|_| None)
            }
        }
    }

    /// With the run's folder, which has its name for good only now.
    fn start(
        &mut self,
        job: &Job,
        (muster, layout): (&Muster, &Layout),
        resumed: Option<Checkpoint>,
    ) -> Result<(Course<'_>, PathBuf)> {
        let (Job { model, settings }, mut facts) = (job, self.facts.clone());
        facts.push(fact("Plan", layout));
        muster.explain(layout);
        let done = resumed.as_ref().map(|checkpoint| checkpoint.counters.step.0);
        let trainer =
            Trainer::start(model.clone(), &settings.training, layout, resumed, |mesh| mesh)?;

        self.folder.claim()?;
        let (folder, plan) = (&self.folder.path, layout.to_json());
        let (identity, pins, dtype) = (self.identity.clone(), muster.pins(), job.result_dtype());
        let (store, run) = (Store::of_run(folder), Run { identity, pins, plan, dtype });
        if done.is_none() {
            // First of all, so that whatever else a killed start leaves can be resumed.
            store.save(model, &[], (&Counters::default(), &run), 1)?;
            self.has_checkpoint = true;
        }
        let plan = format!("{:#}\n", run.plan);
        for (name, text) in [(run_folder::CONFIG, &self.config), (run_folder::PLAN, &plan)] {
            let written = durable::replace_file(&folder.join(name), text.as_bytes());
            // A full disk must not keep a run from recovering.
            written.or_else(|error| done.map(|_| console::warn(&error)).ok_or(error))?;
        }
        console::note(format_args!("Run folder: {}", folder.display()));
        done.iter().for_each(|step| console::note(format_args!("Resuming after step {step}")));

        let (title, workers) = (folder.display().to_string(), layout.worker_names(model));
        let (steps, trace) = (self.batches.steps(), settings.trace);
        let (every, keep) = (settings.checkpoint_every, settings.keep_checkpoints);
        signals::watch()?;
        let course = Course {
            outputs: Outputs::open(folder, About { title, facts, workers, steps, done, trace })?,
            saver: Saver::new(store, run, every, keep, done.unwrap_or(0)),
            eval_every: settings.eval_every.unwrap_or((steps / 10).max(50)),
            batches: &self.batches,
            held_out: self.held_out.as_ref(),
            trainer,
        };
        Ok((course, folder.clone()))
    }
}
