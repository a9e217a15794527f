//! Which devices form which pipelines: likely groupings, and small changes to one.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::activations::{ActivationMemory, ActivationMode};
use super::context::PlanningContext;
use super::offload::OFFLOAD_PENALTY;
use super::parameters::ParameterBlock;
use crate::planner::Pins;
use crate::schedule::ScheduleChoice;

/// For each replica, its devices in pipeline order.
pub type Grouping = Vec<Vec<usize>>;

/// What the pins, the model and the number of devices allow.
pub struct GroupingBounds {
    /// The numbers of devices that a pipeline may have.
    pub lengths: RangeInclusive<usize>,
    pub replicas: RangeInclusive<usize>,
}

impl GroupingBounds {
    /// The pins must have passed `check_feasible` as far as counts go.
    pub fn new(pins: &Pins, devices: usize, layers: usize, batch: usize) -> Self {
        let lengths = match (&pins.schedule, pins.pp) {
            (ScheduleChoice::Given(_, schedule), _) => schedule.devices()..=schedule.devices(),
            (_, Some(pp)) => pp..=pp,
            (ScheduleChoice::Kind(kind), None) => {
                1..=devices.min(layers / kind.stages_per_device())
            }
        };
        let most = (devices / lengths.start()).min(batch);
        Self { lengths, replicas: pins.dp.map_or(1..=most, |dp| dp..=dp) }
    }

    fn admit(&self, groups: &Grouping) -> bool {
        self.replicas.contains(&groups.len())
            && groups.iter().all(|group| self.lengths.contains(&group.len()))
    }
}

/// Returns the groupings that are worth a closer look. No two differ only in interchangeable
/// devices.
pub fn proposals(context: &PlanningContext, bounds: &GroupingBounds) -> Vec<Grouping> {
    let mut proposals = Vec::new();
    let mut seen = BTreeSet::new();
    for ranking in rankings(context) {
        for replicas in thinned(bounds.replicas.clone()) {
            let most = ranking.len().min(replicas * bounds.lengths.end());
            let mut counts: BTreeSet<_> =
                thinned(replicas * bounds.lengths.start()..=most).collect();
            counts.extend(thinned(1..=most / replicas).map(|length| length * replicas));
            for groups in counts
                .into_iter()
                .flat_map(|count| distributions(context, &ranking[..count], replicas))
            {
                if bounds.admit(&groups) && seen.insert(signature(context, &groups)) {
                    proposals.push(groups);
                }
            }
        }
    }
    proposals
}

/// Returns a key that is the same for groupings that differ only in interchangeable devices.
pub fn signature(context: &PlanningContext, groups: &Grouping) -> Grouping {
    groups
        .iter()
        .map(|group| group.iter().map(|&device| context.first_equivalent[device]).collect())
        .collect()
}

/// Yields every small number of a range, ever fewer of the large ones, and both its ends.
fn thinned(range: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
    let ends = [*range.start(), *range.end()];
    range.filter(move |&count| ends.contains(&count) || count.ilog2() - count.trailing_zeros() < 3)
}

/// Returns the orders in which to take devices: fastest first, largest first, and nearest to the
/// fastest host first.
fn rankings(context: &PlanningContext) -> BTreeSet<Vec<usize>> {
    let devices = &context.devices;
    let descending = |key: &dyn Fn(usize) -> [f64; 3]| {
        let mut keyed: Vec<_> = (0..devices.len()).map(|device| (key(device), device)).collect();
        keyed.sort_by(|a, b| b.0.partial_cmp(&a.0).expect("clamped values are numbers"));
        keyed.into_iter().map(|(_, device)| device).collect::<Vec<_>>()
    };
    let host_speed = |device: usize| -> f64 {
        devices
            .iter()
            .filter(|other| other.host == devices[device].host)
            .map(|other| other.speed)
            .sum()
    };
    let hub = descending(&|device| [host_speed(device), devices[device].speed, 0.0])[0];
    let nearness = |device| -context.sending_seconds(hub, device, 1.0).log2().round();
    BTreeSet::from([
        descending(&|device| [devices[device].speed, devices[device].memory, host_speed(device)]),
        descending(&|device| [devices[device].memory, devices[device].speed, host_speed(device)]),
        descending(&|device| [nearness(device), host_speed(device), devices[device].speed]),
    ])
}

