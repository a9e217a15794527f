//! Jobs that cannot run, each with its cause and the setting to change.

use bytesize::ByteSize;

use super::draft::Draft;
use super::groups::Bounds;
use super::job::Job;
use super::text::count;
use super::weights::{Block, blocks};
use crate::error::{Error, Result};
use crate::planner::{Pins, Workload};
use crate::schedule::generate::{MAX_DEVICES, MAX_DEVICES_TIMES_MICROBATCHES};
use crate::schedule::{Kind, ScheduleChoice};

/// What `Plan::check` allows a replica.
const MAX_BATCH: usize = (1 << 31) - 1;

/// Refuses early what can never work. It needs no measurement, and `memory` has an entry for each
/// device on offer.
pub fn check_feasible(workload: &Workload, memory: &[Option<u64>], pins: &Pins) -> Result<()> {
    check_counts(workload, memory.len(), pins)?;
    check_stages(workload.layers.len(), pins)?;
    check_devices(memory.len(), pins)?;
    let bounds = Bounds::new(pins, memory.len(), workload.layers.len(), workload.batch_size);
    check_microbatches(workload.batch_size, pins, &bounds)?;
    check_parameters(workload, memory, pins, &bounds)
}

fn refuse(message: String) -> Result<()> {
    Err(Error::input(message))
}

fn check_counts(workload: &Workload, devices: usize, pins: &Pins) -> Result<()> {
    if !(1..=MAX_DEVICES).contains(&devices) {
        return refuse(format!("--devices must name 1 to {MAX_DEVICES} devices, not {devices}"));
    }
    if !(1..=MAX_BATCH).contains(&workload.batch_size) {
        return refuse(format!(
            "--batch-size must be from 1 to {MAX_BATCH}, not {}",
            workload.batch_size
        ));
    }
    let counts = [("pp", pins.pp), ("dp", pins.dp), ("micro-batch-size", pins.micro_batch_size)];
    match counts.into_iter().find(|&(_, pinned)| pinned == Some(0)) {
        Some((flag, _)) => refuse(format!("--{flag} must be at least 1")),
        None => Ok(()),
    }
}

fn check_stages(layers: usize, pins: &Pins) -> Result<()> {
    let model = format!(
        "the model gives at most {}, one for each layer with the embedding and the head",
        count(layers, "stage", "stages")
    );
    match &pins.schedule {
        ScheduleChoice::Given(name, schedule) => {
            let (devices, stages) = (schedule.devices(), schedule.stages());
            if let Some(pp) = pins.pp.filter(|&pp| pp != devices) {
                return refuse(format!(
                    "{name} has rows for {}, but --pp is {pp}; set --pp {devices}, or give another --schedule",
                    count(devices, "device", "devices")
                ));
            }
            if stages > layers {
                return refuse(format!(
                    "{name} has {stages} stages, but {model}; give a --schedule with fewer"
                ));
            }
        }
        ScheduleChoice::Kind(kind) => {
            let (pp, each) = (pins.pp.unwrap_or(1), kind.stages_per_device());
            let (stages, most) = (pp.saturating_mul(each), layers / each);
            if pp > most {
                return refuse(match (each, most) {
                    (1, _) => format!(
                        "--pp {pp} needs {stages} stages, but {model}; lower --pp to {most} or less"
                    ),
                    (_, 0) => format!(
                        "--schedule {kind} needs {each} stages, but {model}; choose another --schedule"
                    ),
                    _ => format!(
                        "--schedule {kind} puts {each} stages on each device, so --pp {pp} needs {stages}, \
                         but {model}; lower --pp to {most} or less, or choose another --schedule"
                    ),
                });
            }
        }
    }
    Ok(())
}

fn check_devices(devices: usize, pins: &Pins) -> Result<()> {
    let (length, pipeline) = match (&pins.schedule, pins.pp) {
        (_, Some(pp)) => (pp, Some(format!("--pp {pp}"))),
        (ScheduleChoice::Given(name, schedule), None) => {
            (schedule.devices(), Some(format!("--schedule {name}")))
        }
        (ScheduleChoice::Kind(_), None) => (1, None),
    };
    let needed = length.saturating_mul(pins.dp.unwrap_or(1));
    if needed <= devices {
        return Ok(());
    }
    let flags: Vec<_> =
        pipeline.into_iter().chain(pins.dp.map(|dp| format!("--dp {dp}"))).collect();
    let example = vec!["0"; if needed <= 8 { needed } else { 4 }].join(",");
    refuse(format!(
        "{} needs {needed} devices, but there {} only {devices}; ask for fewer, or list more in --devices. \
         A number may be repeated to put several workers on one GPU, as in `--devices {example}`",
        flags.join(" with "),
        if devices == 1 { "is" } else { "are" },
    ))
}

