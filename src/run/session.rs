//! A run under one layout: its workers' steps, evaluations and checkpoints.

use std::cell::RefCell;
use std::time::Instant;

use serde_json::Value;

use super::best;
use super::cadence::{self, Cadence};
use super::checkpointer::{Checkpointer, DiskWait, SaveOutcome};
use super::disk_space;
use super::folder::RunFolder;
use super::held_out;
use super::job::Job;
use crate::checkpoint::{Checkpoint, RunInfo, Writer};
use crate::config::{CONFIG, PLAN};
use crate::error::Result;
use crate::events::{self, Event, Warning};
use crate::ids::Step;
use crate::placement::{Layout, Rebalancer};
use crate::report::{Outputs, RunDescription};
use crate::status::StatusBoard;
use crate::stop::StopToken;
use crate::train::{Batches, StartOptions, Trainer};

pub struct Session<'a> {
    pub job: &'a Job,
    pub batches: Batches,
    pub trainer: Trainer,
    pub outputs: Outputs,
    /// Dropped after the trainer, whose end also ends a snapshot that the checkpointer waits for.
    pub checkpointer: Checkpointer,
    pub stop: StopToken,
    /// The last step that has ended. After a fault, a later one may have begun.
    last_recorded: u64,
}

/// What a session writes and says as it starts.
pub struct Opening {
    /// Checkpoints store it.
    pub info: RunInfo,
    /// The text of `plan.json`.
    pub plan_text: String,
    /// Whether it only goes on from the session before with its layers moved, which is no resume.
    pub is_move: bool,
}

impl<'a> Session<'a> {
    /// Starts workers from the checkpoint, or else from the model's own weights, and then claims the
    /// run's folder.
    pub fn start(
        job: &'a Job,
        layout: &Layout,
        opening: Opening,
        resumed: Option<Checkpoint>,
        folder: &mut RunFolder,
        stop: &StopToken,
        board: &StatusBoard,
    ) -> Result<Self> {
        let Opening { mut info, plan_text, is_move } = opening;
        let Job { model, settings, .. } = job;
        let counters = resumed.as_ref().map(|checkpoint| checkpoint.counters.clone());
        let resumed_step = counters.as_ref().map(|counters| counters.step.0);
        let batches = job.batches.resumed_at(&counters.unwrap_or_default());
        if let Some(reference) = job.reference.as_ref().filter(|_| resumed_step > Some(0)) {
            reference.complete_on_own_workers(settings, layout, &*folder.claim()?, stop)?;
        }
        let options = StartOptions { resumed, stop: stop.clone(), link_rate: None };
        let mut trainer = Trainer::start(model.clone(), &settings.training, layout, options)?;
        let rates = job.rates;
        trainer.set_learning_rate(move |update| rates.at(update));

        let folder = folder.begin()?;
        let retention = cadence::retention(settings.checkpoint_every, settings.keep_checkpoints);
        let writer = Writer::new(folder.clone(), retention);
        if resumed_step.is_none() {
            // First of all, so that whatever else a killed start leaves can be resumed.
            writer.save_start(&info)?;
        }
        let config = job.settings_to_store.to_stored_toml(&folder.path()?)?;
        for (name, text) in [(CONFIG, config), (PLAN, plan_text)] {
            match folder.write_essential(name, &text) {
                // A full disk must not keep a run from recovering.
                Err(cause) if resumed_step.is_some() => events::warn(Warning::NotWritten { cause }),
                written => written?,
            }
        }
        if !is_move {
            events::emit(Event::RunFolderOpened { folder: folder.path()? });
            if let Some(step) = resumed_step {
                events::emit(Event::Resumed { step });
            }
        }

        let description = RunDescription {
            title: folder.path()?.display().to_string(),
            facts: job.facts_with(layout),
            workers: layout.worker_names(model),
            steps: batches.steps(),
            done: resumed_step,
            trace: settings.trace,
            board: board.clone(),
        };
        stop.watch_signals()?;
        if let Some(reference) = &job.reference {
            reference.complete(&mut trainer, &folder, stop)?;
            info.references = Some(reference.known());
        }
        let outputs = Outputs::open(&folder, description)?;
        let done = trainer.steps_done();
        events::emit(Event::TrainingStarted { done, steps: batches.steps() });
        let cadence = Cadence::new(settings.checkpoint_every, disk_space::checkpoint_bytes(job));
        let checkpointer = Checkpointer::new(writer, info, cadence, done);
        Ok(Self {
            job,
            batches,
            trainer,
            outputs,
            checkpointer,
            stop: stop.clone(),
            last_recorded: done,
        })
    }

