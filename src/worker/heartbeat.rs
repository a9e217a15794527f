//! A worker's sign of life, which tells a long healthy step from a hang.

use std::sync::{Arc, Mutex};

use crate::faults;
use crate::threads::lock;

/// How often a worker has moved on, and what it is doing now.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<Mutex<(u64, String)>>);

impl Heartbeat {
    pub fn beat(&self, phase: String) {
        let mut state = lock(&self.0);
        state.0 += 1;
        state.1.clone_from(&phase);
        drop(state);
        faults::in_phase(&phase);
    }

    pub fn read(&self) -> (u64, String) {
        lock(&self.0).clone()
    }
}
