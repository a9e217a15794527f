//! Chooses a job's layout: equal replicas on the first devices, with layers split evenly.

use std::fmt;

use serde::Serialize;

use super::{
    Costs, Hardware, Kind, Pins, Plan, ReplicaPlan, ScheduleChoice, StagePlan, Workload, generate,
};
use crate::error::{Error, Result};

/// What a plan is expected to achieve.
#[derive(Clone, Debug, Serialize)]
pub struct Forecast {
    pub step_seconds: f64,
    /// A sentence for each device that is not used, with the reason.
    pub left_out: Vec<String>,
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "a step takes at least {:.3} s", self.step_seconds)?;
        self.left_out.iter().try_for_each(|sentence| writeln!(f, "{sentence}"))
    }
}

/// Refuses what can never work, before anything is measured.
pub fn check_feasible(workload: &Workload, memory: &[Option<u64>], pins: &Pins) -> Result<()> {
    shape(workload, memory.len(), pins).map(drop)
}

/// The devices of a pipeline, and the replicas.
fn shape(workload: &Workload, devices: usize, pins: &Pins) -> Result<(usize, usize)> {
    let (pp, stages) = match &pins.schedule {
        ScheduleChoice::Given(_, schedule) => (schedule.devices(), schedule.stages()),
        ScheduleChoice::Kind(kind) => {
            let pp = pins.pp.unwrap_or(1);
            (pp, pp.saturating_mul(kind.stages_per_device()))
        }
    };
    let (dp, layers) = (pins.dp.unwrap_or((devices / pp).max(1)), workload.layers.len());
    if pp.saturating_mul(dp) > devices {
        return Err(Error::input(format!(
            "--pp {pp} and --dp {dp} need more than the {devices} of --devices"
        )));
    }
    if stages > layers {
        return Err(Error::input(format!(
            "the model gives at most {layers} stages, not {stages}; lower --pp"
        )));
    }
    Ok((pp, dp))
}

pub fn plan(workload: &Workload, hardware: &Hardware, pins: &Pins) -> Result<(Plan, Forecast)> {
    let (pp, dp) = shape(workload, hardware.devices.len(), pins)?;
    let (layers, micro_batch_size) = (workload.layers.len(), pins.micro_batch_size.unwrap_or(1));
    let barrier = pins.barrier.unwrap_or(true);
    let replica = |index: usize| {
        let examples = (workload.batch_size + dp - 1 - index) / dp;
        let (kind, schedule) = match &pins.schedule {
            ScheduleChoice::Given(name, schedule) => (name.clone(), schedule.clone()),
            ScheduleChoice::Kind(kind) => {
                let kind = if *kind == Kind::Auto { Kind::OneFOneB } else { *kind };
                let microbatches = examples.div_ceil(micro_batch_size).max(1);
                (
                    kind.to_string(),
                    generate(kind, microbatches, &Costs { barrier, ..Costs::uniform(pp) })?.1,
                )
            }
        };
        let cut = |stage: usize| stage * layers / schedule.stages();
        let stage = |stage| StagePlan {
            layers: cut(stage)..cut(stage + 1),
            recompute: pins.recompute == Some(true),
        };
        let (ranks, stages) =
            ((index * pp..(index + 1) * pp).collect(), (0..schedule.stages()).map(stage).collect());
        Ok(ReplicaPlan { examples, ranks, stages, kind, schedule })
    };
    let replicas = (0..dp).map(replica).collect::<Result<_>>()?;
    let plan = Plan { devices: (0..pp * dp).collect(), micro_batch_size, barrier, replicas };
    plan.check(layers)?;
    let forecast = forecast(workload, hardware, &plan);
    Ok((plan, forecast))
}

/// For a plan that exists already.
pub fn forecast(workload: &Workload, hardware: &Hardware, plan: &Plan) -> Forecast {
    let busy = |(rank, &device): (usize, &usize)| {
        let replica = &plan.replicas[plan.place_of(rank).0.0];
        let passes =
            replica.layers_of(rank).flat_map(|layer| hardware.devices[device].layers[layer]);
        passes.map(|pass| pass.token_seconds).sum::<f64>()
            * replica.examples as f64
            * workload.mean_tokens
    };
    let unused =
        hardware.devices.iter().enumerate().filter(|(device, _)| !plan.devices.contains(device));
    Forecast {
        step_seconds: plan.devices.iter().enumerate().map(busy).fold(0.0, f64::max),
        left_out: unused
            .map(|(_, device)| {
                format!("{} is left out: the layout has no place for it", device.name)
            })
            .collect(),
    }
}
