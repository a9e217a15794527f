//! A run under one layout: steps, evaluations and checkpoints, up to its result or a change of hosts.

use std::path::Path;

use super::batches::Batches;
use super::saver::Saver;
use super::{Float, Trainer, run_folder, signals};
use crate::console;
use crate::data::Dataset;
use crate::error::{Error, Result};
use crate::ids::Step;
use crate::report::Outputs;

pub struct Course<'a> {
    pub trainer: Trainer,
    pub batches: &'a Batches,
    pub held_out: Option<&'a Dataset>,
    pub eval_every: u64,
    pub outputs: Outputs,
    /// After the trainer, whose end also ends a copy that the saver waits for.
    pub saver: Saver,
}

impl Course<'_> {
    /// Steps run on in stretches. Between two the pipeline drains, for an evaluation or a save. It
    /// returns when the run [is over](Self::is_over) or the hosts have news.
    pub fn train(&mut self, mut has_news: impl FnMut() -> bool) -> Result<()> {
        loop {
            let done = self.done();
            self.evaluate_if_due(done)?;
            if self.is_over() || has_news() {
                return Ok(());
            }
            self.save_if_due(done)?;

            let Self { trainer, batches, held_out, eval_every, outputs, saver } = self;
            let mut pauses_after = |step: u64| {
                let evaluates = held_out.is_some() && step.is_multiple_of(*eval_every);
                step > done
                    && (evaluates || saver.wants_pause(step) || signals::asked() || has_news())
            };
            let stretch = (done + 1..=batches.steps()).take_while(|step| !pauses_after(step - 1));
            outputs.resume();
            trainer.train(stretch.map(|step| batches.of_step(step)), |record| {
                outputs.step(record);
                Ok(())
            })?;
        }
    }

    pub fn done(&self) -> u64 {
        self.trainer.counters().step.0
    }

    pub fn is_over(&self) -> bool {
        self.done() >= self.batches.steps() || signals::asked()
    }

    fn evaluate_if_due(&mut self, done: u64) -> Result<()> {
        let is_due = done.is_multiple_of(self.eval_every) || done == self.batches.steps();
        let Some(data) =
            self.held_out.filter(|_| is_due && !self.outputs.has_evaluation(Step(done)))
        else {
            return Ok(());
        };
        if done == self.batches.steps() {
            // A fault in the last evaluation should not cost any step.
            self.finish_save()?.unwrap_or_else(|error| self.warn_of(&error));
            self.start_save()?;
        }
        let example = |index| signals::check().and_then(|()| data.example(index));
        match self.trainer.evaluate((0..data.len()).map(example)) {
            // The resumed run makes up for it.
            Err(_) if signals::asked() => Ok(()),
            loss => loss.map(|loss| self.outputs.evaluation(Step(done), loss)),
        }
    }

    fn save_if_due(&mut self, done: u64) -> Result<()> {
        let is_due = self.saver.is_due(done);
        if is_due || !self.saver.is_writing() {
            self.finish_save()?.unwrap_or_else(|error| self.warn_of(&error));
        }
        if is_due { self.start_save() } else { Ok(()) }
    }

    /// A save that fails costs nothing yet: the older checkpoints stay, and it is tried again.
    pub fn warn_of(&self, failed_save: &Error) {
        console::warn(format_args!(
            "{failed_save}. The checkpoint of step {} stays, and training goes on",
            self.saver.saved()
        ));
    }

    fn start_save(&mut self) -> Result<()> {
        // Lines that cannot be written have had their warning, and weights matter more.
        _ = self.outputs.sync();
        let examples = self.batches.position_after(self.done());
        self.saver.start(&mut self.trainer, examples)
    }

    /// The outer error is the workers', and the inner one the disk's.
    pub fn finish_save(&mut self) -> Result<Result<()>> {
        self.trainer.finish_snapshot()?;
        match self.saver.wait() {
            Err(error) if error.kind() == crate::ErrorKind::Fault => Err(error),
            written => Ok(written),
        }
    }

    /// Saves the last step, and waits until it is on the disk.
    pub fn save_now(&mut self) -> Result<Result<()>> {
        self.finish_save()?.unwrap_or_else(|error| self.warn_of(&error));
        self.start_save()?;
        self.finish_save()
    }

    /// Saves the last step, and if the run is complete writes the result and returns its hash.
    pub fn conclude(&mut self, run: &Path, dtype: Option<Float>) -> Result<String> {
        let (done, result) = (self.done(), &run.join(self.trainer.model().result_name()));
        if signals::asked() {
            console::note(format_args!("Saving step {done}. Another Ctrl-C quits at once"));
        }
        let saved = self.save_now()?;
        let is_complete = done == self.batches.steps()
            && (self.held_out.is_none() || self.outputs.has_evaluation(Step(done)));
        if !is_complete {
            return saved.and(Err(interrupted(run, done)));
        }
        // The result is smaller than a checkpoint, and may still fit.
        saved.unwrap_or_else(console::warn);
        // First, so that no result is published from copies that differ.
        let hash = self.trainer.weight_hash()?;
        // The same command may be given again after its run has finished.
        if run_folder::step_of(result) == Some(done) && self.batches.first_step() > done {
            return Ok(hash);
        }
        run_folder::publish(result, done, |to| self.trainer.export(to, dtype)).map(|()| hash)
    }
}

pub fn interrupted(run: &Path, saved: u64) -> Error {
    Error::other(format!(
        "interrupted. Step {saved} is saved: the same command with --resume --out {} goes on from there",
        run.display()
    ))
}
