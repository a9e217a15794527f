//! When a run is saved, and the thread that writes while training goes on.

use std::fmt;
use std::str::FromStr;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};

use super::Trainer;
use crate::checkpoint::{Counters, RunInfo, Writer};
use crate::error::{Error, Result};

/// After a failed save, such as on a full disk.
pub const RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interval {
    Steps(u64),
    Time(Duration),
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.parse(), humantime::parse_duration(text)) {
            (Ok(steps @ 1..), _) => Ok(Self::Steps(steps)),
            (_, Ok(time)) if !time.is_zero() => Ok(Self::Time(time)),
            _ => Err("expected a number of steps, or a time such as 10m"),
        }
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Steps(steps) => steps.fmt(f),
            Self::Time(time) => humantime::format_duration(time).fmt(f),
        }
    }
}

impl Serialize for Interval {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

pub struct Saver {
    pub writer: Writer,
    run: RunInfo,
    interval: Interval,
    /// The newest step that is on the disk, and the one that is on its way there.
    saved: u64,
    writing: Option<(u64, JoinHandle<Result<()>>)>,
    last_start: Instant,
    failed: bool,
    is_hurried: bool,
}

impl Saver {
    pub fn new(writer: Writer, run: RunInfo, interval: Interval, saved: u64) -> Self {
        Self {
            writer,
            run,
            interval,
            saved,
            writing: None,
            last_start: Instant::now(),
            failed: false,
            is_hurried: false,
        }
    }

    pub fn saved(&self) -> u64 {
        self.saved
    }

    /// Makes the next step due.
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// Whether training should pause after `step`: to be saved, or to hear how the last save went.
    pub fn wants_pause(&self, step: u64) -> bool {
        self.is_due(step) || self.writing.as_ref().is_some_and(|(_, thread)| thread.is_finished())
    }

    pub fn is_due(&self, step: u64) -> bool {
        let since = self.last_start.elapsed();
        (self.failed && since >= RETRY)
            || (self.is_hurried && step > self.saved)
            || match self.interval {
                Interval::Steps(steps) => step.is_multiple_of(steps),
                Interval::Time(time) => since >= time,
            }
    }

    /// Has the workers send their state here, and writes it once it has come. At most one copy is in
    /// memory, so the last save must have been [awaited](Self::wait).
    pub fn start(&mut self, trainer: &mut Trainer, examples: u64) -> Result<()> {
        assert!(self.writing.is_none());
        let (counters, model) =
            (Counters { examples, ..trainer.counters() }, trainer.model().clone());
        if counters.step.0 == self.saved {
            return Ok(());
        }
        let (step, snapshot) = (counters.step.0, trainer.snapshot()?);
        let (writer, run) = (self.writer.clone(), self.run.clone());
        let thread = thread::spawn(move || writer.save(&model, &snapshot.wait()?, &counters, &run));
        self.is_hurried = false;
        (self.writing, self.last_start) = (Some((step, thread)), Instant::now());
        Ok(())
    }

    /// How the save that is under way ends, if there is one.
    pub fn wait(&mut self) -> Result<()> {
        let Some((step, thread)) = self.writing.take() else { return Ok(()) };
        let result = thread.join().unwrap_or_else(|_| Err(Error::other("its writer panicked")));
        self.failed = result.is_err();
        result
            .map(|()| self.saved = step)
            .map_err(|error| error.within(format!("step {step} was not saved")))
    }

    pub fn is_writing(&self) -> bool {
        self.writing.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        // Whoever goes on must find the checkpoint that was being written, whole or not at all.
        _ = self.wait();
    }
}
