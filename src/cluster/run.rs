//! A whole run, from its settings to its result, under as many layouts as its hosts make it take.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::HumanCount;

use super::batches::Batches;
use super::course::{self, Conclusion, Course};
use super::hosts::{Door, Launch};
use super::job::JobData;
use super::layout::Layout;
use super::muster::Muster;
use super::run_folder::{self, RunFolder};
use super::saver::Saver;
use super::{Job, JobSettings, Trainer, signals, stored_settings};
use crate::checkpoint::{Checkpoint, Counters, RunInfo, Writer};
use crate::console;
use crate::data::Dataset;
use crate::error::{Error, ErrorKind, Result};
use crate::report::{Outputs, RunDescription};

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
    let outcome = run(settings, &mut door);
    door.iter().for_each(|door| door.close(outcome.as_ref().err()));
    outcome.map(Some)
}

/// What stays the same under every layout.
struct Campaign {
    folder: RunFolder,
    batches: Batches,
    held_out: Option<Dataset>,
    facts: Vec<(String, String)>,
    /// Without the plan and its pins.
    run: RunInfo,
    stored_settings: JobSettings,
    has_checkpoint: bool,
    /// Whether this process has had a layout.
    has_started: bool,
    has_its_first_data: bool,
}

fn run(settings: JobSettings, door: &mut Option<Arc<Door>>) -> Result<PathBuf> {
    settings.check()?;
    let (folder, resumed) = match &settings.out {
        Some(path) => RunFolder::named(path, settings.resume)
            .map(|(folder, resumed)| (Some(folder), resumed))?,
        None if settings.resume => {
            return Err(Error::input("--resume needs the run's folder: name it with --out"));
        }
        None => (None, None),
    };
    let mut job = match settings.out.as_ref().zip(resumed.as_ref()) {
        Some((run, checkpoint)) => {
            let asked = JobSettings { out: None, ..settings.clone() };
            let changes = stored_settings::changes(&run.join(run_folder::CONFIG), &asked);
            changes
                .iter()
                .flatten()
                .for_each(|change| console::note(format_args!("Changed: {change}")));
            Job::resuming(settings, checkpoint, changes.as_deref())?
        }
        None => Job::new(settings)?,
    };
    let campaign = job.prepare(folder, resumed.as_ref())?;
    job.run(campaign, resumed, door)
}

impl Job {
    fn run(
        &self,
        mut campaign: Campaign,
        mut resumed: Option<Checkpoint>,
        door: &mut Option<Arc<Door>>,
    ) -> Result<PathBuf> {
        let lengths = self.lengths([&campaign.batches.data].into_iter().chain(&campaign.held_out));
        let mut muster =
            Muster::gather(self, lengths, door, &mut campaign.folder, resumed.as_ref())?;
        loop {
            let saved = resumed.as_ref().map(|checkpoint| checkpoint.counters.step.0);
            let layout = match (muster.lay_out(resumed.as_ref()), saved) {
                (Err(_), Some(step)) if signals::asked() => {
                    return Err(course::interrupted(&campaign.folder.path()?, step));
                }
                (layout, _) => layout?,
            };
            match campaign.follow(self, (&mut muster, &layout), resumed) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => muster.policy.on_save(),
                Err(error) => {
                    let (path, saved) = (campaign.folder.path()?, campaign.folder.saved_step()?);
                    let outcome = muster.recover(error, saved);
                    let outcome = outcome.map_err(|error| with_advice(error, &path, saved));
                    outcome.map_err(|error| muster.final_if_interrupted(error))?;
                }
            }
            resumed = campaign.newest()?;
        }
    }

    /// Without a `folder`, the run gets one that is named after its model.
    fn prepare(
        &mut self,
        folder: Option<RunFolder>,
        resumed: Option<&Checkpoint>,
    ) -> Result<Campaign> {
        self.model.check()?;
        let origin = self.model.origin.as_ref().map(|origin| origin.name.clone());
        let name = self.settings.model.clone().or(origin).unwrap_or_default();
        let folder = folder.unwrap_or_else(|| RunFolder::numbered(&name));
        let JobData { training: data, held_out } = self.open_data(resumed)?;
        let mut batches = Batches::new(data, &self.settings);
        resumed.iter().for_each(|checkpoint| batches.resume(&checkpoint.counters));

        // Whole steps would not mean the same as the epochs that they were derived from.
        let mut stored = JobSettings { out: None, ..self.settings.clone() };
        let training = &mut self.settings.training;
        training.steps = Some(batches.steps());
        training.warmup_steps = Some(training.resolved_warmup());
        stored.training.warmup_steps = training.warmup_steps;
        training.rates(&self.model)?;
        // A setting that cannot be stored is refused before any folder is made.
        stored_settings::to_toml(&stored, Path::new("."))?;
        let run = RunInfo {
            identity: self.identity(&batches.data, resumed)?,
            result_dtype: self.settings.save_dtype,
            data_summary: Some(batches.data.summary().to_string()),
            held_out_fingerprint: held_out.as_ref().map(Dataset::fingerprint),
            trained_tokens: self.model.trained_tokens(),
            ..RunInfo::default()
        };
        resumed.iter().try_for_each(|checkpoint| self.check_resumable(checkpoint, &run))?;
        Ok(Campaign {
            has_its_first_data: resumed
                .is_none_or(|checkpoint| !note_changed_data(&checkpoint.run, &run)),
            facts: self.facts(&name, &batches.data, held_out.as_ref()),
            stored_settings: stored,
            has_checkpoint: resumed.is_some(),
            has_started: false,
            folder,
            batches,
            held_out,
            run,
        })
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
        let mut facts = vec![fact("Model", model), fact("Data", data.summary())];
        facts.extend(held_out.map(|data| fact("Held out", data.summary())));
        let tokens = self.model.trained_tokens();
        if !tokens.is_empty() {
            let ids: Vec<_> = tokens.iter().map(u32::to_string).collect();
            facts.push(fact("Tokens whose rows the adapter trains too", ids.join(", ")));
        }
        facts
    }
}

