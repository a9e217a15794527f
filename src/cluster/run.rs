//! A whole run: steps, evaluations and checkpoints, from its start or a checkpoint to its result.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::HumanCount;

use super::batches::Batches;
use super::layout::Layout;
use super::run_folder::{self, RunFolder};
use super::saver::Saver;
use super::{Job, JobSettings, Trainer, signals};
use crate::checkpoint::{Checkpoint, Counters, Run, Store};
use crate::data::Dataset;
use crate::durable;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::ids::Step;
use crate::report::{self, About, Outputs};

impl Job {
    /// Trains, and returns the folder of the result.
    pub fn run(mut self) -> Result<PathBuf> {
        self.model.check()?;
        let name = self
            .settings
            .model
            .clone()
            .or(self.model.origin.as_ref().map(|origin| origin.name.clone()))
            .unwrap_or_default();
        let (mut folder, resumed) =
            RunFolder::choose(self.settings.out.as_deref(), &name, self.settings.resume)?;
        let (data, held_out) = self.data()?;
        let batches = Batches::new(
            data,
            &self.settings,
            resumed.as_ref().map(|checkpoint| &checkpoint.counters),
        );
        // Whole steps would not mean the same as the epochs that they were derived from.
        let mut stored = JobSettings { out: None, ..self.settings.clone() };
        let training = &mut self.settings.training;
        training.steps = Some(batches.steps());
        training.warmup_steps = Some(training.resolved_warmup());
        stored.training.warmup_steps = training.warmup_steps;
        training.rates(&self.model)?;
        let identity = self.identity(&batches.data)?;
        resumed.iter().try_for_each(|checkpoint| self.check_resumable(checkpoint, &identity))?;

        let mut facts = self.facts(&name, &batches.data, held_out.as_ref());
        let layout = self.layout(resumed.as_ref(), [&batches.data].into_iter().chain(&held_out))?;
        facts.push(fact("Plan", &layout));
        layout.left_out().iter().for_each(report::note);
        let done = resumed.as_ref().map(|checkpoint| checkpoint.counters.step.0);
        let trainer = Trainer::start(
            self.model.clone(),
            &self.settings.training,
            &layout,
            resumed,
            |mesh| mesh,
        )?;

        folder.claim()?;
        let (store, plan) = (Store::of_run(&folder.path), layout.to_json());
        let run =
            Run { identity, pins: self.pins(), plan: plan.clone(), dtype: self.result_dtype() };
        if done.is_none() {
            // First of all, so that whatever else a killed start leaves can be resumed.
            store.save(&self.model, &[], (&Counters::default(), &run), 1)?;
        }
        let config = toml::to_string(&stored)
            .map_err(|cause| Error::input(format!("a setting cannot be stored: {cause}")))?;
        durable::replace_file(&folder.path.join(run_folder::CONFIG), config.as_bytes())?;
        durable::replace_file(
            &folder.path.join(run_folder::PLAN),
            format!("{plan:#}\n").as_bytes(),
        )?;
        report::note(format_args!("Run folder: {}", folder.path.display()));
        done.iter().for_each(|step| report::note(format_args!("Resuming after step {step}")));

        let (title, workers) =
            (folder.path.display().to_string(), layout.worker_names(&self.model));
        let about = About {
            title,
            facts,
            workers,
            steps: batches.steps(),
            done,
            trace: self.settings.trace,
        };
        let mut course = Course {
            outputs: Outputs::open(&folder.path, about)?,
            saver: Saver::new(
                store,
                run,
                self.settings.checkpoint_every,
                self.settings.keep_checkpoints,
                done.unwrap_or(0),
            ),
            eval_every: self.settings.eval_every.unwrap_or((batches.steps() / 10).max(50)),
            result: folder.path.join(self.model.result_name()),
            interrupted: signals::watch()?,
            trainer,
            batches,
            held_out,
        };
        let outcome = course.train().and_then(|()| course.conclude(&self));
        let Course { outputs, result, mut trainer, .. } = course;
        outcome.and(outputs.finish())?;
        report::note(format_args!("Weight hash: {:.16}", trainer.weight_hash()?));
        Ok(result)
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

    /// The checkpoint's own plan while it suits, which keeps a resumed run bit-exact.
    fn layout<'a>(
        &self,
        resumed: Option<&Checkpoint>,
        sets: impl Iterator<Item = &'a Dataset>,
    ) -> Result<Layout> {
        let (model, settings) = (&self.model, &self.settings.training);
        let kept = resumed.filter(|checkpoint| checkpoint.run.pins == self.pins());
        let layout =
            match kept.map(|checkpoint| Layout::restore(&checkpoint.run.plan, model, settings)) {
                Some(Ok(layout)) => layout,
                _ => {
                    resumed.iter().for_each(|_| {
                        report::note(
                            "The devices or the layout have changed, so the job is planned afresh",
                        )
                    });
                    Layout::choose(model, settings, self.lengths(sets))?
                }
            };
        if (layout.operands(), settings.wire(layout.operands())) == (Dtype::F32, Dtype::F16) {
            report::warn(
                "f32 has no loss scale, so --reduce-dtype f16 loses gradients below 1e-7; bf16 does not",
            );
        }
        Ok(layout)
    }
}