/// Returns several ways to distribute the chosen devices among the replicas.
fn distributions(context: &PlanningContext, chosen: &[usize], replicas: usize) -> [Grouping; 4] {
    let mut by_host = chosen.to_vec();
    by_host.sort_by_key(|&device| context.devices[device].host);
    let by_rule = |replica_of: &dyn Fn(usize) -> usize| {
        let mut groups = vec![Vec::new(); replicas];
        for (index, &device) in by_host.iter().enumerate() {
            groups[replica_of(index)].push(device);
        }
        groups
    };
    // Each device goes to the replica that has least so far, so lengths may differ.
    let balanced = |worth: &dyn Fn(usize) -> f64| {
        let mut order = chosen.to_vec();
        order.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));
        let mut groups = vec![(0.0_f64, Vec::new()); replicas];
        for device in order {
            let least = groups.iter_mut().min_by(|a, b| a.0.total_cmp(&b.0)).expect("a replica");
            least.0 += worth(device);
            least.1.push(device);
        }
        groups.into_iter().map(|(_, group)| group).collect()
    };
    let distributions: [Grouping; 4] = [
        // The first keeps pipelines inside hosts, and the second keeps rings inside hosts.
        by_rule(&|index| index * replicas / chosen.len()),
        by_rule(&|index| index % replicas),
        balanced(&|device| context.devices[device].speed),
        balanced(&|device| context.devices[device].memory.min(u64::MAX as f64)),
    ];
    distributions.map(|mut groups| {
        groups.iter_mut().for_each(|group| order_pipeline(context, group, replicas));
        sorted_by_host(context, groups)
    })
}

/// Puts a pipeline's devices in order. Large ones come first, because early stages hold the most
/// microbatches. A host's devices stay together, because a change of host crosses the network. The
/// last device must have room for the head, though.
fn order_pipeline(context: &PlanningContext, group: &mut [usize], replicas: usize) {
    let key = |&index: &usize| {
        let device = &context.devices[index];
        let all = group.iter().map(|&other| &context.devices[other]);
        let on_host = all.filter(|other| other.host == device.host);
        let largest = on_host.map(|other| other.memory as u64).max();
        (Reverse(largest), device.host, Reverse(device.memory as u64), index)
    };
    let keys: BTreeSet<_> = group.iter().map(key).collect();
    for (place, (.., device)) in group.iter_mut().zip(keys) {
        *place = device;
    }

    let head = context.layers() - 1;
    let blocks = context.blocks.iter().filter(|block| block.layers.last() == Some(&head));
    let activations =
        ActivationMemory::of(context.workload, head..head + 1, ActivationMode::default());
    let needed = blocks.map(|block| block.bytes(replicas * block.layers.len(), true)).sum::<f64>()
        + context.most_tokens(1) * activations.forward_bytes
        + activations.reserve_bytes(context.most_tokens(1));
    if let Some(large_enough) =
        (1..group.len()).rfind(|&place| context.devices[group[place]].memory >= needed)
    {
        group[large_enough..].rotate_left(1);
    }
}

/// Drops empty replicas and sorts the rest. Rings follow the order of the replicas, so those of one
/// host are made neighbours.
fn sorted_by_host(context: &PlanningContext, mut groups: Grouping) -> Grouping {
    groups.retain(|group| !group.is_empty());
    groups.sort_by_key(|group| {
        (context.devices[group[0]].host, context.first_equivalent[group[0]], group[0])
    });
    groups
}

