//! A worker's sign of life, which tells a long healthy step from a hang.

use std::sync::{Arc, Mutex};

use crate::faults;
use crate::threads::lock;

/// Shares how often a worker has gone on to something new, and what it is doing now.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<Mutex<LatestBeat>>);

#[derive(Default)]
struct LatestBeat {
    count: u64,
    phase: String,
}

impl Heartbeat {
    /// Notes the start of a `phase`, in words that can follow the worker's name: "loading head".
    pub fn beat(&self, phase: String) {
        let mut latest = lock(&self.0);
        latest.count += 1;
        latest.phase.clone_from(&phase);
        drop(latest);
        faults::in_phase(&phase);
    }

    /// Returns the number of beats so far, and the current phase.
    pub fn read(&self) -> (u64, String) {
        let latest = lock(&self.0);
        (latest.count, latest.phase.clone())
    }
}
