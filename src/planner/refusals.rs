//! Refuses jobs that cannot run, each with its cause. One for memory names no remedy, because
//! only a caller can try other models and settings.
//!
//! A refusal that other devices could lift is `DoesNotFit`. One that holds on any hardware is
//! `Input`.

use bytesize::ByteSize;

use super::candidate::{Candidate, Shortfall};
use super::context::{DeviceModel, PlanningContext};
use super::grouping::GroupingBounds;
use super::parameters::{ParameterBlock, blocks};
use super::plural::count;
use crate::error::{Error, ErrorKind, Result};
use crate::planner::{Pins, Workload};
use crate::schedule::{MAX_DEVICES, MAX_DEVICES_TIMES_MICROBATCHES, ScheduleChoice};
use crate::setting::{BATCH_SIZE, DEVICES, DP, MICRO_BATCH_SIZE, PP, SCHEDULE};

/// The most examples that `Plan::check` allows a replica.
const MAX_BATCH: usize = (1 << 31) - 1;

/// Refuses what cannot work, before anything has been measured. `memory` has an entry for each
/// device on offer.
pub fn check_feasible(workload: &Workload, memory: &[Option<u64>], pins: &Pins) -> Result<()> {
    check_counts(workload, memory.len(), pins)?;
    check_stages(workload.layers.len(), pins)?;
    check_devices(memory.len(), pins)?;
    let bounds =
        GroupingBounds::new(pins, memory.len(), workload.layers.len(), workload.batch_size);
    check_microbatches(workload.batch_size, pins, &bounds)?;
    check_parameters(workload, memory, pins, &bounds)
}

fn refuse(kind: ErrorKind, message: String) -> Result<()> {
    Err(Error::new(kind, message))
}

fn check_counts(workload: &Workload, devices: usize, pins: &Pins) -> Result<()> {
    if !(1..=MAX_DEVICES).contains(&devices) {
        let kind = if devices == 0 { ErrorKind::DoesNotFit } else { ErrorKind::Input };
        return refuse(
            kind,
            format!("{DEVICES} must name 1 to {MAX_DEVICES} devices, not {devices}"),
        );
    }
    if !(1..=MAX_BATCH).contains(&workload.batch_size) {
        return refuse(
            ErrorKind::Input,
            format!("{BATCH_SIZE} must be from 1 to {MAX_BATCH}, not {}", workload.batch_size),
        );
    }
    let counts = [(PP, pins.pp), (DP, pins.dp), (MICRO_BATCH_SIZE, pins.micro_batch_size)];
    match counts.into_iter().find(|&(_, pinned)| pinned == Some(0)) {
        Some((setting, _)) => refuse(ErrorKind::Input, format!("{setting} must be at least 1")),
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
            let devices = schedule.devices();
            let stages = schedule.stages();
            if let Some(pp) = pins.pp.filter(|&pp| pp != devices) {
                return refuse(
                    ErrorKind::Input,
                    format!(
                        "{name} has rows for {}, but {PP} is {pp}; set {PP} {devices}, or give another {SCHEDULE}",
                        count(devices, "device", "devices")
                    ),
                );
            }
            if stages > layers {
                return refuse(
                    ErrorKind::Input,
                    format!(
                        "{name} has {stages} stages, but {model}; give a {SCHEDULE} with fewer"
                    ),
                );
            }
        }
        ScheduleChoice::Kind(kind) => {
            let pp = pins.pp.unwrap_or(1);
            let each = kind.stages_per_device();
            let stages = pp.saturating_mul(each);
            let most = layers / each;
            if pp > most {
                return refuse(
                    ErrorKind::Input,
                    match (each, most) {
                        (1, _) => format!(
                            "{PP} {pp} needs {stages} stages, but {model}; lower {PP} to {most} or less"
                        ),
                        (_, 0) => format!(
                            "{SCHEDULE} {kind} needs {each} stages, but {model}; choose another {SCHEDULE}"
                        ),
                        _ => format!(
                            "{SCHEDULE} {kind} puts {each} stages on each device, so {PP} {pp} needs {stages}, \
                         but {model}; lower {PP} to {most} or less, or choose another {SCHEDULE}"
                        ),
                    },
                );
            }
        }
    }
    Ok(())
}

fn check_devices(devices: usize, pins: &Pins) -> Result<()> {
    let (length, pipeline) = match (&pins.schedule, pins.pp) {
        (_, Some(pp)) => (pp, Some(format!("{PP} {pp}"))),
        (ScheduleChoice::Given(name, schedule), None) => {
            (schedule.devices(), Some(format!("{SCHEDULE} {name}")))
        }
        (ScheduleChoice::Kind(_), None) => (1, None),
    };
    let needed = length.saturating_mul(pins.dp.unwrap_or(1));
    if needed <= devices {
        return Ok(());
    }
    let pinned_settings: Vec<_> =
        pipeline.into_iter().chain(pins.dp.map(|dp| format!("{DP} {dp}"))).collect();
    let example = vec!["0"; if needed <= 8 { needed } else { 4 }].join(",");
    let kind = if needed <= MAX_DEVICES { ErrorKind::DoesNotFit } else { ErrorKind::Input };
    refuse(
        kind,
        format!(
            "{} needs {needed} devices, but there {} only {devices}; ask for fewer, or list more in {DEVICES}. \
         A number may be repeated to put several workers on one GPU, as in `{DEVICES} {example}`",
            pinned_settings.join(" with "),
            if devices == 1 { "is" } else { "are" },
        ),
    )
}

