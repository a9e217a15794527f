//! What a plan is expected to achieve, and why.

use serde::Serialize;

use super::job::Job;
use super::layout::{Order, Replica, Scheduled};
use super::network::Port;
use super::rehearsal::{Rehearsal, rehearse};
use super::search::alone;
use super::text::count;
use super::weights::Block;
use crate::planner::Pins;
use crate::schedule::{ScheduleChoice, StagePlan};

/// A device that is this many times slower than any in use is left out for that reason.
const MUCH_SLOWER: f64 = 1.5;

/// Its fields are the JSON of `motley plan`, and its `Display` is the text.
#[derive(Clone, Debug, Serialize)]
pub struct Forecast {
    /// Of a steady step, which neither overflows nor clips.
    pub step_seconds: f64,
    pub tokens_per_second: f64,
    pub micro_batch_size: usize,
    pub barrier: bool,
    pub replicas: Vec<ReplicaForecast>,
    /// The device or link that is busy for longest, in words.
    pub bottleneck: String,
    /// The fastest device that could do the job alone, if any can.
    pub single_device: Option<SingleDevice>,
    /// The host memory that a checkpoint passes through. The caller, who saves, fills it in.
    pub checkpoint_bytes: u64,
    /// A sentence for each device that is not used, with the reason.
    pub left_out: Vec<String>,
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
    /// Its place among the devices on offer.
    pub device: usize,
    pub name: String,
    pub stages: Vec<StageForecast>,
    pub peak_bytes: u64,
    pub memory_bytes: Option<u64>,
    /// The part of a step for which it computes.
    pub busy_share: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StageForecast {
    pub layers: Vec<String>,
    pub recompute: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct SingleDevice {
    pub name: String,
    pub step_seconds: f64,
}

impl Forecast {
    /// `pins` are those that the plan was made with, if it was made just now.
    pub(super) fn new(job: &Job, scheduled: &Scheduled, pins: Option<&Pins>) -> Self {
        let (layout, rehearsal) = (&scheduled.layout, rehearse(job, scheduled));
        let (step_seconds, peaks) = (rehearsal.step_seconds, scheduled.peak_bytes(job));
        let stage = |stage: &StagePlan| StageForecast {
            layers: job.workload.layers[stage.layers.clone()]
                .iter()
                .map(|own| own.name.clone())
                .collect(),
            recompute: stage.recompute,
        };
        let replica = |(replica, order): (&Replica, &Order)| {
            let device = |&device: &usize| {
                let own =
                    (0..replica.stages.len()).filter(|&index| replica.device_of(index) == device);
                DeviceForecast {
                    device,
                    name: job.name(device).into(),
                    stages: own.map(|index| stage(&replica.stages[index])).collect(),
                    peak_bytes: peaks[device] as u64,
                    memory_bytes: job.hardware.devices[device].memory_bytes,
                    busy_share: rehearsal.busy_seconds[device] / step_seconds,
                }
            };
            ReplicaForecast {
                examples: replica.examples,
                microbatches: replica.microbatches(layout.micro_batch_size),
                schedule: order.name.clone(),
                devices: replica.devices.iter().map(device).collect(),
            }
        };
        let used: Vec<_> = layout.devices().collect();
        let left_out =
            (0..job.devices.len()).filter(|device| !used.contains(device)).map(|device| {
                let reason = pins.map_or("the plan does not use it".into(), |pins| {
                    why_left_out(job, pins, &used, device)
                });
                format!("{} is left out: {reason}", label(job, device))
            });
        let examples: usize = layout.replicas.iter().map(|replica| replica.examples).sum();
        Self {
            step_seconds,
            tokens_per_second: examples as f64 * job.mean_tokens / step_seconds,
            micro_batch_size: layout.micro_batch_size,
            barrier: layout.barrier,
            replicas: layout.replicas.iter().zip(&scheduled.orders).map(replica).collect(),
            bottleneck: bottleneck(job, &used, &rehearsal),
            single_device: single_device(job),
            checkpoint_bytes: 0,
            left_out: left_out.collect(),
        }
    }
}

/// A device's name, and its number if others have that name too.
fn label(job: &Job, device: usize) -> String {
    let name = job.name(device);
    let namesakes = job.hardware.devices.iter().filter(|other| other.name == name).count();
    if namesakes > 1 { format!("{name} (device {device})") } else { name.into() }
}

fn single_device(job: &Job) -> Option<SingleDevice> {
    let (device, scheduled) = alone(job)?;
    let step_seconds = rehearse(job, &scheduled).step_seconds;
    Some(SingleDevice { name: job.name(device).into(), step_seconds })
}

fn bottleneck(job: &Job, used: &[usize], rehearsal: &Rehearsal) -> String {
    let busy = &rehearsal.busy_seconds;
    let device = used.iter().copied().rev().max_by(|&a, &b| busy[a].total_cmp(&busy[b]));
    let device = device.expect("a plan has a device");
    let on = |host| {
        let first = used.iter().find(|&&own| job.devices[own].host == host);
        label(job, *first.expect("only hosts in use send"))
    };
    let (what, seconds) = match rehearsal
        .busiest_port
        .filter(|&(_, seconds)| seconds > busy[device])
    {
        None => (format!("{} computes", label(job, device)), busy[device]),
        Some((Port::Local { from, to }, seconds)) => {
            (format!("the link from {} to {} is busy", label(job, from), label(job, to)), seconds)
        }
        Some((Port::Out { host }, seconds)) => (format!("the host of {} sends", on(host)), seconds),
        Some((Port::In { host }, seconds)) => {
            (format!("the host of {} receives", on(host)), seconds)
        }
    };
    format!("{what} for {:.0}% of a step", 100.0 * seconds / rehearsal.step_seconds)
}

fn why_left_out(job: &Job, pins: &Pins, used: &[usize], device: usize) -> String {
    let length = match &pins.schedule {
        ScheduleChoice::Given(_, schedule) => Some(schedule.devices()),
        ScheduleChoice::Kind(_) => pins.pp,
    };
    let own = &job.devices[device];
    let slowest = used.iter().map(|&other| job.devices[other].speed).fold(f64::INFINITY, f64::min);
    let parameters = |block: &Block| block.bytes(job.devices.len(), true);
    let speed: f64 = used.iter().map(|&other| job.devices[other].speed).sum();
    let saved = job.workload.batch_size as f64 * (speed.recip() - (speed + own.speed).recip());
    let synced: f64 = job.blocks.iter().map(|block| job.reduced_bytes(block)).sum();
    let least_bytes = job.parcel_bytes(job.workload.batch_size).min(synced);
    let sending = |&other: &usize| {
        job.sending_seconds(other, device, least_bytes) + job.delay_seconds(other, device)
    };
    let is_cut_off = used.iter().all(|other| sending(other) > saved);
    let link = "its link would cost more time than its work saves";

    match (length, pins.dp) {
        (Some(length), Some(dp)) => {
            format!(
                "--pp {length} with --dp {dp} takes only {}",
                count(used.len(), "device", "devices")
            )
        }
        (Some(length), None) if job.devices.len() - used.len() < length => {
            format!("too few devices remain for another pipeline of {length}")
        }
        _ if job.blocks.iter().all(|block| parameters(block) > own.memory) => {
            "it has too little memory for any layer".into()
        }
        _ if slowest > MUCH_SLOWER * own.speed => {
            let effect = if is_cut_off { link } else { "would slow the job or add too little" };
            let times = slowest / own.speed;
            format!("it is {times:.1} times slower than any device in use, and {effect}")
        }
        _ if is_cut_off => format!("{link}, and slow the job"),
        _ => "no layout that was tried is clearly faster with it".into(),
    }
}
