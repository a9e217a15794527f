//! How much of the offered devices' summed speed a plan reaches, and where the rest goes.

use serde::Serialize;

use super::context::{LinearTime, PlanningContext};
use super::layout::ScheduledLayout;
use super::simulate::simulate;
use crate::planner::{Hardware, LinkProfile, Workload};
use crate::schedule::{Offload, StagePlan};

/// Parts of the summed speed of all devices on offer, which add up to 1. A device's speed is what
/// it would reach alone on the plan's microbatches, with memory for everything and no update.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct SpeedShare {
    /// What the plan reaches.
    pub reached: f64,
    /// The devices that it does not use.
    pub left_out: f64,
    pub recomputation: f64,
    /// The passes' copies from and to the hosts' memory.
    pub offload: f64,
    /// What devices would wait even on links that take no time: while pipelines fill and drain, and
    /// for stages and replicas that have more work.
    pub waiting: f64,
    /// What the messages between stages add to that.
    pub links: f64,
    /// What the reduction, the update and the gather add.
    pub sync_and_update: f64,
}

impl SpeedShare {
    /// Each part in words, with what is reached first.
    pub(super) fn parts(&self) -> [(&'static str, f64); 7] {
        [
            ("reached", self.reached),
            ("devices left out", self.left_out),
            ("recomputation", self.recomputation),
            ("offload", self.offload),
            ("waiting in the pipeline", self.waiting),
            ("links", self.links),
            ("sync and update", self.sync_and_update),
        ]
    }

    pub(super) fn of(
        context: &PlanningContext,
        scheduled: &ScheduledLayout,
        step_seconds: f64,
    ) -> Self {
        let layout = &scheduled.layout;
        let seconds = |passes: [LinearTime; 3], examples: usize| {
            let microbatches = examples.div_ceil(layout.micro_batch_size) as f64;
            let time =
                |pass: &LinearTime| pass.fixed * microbatches + pass.per_example * examples as f64;
            passes.iter().map(time).sum::<f64>()
        };
        // Speeds are in steps a second.
        let batch = layout.replicas.iter().map(|replica| replica.examples).sum();
        let whole = StagePlan::new(0..context.layers(), false);
        let speed =
            |device| seconds(context.passes(device, &whole, whole.layers.clone()), batch).recip();
        let speeds: Vec<_> = (0..context.devices.len()).map(speed).collect();
        let offered: f64 = speeds.iter().sum();
        let used: f64 = layout.devices().map(|device| speeds[device]).sum();

        // The time of all passes, with each device's counted by its part of the speed in use.
        let passes = |variant: fn(&StagePlan) -> StagePlan| {
            let mut sum = 0.0;
            for replica in &layout.replicas {
                for (index, stage) in replica.stages.iter().enumerate() {
                    let device = replica.device_of(index);
                    let passes = context.passes(device, &variant(stage), stage.layers.clone());
                    sum += seconds(passes, replica.examples) * speeds[device] / used;
                }
            }
            sum
        };
        // A step's time as one loss after another comes into it.
        let [on_free_links, without_sync] = steps_without_sync(context, scheduled);
        let mut times = [
            passes(|stage| StagePlan::new(stage.layers.clone(), false)),
            passes(|stage| StagePlan { offload: Offload::default(), ..stage.clone() }),
            passes(StagePlan::clone),
            on_free_links,
            without_sync,
            step_seconds,
        ];
        for index in (1..times.len()).rev() {
            times[index - 1] = times[index - 1].min(times[index]);
        }

        // Devices are not equally good at every layer, so the times only apportion what is lost.
        let reached = step_seconds.recip().min(used) / offered;
        let lost = (used / offered - reached).max(0.0);
        let part = |index: usize| match step_seconds - times[0] {
            0.0 => 0.0,
            all => lost * (times[index + 1] - times[index]) / all,
        };
        let [recomputation, offload, _, links, sync_and_update] = std::array::from_fn(part);
        Self {
            reached,
            left_out: (1.0 - used / offered).max(0.0),
            recomputation,
            offload,
            waiting: (lost - recomputation - offload - links - sync_and_update).max(0.0),
            links,
            sync_and_update,
        }
    }
}

/// The time of a step that trains no parameter: on links that take no time, and on the real ones.
fn steps_without_sync(context: &PlanningContext, scheduled: &ScheduledLayout) -> [f64; 2] {
    let mut frozen = Workload::clone(context.workload);
    for size in &mut frozen.parameters {
        size.gradient_bytes = 0;
        size.state_bytes = 0;
        size.state_bytes_without_barrier = 0;
    }
    let mut free = Hardware::clone(context.hardware);
    let instant = LinkProfile { bytes_per_second: f64::INFINITY, delay_seconds: 0.0 };
    free.links.iter_mut().for_each(|links| links.fill(instant));
    [&free, context.hardware]
        .map(|hardware| simulate(&context.varied(&frozen, hardware), scheduled).step_seconds)
}
