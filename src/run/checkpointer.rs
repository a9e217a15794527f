//! When a run is saved, and the thread that writes a checkpoint while training goes on.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::checkpoint::{Counters, RunInfo, Writer};
use crate::cluster::membership::SAVE_RETRY_DELAY;
use crate::config::Interval;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, Warning};
use crate::stop::StopToken;
use crate::train::Trainer;

/// How a save has ended, if the workers have done their part.
pub enum SaveOutcome {
    Saved,
    /// The disk has refused it. The workers still hold the weights, so it can be tried again.
    NotWritten(Error),
}

struct PendingSave {
    step: u64,
    writing: JoinHandle<Result<()>>,
}

pub struct Checkpointer {
    pub writer: Writer,
    info: RunInfo,
    interval: Interval,
    saved: u64,
    pending: Option<PendingSave>,
    last_begun: Instant,
    has_last_failed: bool,
    is_next_step_due: bool,
}

impl Checkpointer {
    /// The checkpoint of the step `saved` is on the disk already.
    pub fn new(writer: Writer, info: RunInfo, interval: Interval, saved: u64) -> Self {
        Self {
            writer,
            info,
            interval,
            saved,
            pending: None,
            last_begun: Instant::now(),
            has_last_failed: false,
            is_next_step_due: false,
        }
    }

    /// The newest step that is known to be on the disk.
    pub fn saved(&self) -> u64 {
        self.saved
    }

    pub fn save_after_next_step(&mut self) {
        self.is_next_step_due = true;
    }

    /// Whether training should pause after `step`: to be saved, or to hear how the last save went.
    pub fn wants_pause(&self, step: u64) -> bool {
        self.is_due(step) || (self.pending.is_some() && !self.is_writing())
    }

    pub fn is_due(&self, step: u64) -> bool {
        let since_last = self.last_begun.elapsed();
        let is_regular = match self.interval {
            Interval::Steps(steps) => step.is_multiple_of(steps),
            Interval::Time(time) => since_last >= time,
        };
        let is_retry = self.has_last_failed && since_last >= SAVE_RETRY_DELAY;
        is_regular || is_retry || (self.is_next_step_due && step > self.saved)
    }

    pub fn is_writing(&self) -> bool {
        self.pending.as_ref().is_some_and(|save| !save.writing.is_finished())
    }

    /// Has the workers send their state here, and writes it once it has come. `examples` is how many
    /// the run has taken. Memory holds one snapshot at most, so the last save must have been finished.
    pub fn begin(&mut self, trainer: &mut Trainer, examples: u64) -> Result<()> {
        assert!(self.pending.is_none(), "the last save has not been finished");
        let step = trainer.steps_done();
        if step == self.saved {
            return Ok(());
        }
        let counters = Counters { examples, ..trainer.counters() };
        let snapshot = trainer.snapshot()?;
        let model = trainer.model().clone();
        let writer = self.writer.clone();
        let info = self.info.clone();
        let writing = thread::spawn(events::inherit_sink(move || {
            writer.save(&model, &snapshot.wait()?, &counters, &info)?;
            events::emit(Event::CheckpointSaved { step });
            Ok(())
        }));
        self.pending = Some(PendingSave { step, writing });
        self.last_begun = Instant::now();
        self.is_next_step_due = false;
        Ok(())
    }

    /// Waits for the save that is under way, if there is one. It fails if another try cannot help,
    /// because a worker has gone or the weights are not finite.
    pub fn finish(&mut self, trainer: &mut Trainer) -> Result<SaveOutcome> {
        trainer.finish_snapshot()?;
        match self.join_writer() {
            Ok(()) => Ok(SaveOutcome::Saved),
            Err(error) if error.kind().is_transient() || error.kind() == ErrorKind::Diverged => {
                Err(error)
            }
            Err(error) => Ok(SaveOutcome::NotWritten(error)),
        }
    }

    fn join_writer(&mut self) -> Result<()> {
        let Some(PendingSave { step, writing }) = self.pending.take() else { return Ok(()) };
        let written = writing.join().unwrap_or_else(|_| Err(Error::other("its writer panicked")));
        self.has_last_failed = written.is_err();
        written.map_err(|error| error.within(format_args!("step {step} was not saved")))?;
        self.saved = step;
        Ok(())
    }
}

impl Drop for Checkpointer {
    fn drop(&mut self) {
        // Whoever goes on must find the checkpoint that was being written, whole or not at all.
        _ = self.join_writer();
    }
}

/// The pauses between attempts to write weights that exist only in memory.
pub struct DiskWait {
    last_pause: Duration,
    stop: StopToken,
}

impl DiskWait {
    const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
    const LONGEST_PAUSE: Duration = Duration::from_secs(10);

    pub fn new(stop: &StopToken) -> Self {
        Self { last_pause: Duration::ZERO, stop: stop.clone() }
    }

    /// Fails with the `cause` of the last failure if the user has given the weights up.
    pub fn pause_after(&mut self, cause: Error) -> Result<()> {
        if self.stop.is_abandoned() {
            return Err(cause);
        }
        if self.last_pause.is_zero() {
            events::warn(Warning::WaitingToSave { cause });
        }
        self.last_pause = (2 * self.last_pause).clamp(Self::SHORTEST_PAUSE, Self::LONGEST_PAUSE);
        thread::sleep(self.last_pause);
        Ok(())
    }
}