/// Yields the groupings with one device dropped, exchanged for another, added or moved.
pub fn neighbours<'a>(
    context: &'a PlanningContext,
    bounds: &'a GroupingBounds,
    groups: &'a Grouping,
) -> impl Iterator<Item = Grouping> + 'a {
    let without = |device: usize| {
        let mut groups = groups.clone();
        groups.iter_mut().for_each(|group| group.retain(|&other| other != device));
        groups
    };
    let used = || groups.iter().flatten().copied();
    let exchanges = used().flat_map(move |one| {
        let others = (0..context.devices.len())
            .filter(move |&other| context.first_equivalent[other] != context.first_equivalent[one]);
        others.map(move |other| {
            let exchanged = |&device: &usize| match device {
                _ if device == one => other,
                _ if device == other => one,
                _ => device,
            };
            groups.iter().map(|group| group.iter().map(exchanged).collect()).collect()
        })
    });
    let moves = (0..context.devices.len()).flat_map(move |device| {
        (0..=groups.len()).map(move |replica| {
            let mut groups = without(device);
            groups.push(Vec::new());
            groups[replica].push(device);
            groups
        })
    });
    let changes = used().map(without).chain(exchanges).chain(moves);
    changes.map(|groups| sorted_by_host(context, groups)).filter(|groups| bounds.admit(groups))
}

/// An optimistic estimate for a grouping, which is cheap enough to make for all of them.
pub struct RoughEstimate {
    /// The least memory that any replica has left when it holds the parameters and nothing else.
    pub spare_bytes: f64,
    /// The time of a step if the devices never wait, or the links if those are slower.
    pub seconds: f64,
}

pub fn rough_estimate(context: &PlanningContext, pins: &Pins, groups: &Grouping) -> RoughEstimate {
    let replicas = groups.len();
    let parameters: f64 = context.blocks.iter().map(|block| block.bytes(replicas, true)).sum();
    let memory = |group: &Vec<usize>| {
        group.iter().map(|&device| context.devices[device].memory).sum::<f64>()
    };
    let speed: f64 = groups.iter().flatten().map(|&device| context.devices[device].speed).sum();
    let computing = context.workload.batch_size as f64 / speed;

    let synced =
        context.blocks.iter().map(|block| context.reduced_bytes(block) + block.gathered_bytes);
    let synced = synced.sum::<f64>() * (replicas - 1) as f64 / replicas as f64;
    let activation_bytes = context.activation_bytes(context.workload.batch_size / replicas);
    let mut syncing = 0.0_f64;
    let mut passing = 0.0_f64;
    for (group, next) in groups.iter().zip(groups.iter().cycle().skip(1)) {
        for (place, &device) in group.iter().enumerate() {
            let peer = next[place * next.len() / group.len()];
            syncing =
                syncing.max(context.sending_seconds(device, peer, synced / group.len() as f64));
            let after = group[(place + 1).min(group.len() - 1)];
            passing = passing.max(context.sending_seconds(device, after, activation_bytes));
        }
    }
    let seconds = computing.max(passing) + syncing;
    let spare_bytes = groups.iter().map(memory).fold(f64::INFINITY, f64::min) - parameters;
    if spare_bytes >= 0.0 || pins.offload == Some(false) {
        return RoughEstimate { spare_bytes, seconds };
    }
    let of_block =
        |block: &ParameterBlock| block.frozen_bytes + block.owned_state_bytes(replicas, true);
    let movable: f64 = context.blocks.iter().map(of_block).sum();
    let with_hosts = |group: &Vec<usize>| {
        let hosts = group.iter().map(|&device| context.devices[device].host_memory.bytes as f64);
        memory(group) + hosts.sum::<f64>().min(movable)
    };
    RoughEstimate {
        spare_bytes: groups.iter().map(with_hosts).fold(f64::INFINITY, f64::min) - parameters,
        seconds: OFFLOAD_PENALTY * seconds,
    }
}
