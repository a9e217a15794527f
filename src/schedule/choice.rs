//! A schedule as a user asks for it.

use super::{Kind, Schedule};

#[derive(Clone, Debug, PartialEq)]
pub enum ScheduleChoice {
    Kind(Kind),
    /// From a file, whose name is kept for people. It fixes the devices and stages of a replica,
    /// and the most microbatches.
    Given(String, Schedule),
}