fn check_microbatches(batch: usize, pins: &Pins, bounds: &Bounds) -> Result<()> {
    let Some(size) = pins.micro_batch_size else { return Ok(()) };
    let (most, limit) = match &pins.schedule {
        ScheduleChoice::Given(name, schedule) => {
            let (each, replicas) = (schedule.microbatches(), *bounds.replicas.end());
            let replicas_text = count(replicas, "replica", "replicas");
            (each * replicas, format!("{name} has {each} for each of {replicas_text}"))
        }
        ScheduleChoice::Kind(_) => {
            let most = MAX_DEVICES_TIMES_MICROBATCHES / bounds.lengths.start();
            (most, format!("a step can have at most {most}"))
        }
    };
    match batch.div_ceil(size) {
        needed if needed <= most => Ok(()),
        needed => refuse(format!(
            "--batch-size {batch} with --micro-batch-size {size} makes {needed} microbatches, but {limit}; \
             raise --micro-batch-size to {}, or lower --batch-size",
            batch.div_ceil(most)
        )),
    }
}

/// Whether the parameters would fit if nothing else took memory and any cut were possible.
fn check_parameters(
    workload: &Workload,
    memory: &[Option<u64>],
    pins: &Pins,
    bounds: &Bounds,
) -> Result<()> {
    let mut memory: Vec<_> =
        memory.iter().map(|own| own.map_or(f64::INFINITY, |own| own as f64)).collect();
    memory.sort_by(|a, b| b.total_cmp(a));
    let (blocks, barrier) = (blocks(workload), pins.barrier.unwrap_or(true));
    let copy: f64 = blocks.iter().map(|block| block.copy_bytes).sum();
    let state: f64 = blocks.iter().map(|block| block.state_bytes(barrier)).sum();
    let balance = |replicas: usize| {
        let devices = memory.len().min(replicas * bounds.lengths.end());
        (replicas, replicas as f64 * copy + state, devices, memory[..devices].iter().sum::<f64>())
    };
    let tightness = |&(_, needed, _, there): &(usize, f64, usize, f64)| needed / there.max(1.0);
    let closest =
        bounds.replicas.clone().map(balance).min_by(|a, b| tightness(a).total_cmp(&tightness(b)));
    let (replicas, needed, devices, there) =
        closest.expect("the pins allow some number of replicas");
    if needed > there {
        let copies = if replicas > 1 { format!(" in {replicas} replicas") } else { String::new() };
        return refuse(format!(
            "the model is too large: its weights, gradients and optimizer state need {}{copies}, and {} {}. {}",
            size(needed),
            count(devices, "device has", "devices have"),
            size(there),
            remedies(pins, Vec::new())
        ));
    }
    let most_holders = |block: &Block| bounds.replicas.end() * block.layers.len();
    for (index, layer) in workload.layers.iter().enumerate() {
        let own = blocks.iter().filter(|block| block.layers.contains(&index));
        let needed: f64 = own.map(|block| block.bytes(most_holders(block), barrier)).sum();
        if needed > memory[0] {
            return refuse(format!(
                "the model is too large: {} needs {} on one device for its weights, gradients and optimizer \
                 state, and the largest has {}. {}",
                layer.name,
                size(needed),
                size(memory[0]),
                remedies(pins, Vec::new())
            ));
        }
    }
    Ok(())
}

/// When the search has found no layout that fits. `closest` is the one that lacks least.
pub fn nothing_fits(job: &Job, pins: &Pins, closest: Option<&Draft>) -> Error {
    let mut first = vec!["lower --seq-len"];
    match &pins.schedule {
        ScheduleChoice::Kind(Kind::Auto | Kind::Zb) => {}
        ScheduleChoice::Kind(_) => first.push("use --schedule auto"),
        ScheduleChoice::Given(..) => first.extend(["lower --batch-size", "use --schedule auto"]),
    }
    first
        .extend(pins.micro_batch_size.filter(|&size| size > 1).map(|_| "lower --micro-batch-size"));
    first.extend((pins.recompute == Some(false)).then_some("allow --recompute"));
    if pins.micro_batch_size.is_none() && job.workload.batch_size > MAX_DEVICES_TIMES_MICROBATCHES {
        first.push("lower --batch-size");
    }
    let figures = closest.filter(|draft| draft.missing_bytes > 0.0).map_or(String::new(), |draft| {
        let (device, missing) = draft.tightest;
        let there = job.devices[device].memory;
        format!(
            ": the closest layout, with microbatches of {} and examples of {} tokens, needs {} on {}, which has {}",
            draft.layout.micro_batch_size,
            job.workload.most_tokens,
            size(there + missing),
            job.name(device),
            size(there),
        )
    });
    Error::input(format!(
        "the model is too large to train with its activations{figures}. {}",
        remedies(pins, first)
    ))
}

fn remedies(pins: &Pins, mut remedies: Vec<&str>) -> String {
    remedies.extend(pins.pp.map(|_| "raise --pp"));
    remedies.extend(pins.dp.filter(|&dp| dp > 1).map(|_| "lower --dp"));
    remedies.extend((pins.barrier == Some(false)).then_some("allow --optimizer-barrier"));
    remedies.extend(["add --devices", "try --optimizer sgd or another --precision"]);
    format!("To make it fit, {}, or raise --memory if the devices have more", remedies.join(", "))
}

fn size(bytes: f64) -> ByteSize {
    ByteSize(bytes as u64)
}
