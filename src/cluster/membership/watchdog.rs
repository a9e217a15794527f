//! When the other end of a connection counts as silent, and when as lost.

use std::time::Duration;

use derive_more::Display;

use crate::error::Error;
use crate::setting::{HOST_TIMEOUT, STALL_TIMEOUT};

/// A silence of four heartbeats is worth a warning.
const WORRYING_SILENCE: Duration = Duration::from_secs(2);
/// A launcher signals its tasks when one has died, and soon kills them, so there is little time to
/// wait for a silent one then.
const SILENCE_WHILE_STOPPING: Duration = Duration::from_secs(5);

/// Why a host is lost. It displays as the words that follow the host's name.
#[derive(Clone, Debug, PartialEq, Display)]
pub enum Disconnect {
    #[display("has been silent for {_0:?} ({HOST_TIMEOUT})")]
    Silent(Duration),
    #[display("has been silent for {_0:?} while the job is being stopped")]
    SilentWhileStopping(Duration),
    /// It sends heartbeats, but gets no closer to an answer.
    #[display("has got no further for {_0:?} ({STALL_TIMEOUT})")]
    Stalled(Duration),
    #[display("has forgotten this host, as after a restart")]
    Reset,
    #[display("has come back as a new host")]
    Replaced,
    #[display("is cut off: {_0}")]
    CutOff(String),
    #[display("has hung up")]
    Closed,
    #[display("is not understood: {_0}")]
    Unreadable(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SilenceChange {
    Began,
    Ended,
}

/// Turns the silence of a host or a device into one warning, and its end into one all-clear.
#[derive(Default)]
pub struct SilenceAlarm {
    is_raised: bool,
}

impl SilenceAlarm {
    pub fn update(&mut self, silence: Duration) -> Option<SilenceChange> {
        let was_raised = self.is_raised;
        self.is_raised = silence >= WORRYING_SILENCE;
        match (was_raised, self.is_raised) {
            (false, true) => Some(SilenceChange::Began),
            (true, false) => Some(SilenceChange::Ended),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Deadlines {
    /// For a host that is not heard at all.
    pub silence: Duration,
    /// For a host that is heard, but makes no progress on a question.
    pub stall: Duration,
}

/// What a [`Watchdog`] is told at regular intervals.
pub struct WatchdogTick {
    /// How long the other end has not been heard.
    pub silence: Duration,
    /// The time between two ticks. Stalls are summed from it, so that they leave out any time in
    /// which this process was suspended.
    pub period: Duration,
    pub owes_answer: bool,
    pub launcher_is_stopping: bool,
}

/// Keeps the deadlines of one connection.
pub struct Watchdog {
    deadlines: Deadlines,
    alarm: SilenceAlarm,
    /// How long the other end has owed an answer without making progress.
    stalled_for: Duration,
}

impl Watchdog {
    pub fn new(deadlines: Deadlines) -> Self {
        Self { deadlines, alarm: SilenceAlarm::default(), stalled_for: Duration::ZERO }
    }

    pub fn is_silent(&self) -> bool {
        self.alarm.is_raised
    }

    pub fn note_progress(&mut self) {
        self.stalled_for = Duration::ZERO;
    }

    /// Fails once a deadline has passed.
    pub fn tick(&mut self, tick: WatchdogTick) -> Result<Option<SilenceChange>, Disconnect> {
        if tick.silence >= self.deadlines.silence {
            return Err(Disconnect::Silent(tick.silence));
        }
        if tick.launcher_is_stopping && tick.silence >= SILENCE_WHILE_STOPPING {
            return Err(Disconnect::SilentWhileStopping(tick.silence));
        }
        let change = self.alarm.update(tick.silence);
        if tick.owes_answer && !self.is_silent() {
            self.stalled_for += tick.period;
        } else {
            self.stalled_for = Duration::ZERO;
        }
        if self.stalled_for >= self.deadlines.stall {
            return Err(Disconnect::Stalled(self.deadlines.stall));
        }
        Ok(change)
    }
}
