//! Chooses how a job is laid out on unequal devices, and predicts what that achieves.
//!
//! The `search` starts with many cheap estimates and ends with a few exact ones:
//!
//! 1. `grouping` proposes which devices form which pipelines.
//! 2. `candidate` gives each grouping a `split` of the layers and `shares` of the batch, and
//!    estimates its step time by a formula. A device that is short of memory takes `savings`.
//! 3. The best candidates get real schedules, and `simulate` times whole steps of them, with their
//!    transfers queued on the `network`.
//!
//! Effort is counted in units of work, so the same input gives the same plan on every host.

mod activations;
mod candidate;
mod context;
mod cuts;
mod forecast;
mod grouping;
mod in_flight;
mod layout;
mod network;
mod offload;
mod parameters;
mod plural;
mod problem;
mod refusals;
mod savings;
mod search;
mod shares;
mod simulate;
mod split;
#[cfg(test)]
mod tests;
mod text;

use self::context::PlanningContext;
pub use self::forecast::Forecast;
use self::layout::ScheduledLayout;
pub use self::problem::{
    DeviceProfile, Hardware, HostMemory, LayerMemory, LayerSize, LinkProfile, ParameterSize,
    PassTime, Pins, Workload, Workspace,
};
pub use self::refusals::check_feasible;
use crate::error::Result;
use crate::schedule::Plan;

/// Returns the fastest plan found that keeps the pins, fits every device's memory, and leaves slow
/// devices the margin of [`Hardware::margin_exponent`]. The forecast has no margin.
///
/// The error is `DoesNotFit` if other devices might run the job, and `Input` if none could.
pub fn plan(workload: &Workload, hardware: &Hardware, pins: &Pins) -> Result<(Plan, Forecast)> {
    let memory: Vec<_> = hardware.devices.iter().map(|device| device.memory_bytes).collect();
    check_feasible(workload, &memory, pins)?;
    let mut context = PlanningContext::new(workload, hardware);
    // The best single device gets no margin, or a plan that is slower than it could win.
    let speed = match search::best_single_device(&context, pins.offload) {
        Some((device, _)) => context.devices[device].speed,
        None => context.devices.iter().map(|device| device.speed).fold(0.0, f64::max),
    };
    let chosen =
        search::search(&PlanningContext::new(workload, hardware).with_margin(speed), pins)?;
    let mut plan = chosen.clone().into_plan();
    plan.f16_cuts = cuts::choose_f16_cuts(workload, hardware, &plan);
    context.set_f16_cuts(&plan, &plan.f16_cuts);
    Ok((plan, Forecast::new(&context, &chosen, Some(pins))))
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
    let mut context = PlanningContext::new(workload, hardware);
    context.set_f16_cuts(plan, &plan.f16_cuts);
    Forecast::new(&context, &ScheduledLayout::from_plan(plan), None)
}
