//! Chooses how a job is laid out on unequal devices, and predicts what that achieves.
//!
//! The `search` goes from cheap and many to dear and few. `groups` proposes which devices form
//! which pipelines. A `draft` gives each proposal a layer `split` and batch `shares`, and times it
//! by formula. The best drafts get real schedules and a `rehearsal` of whole steps on the `network`.
//!
//! Effort is counted in units of work, so the same input gives the same plan on every host.

mod draft;
mod forecast;
mod groups;
mod job;
mod layout;
mod network;
mod problem;
mod refusals;
mod rehearsal;
mod search;
mod shares;
mod span;
mod split;
#[cfg(test)]
mod tests;
mod text;
mod weights;

pub use self::forecast::Forecast;
use self::job::Job;
use self::layout::Scheduled;
pub use self::problem::{
    DeviceProfile, Hardware, LayerMemory, LayerSize, LinkProfile, ParameterSize, PassTime, Pins,
    Workload, Workspace,
};
pub use self::refusals::check_feasible;
use crate::error::Result;
use crate::schedule::Plan;

/// The fastest plan found that keeps the pins, fits every device's memory, and leaves slow devices
/// the margin of [`Hardware::doubt`]. The forecast has no margin.
pub fn plan(workload: &Workload, hardware: &Hardware, pins: &Pins) -> Result<(Plan, Forecast)> {
    let memory: Vec<_> = hardware.devices.iter().map(|device| device.memory_bytes).collect();
    check_feasible(workload, &memory, pins)?;
    let job = Job::new(workload, hardware);
    // The best single device gets no margin, or a plan that is slower than it could win.
    let speed = match search::alone(&job) {
        Some((device, _)) => job.devices[device].speed,
        None => job.devices.iter().map(|device| device.speed).fold(0.0, f64::max),
    };
    let chosen = search::search(&Job::new(workload, hardware).hedged(speed), pins)?;
    let forecast = Forecast::new(&job, &chosen, Some(pins));
    Ok((chosen.into_plan(), forecast))
}

/// For a plan that exists already. It must have passed [`Plan::check`], and name only devices of
/// `hardware`.
pub fn forecast(workload: &Workload, hardware: &Hardware, plan: &Plan) -> Forecast {
    Forecast::new(&Job::new(workload, hardware), &Scheduled::from_plan(plan), None)
}
