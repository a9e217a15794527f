//! Chooses how a job is laid out on unequal devices, and predicts what that achieves.
//!
//! The `search` takes up the devices one at a time. For each it starts with many cheap estimates
//! and ends with a few exact ones:
//!
//! 1. `explore` draws a `grouping` of devices into pipelines or `changes` a good one, and judges it
//!    by its `sketch`.
//! 2. The best sketches become layouts. A `candidate` gives their groupings the exact `split` of the
//!    layers and `shares` of the batch too, and is judged by the `step_formula`. A device that is
//!    short of memory takes `savings`.
//! 3. A `finalist` has real schedules, and `simulate` times whole steps of it, with its transfers
//!    queued on the `network`. The winner goes to `refine`.
//!
//! Effort is counted in units of work, so the same input gives the same plan on every host.

mod activations;
mod adjust;
mod candidate;
mod changes;
mod context;
mod cuts;
mod explore;
mod finalist;
mod forecast;
mod grouping;
mod in_flight;
mod interchangeable;
mod layout;
mod network;
mod offload;
mod parameters;
mod penalties;
mod plural;
mod problem;
mod refine;
mod refusals;
mod savings;
mod search;
mod shares;
mod simulate;
mod sketch;
mod speed_share;
mod split;
mod step_formula;
#[cfg(test)]
pub mod tests;
mod text;

pub use self::adjust::{employ_idle_replicas, reshare, stage_times, step_seconds};
use self::context::PlanningContext;
pub use self::forecast::{Forecast, RunLength};
use self::layout::ScheduledLayout;
pub use self::problem::{
    DeviceProfile, Hardware, HostMemory, LayerMemory, LayerSize, LinkProfile, ParameterSize,
    PassTime, Pins, Workload, Workspace,
};
pub use self::refusals::check_feasible;
use self::search::Budget;
use crate::error::Result;
use crate::schedule::Plan;

/// Returns the fastest plan found that keeps the pins, fits every device's memory, and leaves slow
/// devices the margin of [`Hardware::margin_exponent`]. The forecast has no margin.
///
/// More devices at the end of `hardware` never make the forecast slower.
///
/// The error is `DoesNotFit` if other devices might run the job, and `Input` if none could.
pub fn plan(workload: &Workload, hardware: &Hardware, pins: &Pins) -> Result<(Plan, Forecast)> {
    plan_within(workload, hardware, pins, Budget::FULL)
}

fn plan_within(
    workload: &Workload,
    hardware: &Hardware,
    pins: &Pins,
    budget: Budget,
) -> Result<(Plan, Forecast)> {
    let memory: Vec<_> = hardware.devices.iter().map(|device| device.memory_bytes).collect();
    check_feasible(workload, &memory, pins)?;
    let mut context = PlanningContext::new(workload, hardware);
    let plan = search::search(&context, pins, budget)?;
    context.set_f16_cuts(&plan, &plan.f16_cuts);
    let forecast = Forecast::new(&context, &ScheduledLayout::from_plan(&plan), Some(pins));
    Ok((plan, forecast))
}

/// Whether [`plan`] would find a plan. It takes less time.
pub fn fits(workload: &Workload, hardware: &Hardware, pins: &Pins) -> bool {
    let memory: Vec<_> = hardware.devices.iter().map(|device| device.memory_bytes).collect();
    check_feasible(workload, &memory, pins).is_ok()
        && search::finds_any(&PlanningContext::new(workload, hardware), pins)
}

/// Predicts what an existing plan achieves. The plan must have passed [`Plan::check`], and name
/// only devices of `hardware`.
pub fn forecast(workload: &Workload, hardware: &Hardware, plan: &Plan) -> Forecast {
    let context = PlanningContext::of_plan(workload, hardware, plan);
    Forecast::new(&context, &ScheduledLayout::from_plan(plan), None)
}
