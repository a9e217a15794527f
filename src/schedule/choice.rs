//! A schedule as a user asks for it.

use super::{Kind, Schedule};

#[derive(Clone, Debug, PartialEq)]
pub enum ScheduleChoice {
    /// A family of schedules, of which the planner generates one.
    Kind(Kind),
    /// The name of a file, for messages, and the schedule in it. That fixes the devices and stages
    /// of a replica, and the most microbatches.
    Given(String, Schedule),
}
