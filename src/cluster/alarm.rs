//! Turns a silence into one warning, and its end into one all-clear.

use std::time::Duration;

/// Four heartbeats in a row.
const WORRYING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Raised,
    Cleared,
}

#[derive(Default)]
pub struct Alarm {
    pub is_raised: bool,
}

impl Alarm {
    pub fn hear(&mut self, silence: Duration) -> Option<Change> {
        let is_raised = silence >= WORRYING;
        let has_changed = std::mem::replace(&mut self.is_raised, is_raised) != is_raised;
        has_changed.then_some(if is_raised { Change::Raised } else { Change::Cleared })
    }
}