fn check_microbatches(batch: usize, pins: &Pins, bounds: &GroupingBounds) -> Result<()> {
    let Some(size) = pins.micro_batch_size else { return Ok(()) };
    let (most, limit) = match &pins.schedule {
        ScheduleChoice::Given(name, schedule) => {
            let each = schedule.microbatches();
            let replicas = *bounds.replicas.end();
            let replicas_text = count(replicas, "replica", "replicas");
            (each * replicas, format!("{name} has {each} for each of {replicas_text}"))
        }
        ScheduleChoice::Kind(_) => {
            let most = MAX_DEVICES_TIMES_MICROBATCHES / bounds.lengths.start();
            (most, format!("a step can have at most {most}"))
        }
    };
    let needed = batch.div_ceil(size);
    if needed <= most {
        return Ok(());
    }
    // A schedule file limits the microbatches of one replica, and more devices allow more replicas.
    let more_devices_help = matches!(pins.schedule, ScheduleChoice::Given(..)) && pins.dp.is_none();
    let kind = if more_devices_help { ErrorKind::DoesNotFit } else { ErrorKind::Input };
    refuse(
        kind,
        format!(
            "{BATCH_SIZE} {batch} with {MICRO_BATCH_SIZE} {size} makes {needed} microbatches, but {limit}; \
             raise {MICRO_BATCH_SIZE} to {}, or lower {BATCH_SIZE}",
            batch.div_ceil(most)
        ),
    )
}

/// The memory that some number of replicas need for their parameters, and what their devices have.
struct MemoryBalance {
    replicas: usize,
    devices: usize,
    needed: f64,
    available: f64,
}

/// Checks that the parameters would fit if nothing else took memory and any cut were possible.
fn check_parameters(
    workload: &Workload,
    memory: &[Option<u64>],
    pins: &Pins,
    bounds: &GroupingBounds,
) -> Result<()> {
    let mut memory: Vec<_> =
        memory.iter().map(|own| own.map_or(f64::INFINITY, |own| own as f64)).collect();
    memory.sort_by(|a, b| b.total_cmp(a));
    let blocks = blocks(workload);
    let barrier = pins.barrier.unwrap_or(true);
    // What may be offloaded is left to the search, which knows the hosts' memory.
    let may_offload = pins.offload != Some(false);
    let copy_bytes = |block: &ParameterBlock| {
        block.copy_bytes - if may_offload { block.frozen_bytes } else { 0.0 }
    };
    let state_bytes =
        |block: &ParameterBlock| if may_offload { 0.0 } else { block.state_bytes(barrier) };
    let what = if may_offload {
        "trained weights and gradients"
    } else {
        "weights, gradients and optimizer state"
    };
    let copy: f64 = blocks.iter().map(copy_bytes).sum();
    let state: f64 = blocks.iter().map(state_bytes).sum();
    let balance = |replicas: usize| {
        let devices = memory.len().min(replicas * bounds.lengths.end());
        let needed = replicas as f64 * copy + state;
        MemoryBalance { replicas, devices, needed, available: memory[..devices].iter().sum() }
    };
    let tightness = |balance: &MemoryBalance| balance.needed / balance.available.max(1.0);
    let closest =
        bounds.replicas.clone().map(balance).min_by(|a, b| tightness(a).total_cmp(&tightness(b)));
    let MemoryBalance { replicas, devices, needed, available } =
        closest.expect("the pins allow some number of replicas");
    if needed > available {
        let copies = if replicas > 1 { format!(" in {replicas} replicas") } else { String::new() };
        return refuse(
            ErrorKind::DoesNotFit,
            format!(
                "the model is too large: its {what} need {}{copies}, and {} {}",
                size(needed),
                count(devices, "device has", "devices have"),
                size(available)
            ),
        );
    }
    let most_holders = |block: &ParameterBlock| bounds.replicas.end() * block.layers.len();
    for (index, layer) in workload.layers.iter().enumerate() {
        let own = blocks.iter().filter(|block| block.layers.contains(&index));
        let own_state = |block| (state_bytes(block) / most_holders(block) as f64).ceil();
        let needed: f64 = own.map(|block| copy_bytes(block) + own_state(block)).sum();
        if needed > memory[0] {
            return refuse(
                ErrorKind::DoesNotFit,
                format!(
                    "the model is too large: {} needs {} on one device for its {what}, and the largest has {}",
                    layer.name,
                    size(needed),
                    size(memory[0])
                ),
            );
        }
    }
    Ok(())
}

/// The error for a search that found no layout that fits. `closest` is the one that lacks least.
pub fn nothing_fits(context: &PlanningContext, closest: Option<&Candidate>) -> Error {
    let mut message = "the model is too large to train with its activations".to_owned();
    if let Some(candidate) = closest.filter(|candidate| candidate.missing_bytes > 0.0) {
        let Shortfall { device, bytes: missing } = candidate.worst_shortfall;
        let name = context.name(device);
        let DeviceModel { memory, host_memory, .. } = context.devices[device];
        let lack = if candidate.layout.offloads() {
            format!(
                "lacks {} on {name}, which has {} and may offload {}",
                size(missing),
                size(memory),
                ByteSize(host_memory.bytes)
            )
        } else {
            format!("needs {} on {name}, which has {}", size(memory + missing), size(memory))
        };
        message += &format!(
            ": the closest layout, with microbatches of {} and examples of {} tokens, {lack}",
            candidate.layout.micro_batch_size, context.workload.most_tokens
        );
    }
    Error::does_not_fit(message)
}

fn size(bytes: f64) -> ByteSize {
    ByteSize(bytes as u64)
}
