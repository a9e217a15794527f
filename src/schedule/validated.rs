//! A schedule that has passed validation, which is the only way to make one.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::validate::{Dimensions, validate};
use super::{Action, ActionRows, pytorch};
use crate::error::Result;
use crate::ids::Stage;

/// The order of actions in one step of a pipeline. It is known to run to its end.
///
/// Every stage lives on one device and takes every microbatch through F and then either B, or I
/// and W. No device waits for ever, provided that sends do not block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    rows: ActionRows,
    /// The device of each stage.
    placement: Vec<usize>,
    microbatches: usize,
}

impl Schedule {
    /// Takes each device's actions in order. If they are not valid, the error names the first
    /// action at fault.
    pub fn new(rows: Vec<Vec<Action>>) -> Result<Schedule> {
        Self::validated(rows, |device, index| format!("device {device}, cell {}", index + 1))
    }

    /// Reads PyTorch's format: a row for each device, with cells such as `2F0`.
    pub fn from_csv(text: &str) -> Result<Schedule> {
        let (rows, positions) = pytorch::read(text)?;
        Self::validated(rows, |device, index| positions[device][index].to_string())
    }

    fn validated(rows: ActionRows, locate: impl Fn(usize, usize) -> String) -> Result<Schedule> {
        let Dimensions { placement, microbatches } = validate(&rows, locate)?;
        Ok(Schedule { rows, placement, microbatches })
    }

    /// Writes PyTorch's format, without communication cells.
    pub fn to_csv(&self) -> String {
        pytorch::write(&self.rows)
    }

    /// The number of devices in the pipeline.
    pub fn devices(&self) -> usize {
        self.rows.len()
    }

    /// The number of stages, which are the runs of layers that a model is cut into.
    pub fn stages(&self) -> usize {
        self.placement.len()
    }

    /// The most microbatches that a step may have. A step with fewer leaves out the actions of the
    /// missing ones.
    pub fn microbatches(&self) -> usize {
        self.microbatches
    }

    /// Each device's actions in order.
    pub(crate) fn rows(&self) -> &[Vec<Action>] {
        &self.rows
    }

    /// The device of each stage.
    pub(crate) fn placement(&self) -> &[usize] {
        &self.placement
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
        Schedule::new(ActionRows::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
