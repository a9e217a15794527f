//! A simulated host, and the real watchdog that the coordinator keeps on it.

use std::time::Duration;

use crate::cluster::membership::{Deadlines, Watchdog, WatchdogTick};

pub const TICK: Duration = Duration::from_secs(1);
pub const DEADLINES: Deadlines =
    Deadlines { silence: Duration::from_secs(6), stall: Duration::from_secs(10) };

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Working,
    /// It comes back at this time, as a laptop that has slept does.
    FrozenUntil(Duration),
    /// It sends heartbeats, but does no work and gives no answer.
    Stuck,
    Dead,
}

/// A host other than the coordinator.
pub struct SimulatedHost {
    pub health: Health,
    last_heard: Duration,
    watchdog: Watchdog,
    pub is_given_up: bool,
    pub is_member: bool,
    pub profiled_at: Duration,
    pub has_workers: bool,
    pub owes_answer: bool,
    pub wants_to_leave: bool,
    /// Whether it was started again after a kill, while it had workers.
    pub is_restarted: bool,
}

impl SimulatedHost {
    pub fn new(now: Duration, profiled_at: Duration) -> Self {
        Self {
            health: Health::Working,
            last_heard: now,
            watchdog: Watchdog::new(DEADLINES),
            is_given_up: false,
            is_member: false,
            profiled_at,
            has_workers: false,
            owes_answer: false,
            wants_to_leave: false,
            is_restarted: false,
        }
    }

    pub fn tick(&mut self, now: Duration, launcher_is_stopping: bool) {
        if matches!(self.health, Health::FrozenUntil(time) if time <= now) {
            self.health = Health::Working;
        }
        if matches!(self.health, Health::Working | Health::Stuck) {
            self.last_heard = now;
        }
        if self.health == Health::Working {
            self.watchdog.note_progress();
        }
        let tick = WatchdogTick {
            silence: now - self.last_heard,
            period: TICK,
            owes_answer: self.owes_answer,
            launcher_is_stopping,
        };
        self.is_given_up |= self.watchdog.tick(tick).is_err();
    }
}