    pub fn done(&self) -> u64 {
        self.trainer.steps_done()
    }

    /// Whether the last step has been taken, and evaluated if there is held-out data, or the run stops early.
    pub fn is_complete(&self) -> bool {
        let stops_early = best::is_out_of_patience(self.job, self.outputs.standing());
        (self.done() >= self.batches.steps() || stops_early) && !self.owes_evaluation()
    }

    /// Takes steps up to the run's end, an evaluation, a save or a change of plan, or until the caller
    /// `wants_pause`. The pipeline drains only then.
    pub fn take_steps(
        &mut self,
        rebalancer: &mut Rebalancer,
        mut wants_pause: impl FnMut() -> bool,
    ) -> Result<()> {
        // What was asked for during a streamed save needs no second one, unless a step comes between.
        let is_saved = self.checkpointer.saved() == self.done();
        if is_saved && self.trainer.streams_saves() && wants_pause() {
            return Ok(());
        }
        let first = self.done() + 1;
        let Self { job, batches, trainer, outputs, checkpointer, last_recorded, .. } = self;
        let checkpointer = RefCell::new(checkpointer);
        let rebalancer = RefCell::new(rebalancer);
        let mut pauses_after = |step| {
            wants_pause()
                || job.evaluates_after(step)
                || job.is_stable_end(step)
                || rebalancer.borrow().wants_pause(step)
                || checkpointer.borrow_mut().wants_pause(step)
        };
        let steps =
            (first..=batches.steps()).take_while(|&step| step == first || !pauses_after(step - 1));
        outputs.resume();
        trainer.train(steps.map(|step| batches.of_step(step)), |record| {
            let mut record = record.clone();
            rebalancer.borrow_mut().observe(&mut record);
            outputs.step(&record);
            checkpointer.borrow_mut().note_step(&record);
            *last_recorded = record.step.0;
            events::emit(Event::Step(record));
            Ok(())
        })
    }

    /// Has the checkpoints from now on hold `plan`, and `plan.json` hold `text`.
    pub fn store_plan(&mut self, plan: Value, text: &str) {
        if let Err(cause) = self.checkpointer.writer.folder.write_essential(PLAN, text) {
            events::warn(Warning::NotWritten { cause });
        }
        self.checkpointer.set_plan(plan);
    }

    fn owes_evaluation(&self) -> bool {
        let is_due = self.job.evaluates_after(self.done());
        // Other held-out data gets a loss at once, for later ones to be compared with. Patience also
        // starts afresh after the evaluations of a release that kept no best step.
        let standing = self.outputs.standing();
        let is_outdated = |mark: String| {
            standing.is_of_other_data(&mark)
                || (self.job.settings.patience().is_some() && standing.is_unmarked())
        };
        (is_due && !self.outputs.has_evaluation(Step(self.done())))
            || self.job.evaluation_mark().is_some_and(is_outdated)
    }

