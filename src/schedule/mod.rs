//! Pipeline schedules as data: for each device, the order of its forward and backward passes.
//!
//! Everything here is pure: no GPU, network, clock or files. Read `action` and `costs` for the
//! vocabulary, `simulate` for what a schedule means, then `generate` for where they come from.
//!
//! There are two levels. Most callers describe whole devices in [`Costs`], and get a validated
//! [`Schedule`]. The planner compares thousands of layouts, so it describes each stage in
//! [`PipelineCosts`], works on plain [`ActionRows`], and validates only the rows that it keeps.

mod action;
mod choice;
mod costs;
mod fixed;
mod generate;
mod kind;
mod plan;
mod pytorch;
#[cfg(test)]
mod random;
mod search;
mod simulate;
#[cfg(test)]
mod tests;
mod timeline;
mod validate;
mod validated;

pub use self::action::{Action, ActionRows, Work};
pub use self::choice::ScheduleChoice;
pub use self::costs::{Costs, DeviceCosts, PipelineCosts, StageCosts};
pub use self::generate::{
    MAX_DEVICES, MAX_DEVICES_TIMES_MICROBATCHES, check_size, fixed_rows, generate, generate_rows,
};
pub use self::kind::Kind;
pub use self::plan::{Cut, Offload, Plan, ReplicaPlan, StagePlan};
pub use self::search::{FULL_EFFORT, step_time_lower_bound};
pub use self::simulate::{is_faster, step_time};
pub use self::timeline::SimulatedTimeline;
pub use self::validated::Schedule;
