//! Made-up models and hardware, and the checks that every plan must pass.

mod behaviours;
mod cuts;
mod offload;
mod properties;
mod refusals;
mod search;
mod speed_share;

use std::collections::BTreeSet;

use crate::planner::{
    DeviceProfile, Forecast, Hardware, HostMemory, LayerMemory, LayerSize, LinkProfile,
    ParameterSize, PassTime, Pins, Workload, Workspace, plan,
};
use crate::schedule::{Kind, Plan, ScheduleChoice, Work};

const MB: u64 = 1_000_000;
const FAST_LINK: f64 = 1e12;

/// Makes a model of equal layers of a million numbers, which with their gradients and moments take
/// 16 MB. An example keeps 1 MB in each.
pub fn model(layers: usize, batch_size: usize) -> Workload {
    let memory = LayerMemory {
        forward_bytes: 10_000,
        weight_bytes: 4_000,
        scratch_bytes: 2_000,
        ..LayerMemory::default()
    };
    let layer = |index| LayerSize {
        name: format!("layer {index}"),
        parameters: vec![index],
        memory,
        memory_in_pieces: memory,
    };
    let parameter = ParameterSize {
        numbers: 1_000_000,
        working_bytes: 4.0,
        gradient_bytes: 4,
        state_bytes: 8,
        state_bytes_without_barrier: 12,
    };
    Workload {
        layers: (0..layers).map(layer).collect(),
        parameters: vec![parameter; layers],
        batch_size,
        mean_tokens: 100.0,
        most_tokens: 100,
        boundary_bytes: 400,
        f16_cut_bytes: 208,
        f16_cuts: Some(false),
        wire_bytes: 4,
        piece_tokens: usize::MAX,
    }
}

fn tied(mut workload: Workload) -> Workload {
    workload.layers.last_mut().unwrap().parameters = vec![0];
    workload
}

/// Makes devices that are each on a host of their own. At a slowness of 1, an example takes 1 ms in
/// each pass of each layer.
pub fn cluster(workload: &Workload, slowness: &[f64], bytes_per_second: f64) -> Hardware {
    let device = |(host, slowness): (usize, &f64)| DeviceProfile {
        name: format!("gpu {host}"),
        memory_bytes: None,
        layers: vec![
            [PassTime { fixed_seconds: 0.0, token_seconds: 1e-5 * slowness }; 3];
            workload.layers.len()
        ],
        update_seconds: 0.0,
        exchange_seconds: 0.0,
        host,
        host_memory: HostMemory::default(),
    };
    let link = LinkProfile { bytes_per_second, delay_seconds: 0.0 };
    Hardware {
        devices: slowness.iter().enumerate().map(device).collect(),
        links: vec![vec![link; slowness.len()]; slowness.len()],
        margin_exponent: 0.0,
    }
}

pub fn with_memory(mut hardware: Hardware, megabytes: &[u64]) -> Hardware {
    for (device, megabytes) in hardware.devices.iter_mut().zip(megabytes.iter().cycle()) {
        device.memory_bytes = Some(megabytes * MB);
    }
    hardware
}

pub fn free() -> Pins {
    Pins {
        pp: None,
        dp: None,
        micro_batch_size: None,
        schedule: ScheduleChoice::Kind(Kind::Auto),
        barrier: None,
        recompute: None,
        offload: None,
    }
}

pub fn pinned(pp: usize, dp: usize) -> Pins {
    Pins { pp: Some(pp), dp: Some(dp), ..free() }
}

fn of_kind(kind: Kind, pins: Pins) -> Pins {
    Pins { schedule: ScheduleChoice::Kind(kind), ..pins }
}

/// Makes a plan, and checks everything that is promised of any plan.
fn planned(workload: &Workload, hardware: &Hardware, pins: &Pins) -> (Plan, Forecast) {
    let (plan, forecast) = plan(workload, hardware, pins).unwrap();
    check(workload, hardware, pins, &plan, &forecast);
    (plan, forecast)
}

