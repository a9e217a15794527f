//! What a plan is expected to achieve, and why.

use serde::Serialize;

use super::context::PlanningContext;
use super::layout::{NamedRows, ProposedReplica, ScheduledLayout};
use super::network::{LinkLoad, LinkResource};
use super::parameters::ParameterBlock;
use super::plural::count;
use super::search::best_single_device;
use super::simulate::{SimulatedStep, simulate};
use super::speed_share::SpeedShare;
use crate::planner::Pins;
use crate::schedule::{Offload, ScheduleChoice, StagePlan};
use crate::setting::{DP, PP};

/// A device that is this many times slower than any in use is left out for that reason.
const MUCH_SLOWER: f64 = 1.5;

/// The prediction for a plan. Its fields are the JSON of `motley plan`, and its `Display` is the
/// text.
#[derive(Clone, Debug, Serialize)]
pub struct Forecast {
    /// The time of a steady step, which neither overflows nor clips.
    pub step_seconds: f64,
    pub tokens_per_second: f64,
    pub speed_share: SpeedShare,
    /// The planner leaves this out, and a caller that knows the data fills it in.
    pub run: Option<RunLength>,
    pub micro_batch_size: usize,
    pub barrier: bool,
    pub replicas: Vec<ReplicaForecast>,
    /// The pairs of devices between which activations and their gradients travel in f16.
    pub f16_cuts: Vec<[usize; 2]>,
    /// The device or link that is busy for longest, in words.
    pub bottleneck: String,
    /// The fastest device that could do the job alone, if any can.
    pub single_device: Option<SingleDevice>,
    /// The host memory that a checkpoint passes through. The planner leaves this 0, and a caller
    /// that saves checkpoints fills it in.
    pub checkpoint_bytes: u64,
    /// A sentence for each device that is not used, with the reason.
    pub left_out: Vec<String>,
}