/// Returns whether the data or the held-out data has changed.
fn note_changed_data(was: &RunInfo, now: &RunInfo) -> bool {
    let has_other_data = was.identity.get("data") != now.identity.get("data");
    if has_other_data {
        console::note("Changed: the data, so the examples from here on are others");
    }
    // Format 1 tells neither the one nor the other.
    let has_other_held_out =
        was.data_summary.is_some() && was.held_out_fingerprint != now.held_out_fingerprint;
    if has_other_held_out {
        console::note("Changed: the held-out data, so earlier validation losses do not compare");
    }
    has_other_data || has_other_held_out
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
                self.folder.path()?.display()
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
        let mut course = self.start(job, (muster, layout), resumed)?;
        let first = course.done();
        if muster.policy.is_wary() {
            course.saver.hurry();
            muster.postpone_news(2 * job.settings.training.host_patience());
        }
        let mut train = || loop {
            course.train(|| muster.has_news())?;
            if course.is_over() {
                return course.conclude(job.settings.save_dtype).map(Some);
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
            Ok(Some(Conclusion { result, hash, setback })) => {
                course.outputs.finish()?;
                console::note(format_args!("Weight hash: {hash:.16}"));
                setback.iter().for_each(console::warn);
                Ok(Some(result))
            }
            Err(error) if !(error.kind() == ErrorKind::Fault && muster.may_recover()) => {
                // A run that fails still finishes the checkpoint that it had begun.
                _ = course.finish_save();
                let is_whole = course.trainer.is_usable() && error.kind() != ErrorKind::Diverged;
                if is_whole && course.save_at_all_costs().is_ok() && !signals::asked() {
                    console::note(format_args!(
                        "Step {} is saved, for --resume or `motley export`",
                        course.done()
                    ));
                }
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

    fn start(
        &mut self,
        job: &Job,
        (muster, layout): (&Muster, &Layout),
        resumed: Option<Checkpoint>,
    ) -> Result<Course<'_>> {
        let (Job { model, settings, .. }, mut facts) = (job, self.facts.clone());
        facts.push(fact("Plan", layout));
        muster.explain(layout);
        let done = resumed.as_ref().map(|checkpoint| checkpoint.counters.step.0);
        // After planning, whose refusals are the more basic. A run that recovers has to go on anyway.
        if !self.has_started && done < Some(self.batches.steps()) {
            job.check_disk_space(&self.folder.path()?)?;
        }
        self.has_started = true;
        let trainer =
            Trainer::start(model.clone(), &settings.training, layout, resumed, |mesh| mesh)?;

        let held = self.folder.claim()?;
        let writer = Writer { folder: held.clone(), keep: settings.keep_checkpoints };
        let run = RunInfo { pins: muster.pins(), plan: layout.to_json(), ..self.run.clone() };
        if done.is_none() {
            // First of all, so that whatever else a killed start leaves can be resumed.
            writer.save(model, &[], &Counters::default(), &run)?;
            self.has_checkpoint = true;
        }
        let plan = format!("{:#}\n", run.plan);
        let config = stored_settings::to_toml(&self.stored_settings, &held.path()?)?;
        for (name, text) in [(run_folder::CONFIG, &config), (run_folder::PLAN, &plan)] {
            let written = held.write_essential(name, text);
            // A full disk must not keep a run from recovering.
            written.or_else(|error| done.map(|_| console::warn(&error)).ok_or(error))?;
        }
        let title = held.path()?.display().to_string();
        console::note(format_args!("RunInfo folder: {title}"));
        done.iter().for_each(|step| console::note(format_args!("Resuming after step {step}")));

        let workers = layout.worker_names(model);
        let steps = self.batches.steps();
        let about = RunDescription { title, facts, workers, steps, done, trace: settings.trace };
        signals::watch()?;
        Ok(Course {
            outputs: Outputs::open(&held, about)?,
            saver: Saver::new(writer, run, settings.checkpoint_every, done.unwrap_or(0)),
            eval_every: settings.eval_every.unwrap_or((steps / 10).max(50)),
            has_its_first_data: self.has_its_first_data,
            batches: &self.batches,
            held_out: self.held_out.as_ref(),
            trainer,
        })
    }
}