fn check(workload: &Workload, hardware: &Hardware, pins: &Pins, plan: &Plan, forecast: &Forecast) {
    plan.check(workload.layers.len()).unwrap();
    assert_eq!(plan.batch_size(), workload.batch_size);
    let used: BTreeSet<_> = plan.devices.iter().collect();
    assert_eq!(used.len(), plan.devices.len());
    assert_eq!(used.len() + forecast.left_out.len(), hardware.devices.len());
    assert!(forecast.step_seconds > 0.0 && forecast.step_seconds.is_finite());
    let parts = forecast.speed_share.parts().map(|(_, part)| part);
    assert!(parts.iter().all(|&part| part >= 0.0), "{parts:?}");
    assert!((parts.iter().sum::<f64>() - 1.0).abs() < 1e-9, "{parts:?}");

    assert!(pins.dp.is_none_or(|dp| dp == plan.replicas.len()));
    assert!(pins.micro_batch_size.is_none_or(|size| size == plan.micro_batch_size));
    assert!(pins.barrier.is_none_or(|barrier| barrier == plan.barrier));
    for replica in &plan.replicas {
        assert!(pins.pp.is_none_or(|pp| pp == replica.ranks.len()));
        assert!(
            replica
                .stages
                .iter()
                .all(|stage| pins.recompute.is_none_or(|on| on == stage.recompute))
        );
        match &pins.schedule {
            ScheduleChoice::Kind(Kind::Auto) => assert_ne!(replica.kind, "auto"),
            ScheduleChoice::Kind(kind) => {
                assert_eq!(replica.kind, kind.to_string());
                assert_eq!(replica.stages.len(), kind.stages_per_device() * replica.ranks.len());
            }
            ScheduleChoice::Given(_, schedule) => assert_eq!(&replica.schedule, schedule),
        }
    }

    let forecasts = forecast.replicas.iter().flat_map(|replica| &replica.devices);
    for (rank, device) in forecasts.enumerate() {
        let host_memory = hardware.devices[plan.devices[rank]].host_memory;
        assert!(device.offloaded_bytes <= host_memory.bytes);
        assert!(counted_bytes(workload, plan, rank) <= device.peak_bytes + device.offloaded_bytes);
        assert!(
            device.peak_bytes
                <= hardware.devices[plan.devices[rank]].memory_bytes.unwrap_or(u64::MAX)
        );
    }
}

/// Computes a rank's peak memory by following its actions layer by layer, as the executor does.
fn counted_bytes(workload: &Workload, plan: &Plan, rank: usize) -> u64 {
    let mut held = 0;
    for (index, size) in workload.parameters.iter().enumerate() {
        let users = (0..workload.layers.len())
            .filter(|&layer| workload.layers[layer].parameters.contains(&index));
        let holders: BTreeSet<_> = users.flat_map(|layer| plan.holders(layer)).collect();
        if holders.contains(&rank) {
            let state =
                if plan.barrier { size.state_bytes } else { size.state_bytes_without_barrier };
            held += (size.numbers as f64 * size.working_bytes) as u64
                + size.numbers * size.gradient_bytes;
            held += size.numbers * state / holders.len() as u64;
        }
    }
    let (replica, device) = plan.position_of(rank);
    let replica = &plan.replicas[replica.0];
    let mut peak = held;
    for action in replica.schedule.actions(device) {
        let left = replica.examples.saturating_sub(action.microbatch.0 * plan.micro_batch_size);
        let tokens = (left.min(plan.micro_batch_size) * workload.most_tokens) as u64;
        let stage = &replica.stages[action.stage.0];
        let mut layers: Vec<_> = stage.layers.clone().collect();
        if action.work != Work::Forward {
            layers.reverse();
        }
        for index in layers {
            let size = &workload.layers[index];
            let layer = if stage.in_pieces { size.memory_in_pieces } else { size.memory };
            let input = if index == 0 { 0 } else { workload.boundary_bytes };
            let kept = if stage.recompute { input } else { layer.forward_bytes };
            let both = layer.forward_bytes.max(layer.weight_bytes);
            let (before, during, after) = match action.work {
                Work::Forward => (0, layer.forward_bytes, kept),
                Work::Input => (kept, both, layer.weight_bytes),
                Work::Weight => (layer.weight_bytes, layer.weight_bytes, 0),
                Work::Backward => (kept, both, 0),
            };
            held -= before * tokens;
            let running = (during + layer.scratch_bytes) * tokens + layer.workspace.bytes(tokens);
            peak = peak.max(held + running.max(after * tokens));
            held += after * tokens;
        }
    }
    peak
}

fn layers_on(plan: &Plan, device: usize) -> usize {
    let rank = plan.devices.iter().position(|&own| own == device);
    rank.map_or(0, |rank| plan.replicas[plan.position_of(rank).0.0].layers_of(rank).count())
}

fn shares(plan: &Plan) -> Vec<usize> {
    plan.replicas.iter().map(|replica| replica.examples).collect()
}