fn fact(label: &str, value: impl std::fmt::Display) -> (String, String) {
    report::note(format_args!("{label}: {value}"));
    (label.into(), value.to_string())
}

/// A run that has started.
struct Course {
    trainer: Trainer,
    batches: Batches,
    held_out: Option<Dataset>,
    eval_every: u64,
    outputs: Outputs,
    saver: Saver,
    result: PathBuf,
    interrupted: Arc<AtomicBool>,
}

impl Course {
    /// Steps run on in stretches. Between two the pipeline drains, for an evaluation or a save.
    fn train(&mut self) -> Result<()> {
        let last = self.batches.steps();
        loop {
            let done = self.done();
            self.evaluate_if_due(done)?;
            if done >= last || self.is_interrupted() {
                return Ok(());
            }
            self.save_if_due(done)?;

            let Self {
                trainer, batches, held_out, eval_every, outputs, saver, interrupted, ..
            } = self;
            let pauses_after = |step: u64| {
                let evaluates = held_out.is_some() && step.is_multiple_of(*eval_every);
                step > done
                    && (evaluates || saver.wants_pause(step) || interrupted.load(Ordering::Relaxed))
            };
            let stretch = (done + 1..=last).take_while(|step| !pauses_after(step - 1));
            outputs.resume();
            trainer
                .train(stretch.map(|step| batches.of_step(step)), |record| outputs.step(record))?;
        }
    }

    fn done(&self) -> u64 {
        self.trainer.counters().step.0
    }

    fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    fn evaluate_if_due(&mut self, done: u64) -> Result<()> {
        let is_due = done.is_multiple_of(self.eval_every) || done == self.batches.steps();
        let Some(data) =
            self.held_out.as_ref().filter(|_| is_due && !self.outputs.has_evaluation(Step(done)))
        else {
            return Ok(());
        };
        let example = |index| match self.interrupted.load(Ordering::Relaxed) {
            true => Err(Error::other("interrupted")),
            false => data.example(index),
        };
        match self.trainer.evaluate((0..data.len()).map(example)) {
            // The resumed run makes up for it.
            Err(_) if self.is_interrupted() => Ok(()),
            loss => self.outputs.evaluation(Step(done), loss?),
        }
    }

    /// A save that fails costs nothing yet: the older checkpoints stay, and it is tried again.
    fn save_if_due(&mut self, done: u64) -> Result<()> {
        let is_due = self.saver.is_due(done);
        if (is_due || !self.saver.is_writing())
            && let Err(error) = self.saver.wait()
        {
            let saved = self.saver.saved();
            self.outputs.say(format_args!(
                "warning: {error}. The checkpoint of step {saved} stays, and training goes on"
            ));
        }
        if is_due { self.save() } else { Ok(()) }
    }

    fn save(&mut self) -> Result<()> {
        // Lines that cannot be written have had their warning, and weights matter more.
        _ = self.outputs.sync();
        let examples = self.batches.position_after(self.done());
        self.saver.start(&mut self.trainer, examples)
    }

    /// Saves the last step, and writes the result if the run is complete.
    fn conclude(&mut self, job: &Job) -> Result<()> {
        let done = self.done();
        if self.is_interrupted() {
            self.outputs.say(format_args!("Saving step {done}. Another Ctrl-C quits at once"));
        }
        // However that one went, this one replaces it.
        _ = self.saver.wait();
        self.save()?;
        let saved = self.saver.wait();
        let is_complete = done == self.batches.steps()
            && (self.held_out.is_none() || self.outputs.has_evaluation(Step(done)));
        if !is_complete {
            saved?;
            return Err(Error::other(format!(
                "interrupted. Step {done} is saved: the same command with --resume goes on from there"
            )));
        }
        if let Err(error) = saved {
            // The result is smaller than a checkpoint, and may still fit.
            self.outputs.say(format_args!("warning: {error}"));
        }
        // The same command may be given again after its run has finished.
        if run_folder::step_of(&self.result) == Some(done) && self.batches.first_step() > done {
            return Ok(());
        }
        run_folder::publish(&self.result, done, |to| {
            self.trainer.export(to, job.settings.save_dtype)
        })
    }
}
