//! Pipeline schedules as data: for each device, the order of its forward and backward passes.
//!
//! Everything here is pure: no GPU, network, clock or files. Read `action` and `costs` for the
//! vocabulary, `simulate` for what a schedule means, then `generate` for where they come from.

mod action;
mod choice;
pub(crate) mod costs;
mod fixed;
pub(crate) mod generate;
mod kind;
mod plan;
mod pytorch;
#[cfg(test)]
mod random;
pub(crate) mod search;
pub(crate) mod simulate;
#[cfg(test)]
mod tests;
mod timeline;
mod validate;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::action::{Action, Work};
pub use self::choice::ScheduleChoice;
pub use self::costs::{Costs, DeviceCosts};
pub use self::generate::{MAX_DEVICES, check_size, generate};
pub use self::kind::Kind;
pub use self::plan::{Plan, ReplicaPlan, StagePlan};
pub use self::timeline::Timeline;
use crate::error::Result;
use crate::ids::Stage;

/// Each device's actions in order, not yet known to be valid.
pub(crate) type Rows = Vec<Vec<Action>>;

/// One step of a pipeline, known to run to its end.
///
/// Every stage lives on one device and takes every microbatch through F and then either B, or I
/// and W. No device waits for ever, provided that sends do not block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub(crate) rows: Rows,
    /// The device of each stage.
    pub(crate) placement: Vec<usize>,
    microbatches: usize,
}

impl Schedule {
    /// Takes each device's actions in order. A fault is refused with the action that has it.
    pub fn new(rows: Vec<Vec<Action>>) -> Result<Schedule> {
        validate::validate(rows, |device, index| format!("device {device}, cell {}", index + 1))
    }

    /// Reads PyTorch's format: a row for each device, with cells such as `2F0`.
    pub fn from_csv(text: &str) -> Result<Schedule> {
        pytorch::read(text)
    }

    /// Writes PyTorch's format, without communication cells.
    pub fn to_csv(&self) -> String {
        pytorch::write(self)
    }

    /// The devices of one pipeline.
    pub fn devices(&self) -> usize {
        self.rows.len()
    }

    /// The runs of layers that a model is cut into.
    pub fn stages(&self) -> usize {
        self.placement.len()
    }

    /// The most that a step may have. Actions on those that it lacks are left out.
    pub fn microbatches(&self) -> usize {
        self.microbatches
    }

    pub(crate) fn device_of(&self, stage: Stage) -> usize {
        self.placement[stage.0]
    }

    /// What a device does, in order. It panics if there is no such device.
    pub fn actions(&self, device: usize) -> &[Action] {
        &self.rows[device]
    }
}

impl Serialize for Schedule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.rows.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Schedule::new(Rows::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