/// The steps of a whole run, and their time without loading, evaluations and checkpoints.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RunLength {
    pub steps: u64,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ReplicaForecast {
    pub examples: usize,
    pub microbatches: usize,
    pub schedule: String,
    pub devices: Vec<DeviceForecast>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeviceForecast {
    /// Its index among the devices on offer.
    pub device: usize,
    pub name: String,
    pub stages: Vec<StageForecast>,
    pub peak_bytes: u64,
    pub memory_bytes: Option<u64>,
    /// The part of a step for which it computes.
    pub busy_share: f64,
    /// The most that it keeps in its host's memory.
    pub offloaded_bytes: u64,
    /// The part of a step's time that it spends on reading and writing that.
    pub offload_seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StageForecast {
    pub layers: Vec<String>,
    pub recompute: bool,
    pub in_pieces: bool,
    pub offload: Offload,
}

#[derive(Clone, Debug, Serialize)]
pub struct SingleDevice {
    pub name: String,
    pub step_seconds: f64,
}

impl Forecast {
    /// `pins` are those that the plan was made with, if it was made just now.
    pub(super) fn new(
        context: &PlanningContext,
        scheduled: &ScheduledLayout,
        pins: Option<&Pins>,
    ) -> Self {
        let layout = &scheduled.layout;
        let simulated = simulate(context, scheduled);
        let step_seconds = simulated.step_seconds;
        let peaks = scheduled.peak_bytes(context);
        let state_seconds = layout.offloaded_state_seconds(context, &layout.rings(context));
        let stage = |stage: &StagePlan| StageForecast {
            layers: context.workload.layers[stage.layers.clone()]
                .iter()
                .map(|own| own.name.clone())
                .collect(),
            recompute: stage.recompute,
            in_pieces: stage.in_pieces,
            offload: stage.offload,
        };
        let replica = |(replica, schedule): (&ProposedReplica, &NamedRows)| {
            let device = |&device: &usize| {
                let own =
                    (0..replica.stages.len()).filter(|&index| replica.device_of(index) == device);
                let microbatches = replica.microbatches(layout.micro_batch_size) as f64;
                let copies = own.clone().flat_map(|index| {
                    let stage = &replica.stages[index];
                    context.copies(device, stage, stage.layers.clone())
                });
                let copying: f64 = copies
                    .map(|time| {
                        time.fixed * microbatches + time.per_example * replica.examples as f64
                    })
                    .sum();
                DeviceForecast {
                    device,
                    name: context.name(device).into(),
                    stages: own.map(|index| stage(&replica.stages[index])).collect(),
                    peak_bytes: peaks[device].device_bytes as u64,
                    offloaded_bytes: peaks[device].host_bytes as u64,
                    offload_seconds: copying
                        + state_seconds[device] * if layout.barrier { 1.0 } else { 2.0 },
                    memory_bytes: context.hardware.devices[device].memory_bytes,
                    busy_share: simulated.busy_seconds[device] / step_seconds,
                }
            };
            ReplicaForecast {
                examples: replica.examples,
                microbatches: replica.microbatches(layout.micro_batch_size),
                schedule: schedule.name.clone(),
                devices: replica.devices.iter().map(device).collect(),
            }
        };
        let used: Vec<_> = layout.devices().collect();
        let left_out =
            (0..context.devices.len()).filter(|device| !used.contains(device)).map(|device| {
                let reason = pins.map_or("the plan does not use it".into(), |pins| {
                    why_left_out(context, pins, &used, device)
                });
                format!("{} is left out: {reason}", label(context, device))
            });
        let examples: usize = layout.replicas.iter().map(|replica| replica.examples).sum();
        Self {
            step_seconds,
            tokens_per_second: examples as f64 * context.mean_tokens / step_seconds,
            speed_share: SpeedShare::of(context, scheduled, step_seconds),
            run: None,
            micro_batch_size: layout.micro_batch_size,
            barrier: layout.barrier,
            replicas: layout.replicas.iter().zip(&scheduled.schedules).map(replica).collect(),
            f16_cuts: context.f16_pairs(),
            bottleneck: bottleneck(context, &used, &simulated),
            single_device: single_device(context, pins.and_then(|pins| pins.offload)),
            checkpoint_bytes: 0,
            left_out: left_out.collect(),
        }
    }
}

/// A device's name, and its number if others have that name too.
fn label(context: &PlanningContext, device: usize) -> String {
    let name = context.name(device);
    let namesakes = context.hardware.devices.iter().filter(|other| other.name == name).count();
    if namesakes > 1 { format!("{name} (device {device})") } else { name.into() }
}

fn single_device(context: &PlanningContext, offload: Option<bool>) -> Option<SingleDevice> {
    let (device, scheduled) = best_single_device(context, offload)?;
    let step_seconds = simulate(context, &scheduled).step_seconds;
    Some(SingleDevice { name: context.name(device).into(), step_seconds })
}

fn bottleneck(context: &PlanningContext, used: &[usize], simulated: &SimulatedStep) -> String {
    let busy = &simulated.busy_seconds;
    let device = used.iter().copied().rev().max_by(|&a, &b| busy[a].total_cmp(&busy[b]));
    let device = device.expect("a plan has a device");
    let device_on = |host| {
        let first = used.iter().find(|&&own| context.devices[own].host == host);
        label(context, *first.expect("only hosts in use send"))
    };
    let link = simulated.busiest_link.filter(|link| link.seconds > busy[device]);
    let seconds = link.map_or(busy[device], |link| link.seconds);
    let what = match link.map(|LinkLoad { resource, .. }| resource) {
        None => format!("{} computes", label(context, device)),
        Some(LinkResource::Local { from, to }) => {
            format!("the link from {} to {} is busy", label(context, from), label(context, to))
        }
        Some(LinkResource::Out { host }) => format!("the host of {} sends", device_on(host)),
        Some(LinkResource::In { host }) => format!("the host of {} receives", device_on(host)),
    };
    format!("{what} for {:.0}% of a step", 100.0 * seconds / simulated.step_seconds)
}

fn why_left_out(context: &PlanningContext, pins: &Pins, used: &[usize], device: usize) -> String {
    let length = match &pins.schedule {
        ScheduleChoice::Given(_, schedule) => Some(schedule.devices()),
        ScheduleChoice::Kind(_) => pins.pp,
    };
    let own = &context.devices[device];
    let slowest =
        used.iter().map(|&other| context.devices[other].speed).fold(f64::INFINITY, f64::min);
    let parameters = |block: &ParameterBlock| block.bytes(context.devices.len(), true);
    let speed: f64 = used.iter().map(|&other| context.devices[other].speed).sum();
    let saved = context.workload.batch_size as f64 * (speed.recip() - (speed + own.speed).recip());
    let synced: f64 = context.blocks.iter().map(|block| context.reduced_bytes(block)).sum();
    let least_bytes = context.activation_bytes(context.workload.batch_size).min(synced);
    let sending = |&other: &usize| {
        context.sending_seconds(other, device, least_bytes) + context.delay_seconds(other, device)
    };
    let has_slow_link = used.iter().all(|other| sending(other) > saved);
    let link = "its link would cost more time than its work saves";

    match (length, pins.dp) {
        (Some(length), Some(dp)) => {
            format!(
                "{PP} {length} with {DP} {dp} takes only {}",
                count(used.len(), "device", "devices")
            )
        }
        (Some(length), None) if context.devices.len() - used.len() < length => {
            format!("too few devices remain for another pipeline of {length}")
        }
        _ if context.blocks.iter().all(|block| parameters(block) > own.memory) => {
            "it has too little memory for any layer".into()
        }
        _ if slowest > MUCH_SLOWER * own.speed => {
            let effect = if has_slow_link { link } else { "would slow the job or add too little" };
            let times = slowest / own.speed;
            format!("it is {times:.1} times slower than any device in use, and {effect}")
        }
        _ if has_slow_link => format!("{link}, and slow the job"),
        _ => "no layout that was tried is clearly faster with it".into(),
    }
}
