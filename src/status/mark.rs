//! The moments at which a run's hosts or its plan changed.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// A line of `changes.jsonl`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The last step that had ended. After a loss, the run may take it again.
    pub step: u64,
    /// In UTC, as RFC 3339 writes it.
    pub time: String,
    pub kind: MarkKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MarkKind {
    Joined,
    /// A host has asked to leave.
    Left,
    /// A host or a device has been given up.
    Lost,
    /// Workers have started from a checkpoint.
    Resumed,
    /// Measured steps have changed the plan.
    Replanned,
}

impl Mark {
    pub fn now(step: u64, kind: MarkKind, text: String) -> Self {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Self { step, time, kind, text }
    }
}
