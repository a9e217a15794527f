//! How a run is saved: a small state by a thread while training goes on, and a large one
//! straight from the workers while training pauses.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::cadence::{Cadence, Work};
use crate::checkpoint::{Counters, RunInfo, Writer};
use crate::cluster::membership::SAVE_RETRY_DELAY;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, StepRecord, Warning};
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
    writing: Writing,
}

/// A write that succeeds tells how long it has taken in the background.
enum Writing {
    InBackground(JoinHandle<Result<Duration>>),
    Ended(Result<Duration>),
}

impl Writing {
    fn wait(self) -> Result<Duration> {
        match self {
            Self::InBackground(thread) => {
                thread.join().unwrap_or_else(|_| Err(Error::other("its writer panicked")))
            }
            Self::Ended(written) => written,
        }
    }
}

pub struct Checkpointer {
    pub writer: Writer,
    info: RunInfo,
    cadence: Cadence,
    saved: u64,
    pending: Option<PendingSave>,
    /// When training went on after the last save. A streamed one may take longer than the interval,
    /// and must still leave that time for steps.
    last_pause_end: Instant,
    has_last_failed: bool,
    /// The free bytes without which a failed save is not tried again before the next is due. A
    /// streamed one would hold up training only to fill the disk once more.
    room_for_retry: u64,
    is_next_step_due: bool,
}

impl Checkpointer {
    /// The checkpoint of the step `saved` is on the disk already.
    pub fn new(writer: Writer, info: RunInfo, cadence: Cadence, saved: u64) -> Self {
        Self {
            writer,
            info,
            cadence,
            saved,
            pending: None,
            last_pause_end: Instant::now(),
            has_last_failed: false,
            room_for_retry: 0,
            is_next_step_due: false,
        }
    }

    /// The newest step that is known to be on the disk.
    pub fn saved(&self) -> u64 {
        self.saved
    }

    /// What later checkpoints store of the run's layouts.
    pub fn set_plan(&mut self, plan: serde_json::Value) {
        self.info.plan = plan;
    }

    pub fn save_after_next_step(&mut self) {
        self.is_next_step_due = true;
    }

    pub fn note_step(&mut self, record: &StepRecord) {
        let work = Work { tokens: record.tokens, seconds: record.seconds };
        self.cadence.note_step(work, self.is_writing());
    }

    /// Whether training should pause after `step`: to be saved, or to hear why the last save failed.
    pub fn wants_pause(&mut self, step: u64) -> bool {
        if !self.is_writing()
            && let Some(PendingSave { step, writing }) = self.pending.take()
        {
            match writing.wait() {
                Ok(time) => self.note_saved(step, time),
                failure => {
                    self.pending = Some(PendingSave { step, writing: Writing::Ended(failure) });
                    return true;
                }
            }
        }
        self.is_due(step)
    }

    pub fn is_due(&self, step: u64) -> bool {
        let since_last = self.last_pause_end.elapsed();
        let is_regular = if self.has_last_failed {
            self.cadence.is_due_after_failure(step, since_last)
        } else {
            self.cadence.is_due(step, since_last)
        };
        let is_retry = self.has_last_failed
            && since_last >= SAVE_RETRY_DELAY
            && self.writer.has_room_for(self.room_for_retry);
        is_regular || is_retry || (self.is_next_step_due && step > self.saved)
    }

    pub fn is_writing(&self) -> bool {
        let writing = self.pending.as_ref().map(|save| &save.writing);
        matches!(writing, Some(Writing::InBackground(thread)) if !thread.is_finished())
    }

    /// Saves the last step, and returns once the workers may take the next. `examples` is how many
    /// the run has taken, and training has waited since `paused`. Memory holds one snapshot at most,
    /// so the last save must have been finished.
    pub fn begin(&mut self, trainer: &mut Trainer, examples: u64, paused: Instant) -> Result<()> {
        assert!(self.pending.is_none(), "the last save has not been finished");
        let step = trainer.steps_done();
        if step == self.saved {
            return Ok(());
        }
        let counters = Counters { examples, ..trainer.counters() };
        let model = trainer.model().clone();
        let announce = move |()| events::emit(Event::CheckpointSaved { step });
        let writing = if trainer.streams_saves() {
            self.room_for_retry = trainer.state_bytes();
            let mut state = trainer.state().with_progress(step, self.room_for_retry);
            let written = self.writer.save(&model, &mut state, &counters, &self.info);
            drop(state);
            // The failure of a worker or a host is the run's, and not this save's.
            trainer.check()?;
            Writing::Ended(written.map(announce).map(|()| Duration::ZERO))
        } else {
            let snapshot = trainer.snapshot()?;
            let writer = self.writer.clone();
            let info = self.info.clone();
            Writing::InBackground(thread::spawn(events::inherit_sink(move || {
                let start = Instant::now();
                writer.save(&model, &mut snapshot()?, &counters, &info).map(announce)?;
                Ok(start.elapsed())
            })))
        };
        self.pending = Some(PendingSave { step, writing });
        self.cadence.note_save(paused.elapsed());
        self.last_pause_end = Instant::now();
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
        let written = writing.wait();
        self.has_last_failed = written.is_err();
        let time =
            written.map_err(|error| error.within(format_args!("step {step} was not saved")))?;
        self.note_saved(step, time);
        Ok(())
    }

    fn note_saved(&mut self, step: u64, write_time: Duration) {
        self.saved = step;
        self.has_last_failed = false;
        self.cadence.note_write(write_time);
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