    /// A step that is the best so far is saved too.
    pub fn evaluate_if_due(&mut self) -> Result<()> {
        let job = self.job;
        let Some(examples) = job.held_out.as_ref().filter(|_| self.owes_evaluation()) else {
            return Ok(());
        };
        let step = self.done();
        if step == self.batches.steps() {
            // A fault in the last evaluation should not cost any step.
            self.begin_save()?;
        }
        let parts = &job.held_out_parts;
        let mut evaluation =
            match held_out::evaluate_all(&mut self.trainer, examples, parts, &self.stop) {
                // The resumed run makes up for it.
                Err(_) if self.stop.is_stopped() => return Ok(()),
                evaluation => evaluation?,
            };
        evaluation.held_out = job.evaluation_mark();
        self.outputs.evaluation(&evaluation);
        held_out::announce(&evaluation);
        if self.outputs.standing().best().is_some_and(|best| best.step == step) {
            self.begin_save()?;
        }
        Ok(())
    }

    /// Begins a save that is due. Unless it is streamed, it then goes on beside the next steps.
    pub fn save_if_due(&mut self) -> Result<()> {
        if self.checkpointer.is_due(self.done()) || self.job.is_stable_end(self.done()) {
            self.begin_save()?;
        }
        if self.checkpointer.is_writing() { Ok(()) } else { self.finish_save_or_warn() }
    }

    /// Saves the last step, and waits until it is on the disk.
    pub fn save_now(&mut self) -> Result<SaveOutcome> {
        self.begin_save()?;
        self.checkpointer.finish(&mut self.trainer)
    }

    /// Saves the last step if the disk allows it.
    pub fn try_save(&mut self) -> Result<()> {
        self.begin_save()?;
        self.finish_save_or_warn()
    }

    pub fn save_to_stop(&mut self) -> Result<()> {
        events::emit(Event::SavingToStop { step: self.done() });
        self.save_however_long_it_takes()
    }

    /// Saves the last step if the workers still hold it whole.
    pub fn save_after_error(&mut self) {
        _ = self.checkpointer.finish(&mut self.trainer);
        if self.trainer.is_usable() && self.save_however_long_it_takes().is_ok() {
            events::emit(Event::SavedAfterError { step: self.done() });
        }
    }

    /// Frees the devices for another layout.
    pub fn stop_workers(mut self) -> Outputs {
        events::emit(Event::TrainingEnded { done: self.last_recorded });
        self.outputs.finish_trace();
        self.trainer.stop(self.job.settings.training.host_timeout());
        self.outputs
    }

    /// Ends the run. Even after a failure, this finishes the checkpoint that was begun.
    pub fn end(mut self) -> Outputs {
        _ = self.checkpointer.finish(&mut self.trainer);
        events::emit(Event::TrainingEnded { done: self.last_recorded });
        self.outputs
    }

    /// Tries again until the disk has room, since these weights exist nowhere else.
    pub fn save_however_long_it_takes(&mut self) -> Result<()> {
        let mut wait = DiskWait::new(&self.stop);
        while let SaveOutcome::NotWritten(cause) = self.save_now()? {
            wait.pause_after(cause)?;
        }
        Ok(())
    }

    fn begin_save(&mut self) -> Result<()> {
        let paused = Instant::now();
        self.finish_save_or_warn()?;
        // Lines that cannot be written have had their warning, and weights matter more.
        _ = self.outputs.sync();
        self.checkpointer.writer.milestones = best::milestones(self.job, self.outputs.standing());
        if self.checkpointer.saved() == self.done() {
            // The step may have become the best since it was saved.
            self.checkpointer.writer.prune();
        }
        let position = self.batches.position_after(self.done());
        self.checkpointer.begin(&mut self.trainer, position, paused)
    }

    /// A save that fails costs nothing yet: the older checkpoints stay, and it is tried again.
    fn finish_save_or_warn(&mut self) -> Result<()> {
        if let SaveOutcome::NotWritten(cause) = self.checkpointer.finish(&mut self.trainer)? {
            events::warn(Warning::SaveFailed { cause, saved: self.checkpointer.saved() });
        }
        Ok(())
    }
}
