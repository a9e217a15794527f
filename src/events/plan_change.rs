//! A change of plan in the middle of a run.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The most devices whose speed a sentence gives.
const NAMED_DEVICES: usize = 3;

/// Work has moved between a run's devices, between two of its steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanChange {
    /// Why it was made.
    pub cause: ChangeCause,
    /// Whether the workers start again under another layout. Otherwise they keep their layers, and
    /// only their shares of the batch change.
    pub moves_layers: bool,
    /// Each replica's share of a batch from now on.
    pub examples: Vec<usize>,
    /// The old time of a step over the new, as predicted. A replayed change has none.
    pub speedup: Option<f64>,
    /// The devices that have run faster or slower than their profiles, the furthest off first.
    pub speeds: Vec<DeviceSpeed>,
}

/// Why a plan has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ChangeCause {
    /// The devices' speeds are not those that the plan was made for.
    Measured,
    /// A device that lost all its work gets some, to show whether it has recovered.
    Trial,
    /// The last change has made steps slower, and is taken back.
    Undone,
    /// The plan file of an earlier run has this change.
    Replayed,
}

/// A device's speed over a run's recent steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceSpeed {
    /// Its name, as a plan gives it.
    pub device: String,
    /// As a share of the speed in its profile.
    pub speed: f64,
}

impl fmt::Display for PlanChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.moves_layers {
            write!(f, "layers move")?;
        } else {
            write!(f, "the replicas take {} examples", self.examples.iter().format(" + "))?;
        }
        match self.cause {
            ChangeCause::Replayed => return write!(f, ", as the plan file says"),
            ChangeCause::Trial => {
                return write!(f, ", to see whether an idle device has recovered");
            }
            ChangeCause::Undone => return write!(f, ", since the last change made steps slower"),
            ChangeCause::Measured => {}
        }
        if let Some(speedup) = self.speedup {
            write!(f, ", which should be {speedup:.2} times as fast")?;
        }
        let named = self.speeds.iter().take(NAMED_DEVICES);
        let named = named.map(|own| format!("{} runs at {:.0}%", own.device, 100.0 * own.speed));
        match self.speeds.len() {
            0 => write!(f, ". Every device has the speed of its profile"),
            _ => write!(f, ". Against its profile, {}", named.format(", and ")),
        }
    }
}
