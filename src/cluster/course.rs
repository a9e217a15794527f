//! A run under one layout: steps, evaluations and checkpoints, up to its result or a change of hosts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::batches::Batches;
use super::saver::Saver;
use super::{Float, Trainer, run_folder, signals};
use crate::console;
use crate::data::Dataset;
use crate::error::{Error, ErrorKind, Result};
use crate::ids::Step;
use crate::model::hf;
use crate::report::Outputs;

/// A loss that grows by less than this factor may only have been rounded otherwise.
const WORSE: f64 = 1.002;
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// How a complete run has ended.
pub struct Conclusion {
    pub result: PathBuf,
    pub hash: String,
    /// Says so if the model is worse than it was.
    pub setback: Option<String>,
}

pub struct Course<'a> {
    pub trainer: Trainer,
    pub batches: &'a Batches,
    pub held_out: Option<&'a Dataset>,
    pub eval_every: u64,
    /// Whether its first losses were measured on the data that it has now.
    pub has_its_first_data: bool,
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

            let Self { trainer, batches, held_out, eval_every, outputs, saver, .. } = self;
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
            Err(error) if error.kind() == ErrorKind::Fault => Err(error),
            // Weights that are not finite will not get better by trying again.
            Err(error) if error.kind() == ErrorKind::Diverged => Err(error),
            written => Ok(written),
        }
    }

    /// Saves the last step, and waits until it is on the disk.
    pub fn save_now(&mut self) -> Result<Result<()>> {
        self.finish_save()?.unwrap_or_else(|error| self.warn_of(&error));
        self.start_save()?;
        self.finish_save()
    }

    /// Saves the last step however long that takes, because the weights exist nowhere else.
    pub fn save_at_all_costs(&mut self) -> Result<()> {
        let mut wait = Wait::default();
        while let Err(error) = self.save_now()? {
            wait.after(&error);
        }
        Ok(())
    }

    /// Saves the last step, and writes the result if the run is complete.
    pub fn conclude(&mut self, dtype: Option<Float>) -> Result<Conclusion> {
        let done = self.done();
        if signals::asked() {
            console::note(format_args!("Saving step {done}. Another Ctrl-C quits at once"));
        }
        let is_complete = done == self.batches.steps()
            && (self.held_out.is_none() || self.outputs.has_evaluation(Step(done)));
        if !is_complete {
            self.save_at_all_costs()?;
            return Err(interrupted(&self.saver.writer.folder.path()?, done));
        }
        let mut saved = self.save_now()?;
        let setback = self.judge_outcome()?;
        // First, so that no result is published from copies that differ.
        let hash = self.trainer.weight_hash()?;
        let mut wait = Wait::default();
        // The result is smaller than a checkpoint, and may fit where that did not.
        while let Err(error) = self.publish(dtype) {
            if saved.is_ok() || !matches!(error.kind(), ErrorKind::Other | ErrorKind::DiskFull) {
                return Err(error);
            }
            wait.after(&error);
            saved = self.save_now()?;
        }
        saved.unwrap_or_else(console::warn);
        let result = self.saver.writer.folder.path()?.join(self.trainer.model().result_name());
        Ok(Conclusion { result, hash, setback })
    }

    /// Fails if nothing was learnt. Returns a warning if the model has become worse.
    fn judge_outcome(&mut self) -> Result<Option<String>> {
        if self.trainer.counters().updates == 0 {
            return Err(Error::diverged(format!(
                "none of the {} steps was applied, so there is no result. If they overflowed, lower \
                 --initial-loss-scale or --loss-scale, or take more --steps",
                self.done()
            )));
        }
        let (what, losses) = match self.held_out {
            Some(_) => ("validation loss", self.outputs.validation_losses()),
            None => ("loss on the first batch", self.losses_on_first_batch()?),
        };
        let worse = losses.filter(|(first, last)| self.has_its_first_data && *last > WORSE * first);
        Ok(worse.map(|(first, last)| {
            format!(
                "the run ends worse than it began: its {what} rose from {first:.4} to {last:.4}. \
                 Lower --lr, or train for fewer steps"
            )
        }))
    }

    /// Before and after training. No step has shown what the last update did.
    fn losses_on_first_batch(&mut self) -> Result<Option<(f64, f64)>> {
        let batch = self.batches.first().unwrap_or_default();
        if batch.iter().all(|example| example.trained_tokens() == 0) {
            return Ok(None);
        }
        let last = self.trainer.evaluate(batch.into_iter().map(Ok))?;
        Ok(self.outputs.first_loss().map(|first| (first, last)))
    }

    fn publish(&mut self, dtype: Option<Float>) -> Result<()> {
        let (done, model) = (self.done(), self.trainer.model());
        let (name, bytes) = (model.result_name(), 2 * model.size() as u64);
        let result = self.saver.writer.folder.path()?.join(name);
        // The same command may be given again after its run has finished.
        let is_there =
            run_folder::step_of(&result) == Some(done) && self.batches.first_step() > done;
        if is_there && dtype.is_none_or(|dtype| hf::dtype_in(&result) == Some(dtype)) {
            return Ok(());
        }
        self.saver.writer.write_with_room(bytes, |run| {
            run_folder::publish(&run.join(name), done, |to| {
                self.trainer.export(to, dtype)?;
                self.saver.writer.folder.confirm(run)
            })
        })
    }
}

/// The pauses between attempts to save weights that exist only in memory.
#[derive(Default)]
struct Wait(Duration);

impl Wait {
    fn after(&mut self, failure: &Error) {
        if self.0.is_zero() {
            console::warn(format_args!(
                "{failure}. The weights are still in memory: make room, and they will be saved. Two \
                 Ctrl-C give them up"
            ));
        }
        self.0 = (2 * self.0).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        std::thread::sleep(self.0);
    }
}

pub fn interrupted(run: &Path, saved: u64) -> Error {
    Error::other(format!(
        "interrupted. Step {saved} is saved: the same command with --resume --out {} goes on from there",
        run.display()
    ))
}
