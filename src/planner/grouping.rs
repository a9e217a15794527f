//! Which devices form which pipelines, and how a likely grouping is drawn from an offer.

use std::ops::RangeInclusive;

use itertools::Itertools;
use rand::Rng;
use rand::seq::IndexedRandom;

use super::activations::{ActivationMemory, ActivationMode};
use super::context::{DeviceModel, PlanningContext};
use crate::planner::Pins;
use crate::schedule::{MAX_DEVICES_TIMES_MICROBATCHES, ScheduleChoice};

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

    pub fn admit(&self, groups: &Grouping) -> bool {
        self.replicas.contains(&groups.len())
            && groups.iter().all(|group| self.lengths.contains(&group.len()))
    }
}

/// The smallest microbatch with which a grouping's schedules can take the whole batch.
pub fn least_micro_batch_size(pins: &Pins, batch: usize, groups: &Grouping) -> usize {
    let longest = groups.iter().map(Vec::len).max().unwrap_or(1);
    batch.div_ceil(match &pins.schedule {
        ScheduleChoice::Given(_, schedule) => groups.len() * schedule.microbatches(),
        ScheduleChoice::Kind(_) => MAX_DEVICES_TIMES_MICROBATCHES / longest,
    })
}

/// What makes a device good to have.
#[derive(Clone, Copy)]
pub enum Merit {
    Speed,
    Memory,
    Both,
}

impl Merit {
    pub fn draw(rng: &mut impl Rng) -> Self {
        *[Self::Speed, Self::Both, Self::Both, Self::Memory].choose(rng).expect("a merit")
    }

    pub fn of(self, device: &DeviceModel) -> f64 {
        match self {
            Self::Speed => device.speed,
            Self::Memory => finite_memory(device),
            Self::Both => (device.speed * finite_memory(device)).sqrt(),
        }
    }
}

fn finite_memory(device: &DeviceModel) -> f64 {
    device.memory.min(u64::MAX as f64)
}

/// How many devices a grouping has, and in how many replicas.
#[derive(Clone, Copy)]
pub struct Shape {
    pub devices: usize,
    pub replicas: usize,
}

impl Shape {
    /// Draws a shape of any size, or one `near` another.
    pub fn draw(
        bounds: &GroupingBounds,
        offered: usize,
        near: Option<Self>,
        rng: &mut impl Rng,
    ) -> Self {
        let (replicas, length) = match near {
            Some(Self { devices, replicas }) => {
                let length = devices as f64 / replicas as f64;
                let replicas = replicas as f64 * rng.random_range(0.6..1.6);
                (replicas.round() as usize, length * rng.random_range(0.7..1.4))
            }
            None => {
                let length = any_magnitude(*bounds.lengths.end(), rng);
                let most = offered / length;
                (if rng.random() { most } else { any_magnitude(most.max(1), rng) }, length as f64)
            }
        };
        let replicas = replicas.clamp(*bounds.replicas.start(), *bounds.replicas.end());
        let length = if rng.random() { length.round() } else { length };
        let wanted =
            if rng.random_ratio(1, 6) { offered } else { (replicas as f64 * length) as usize };
        let most = offered.min(replicas * bounds.lengths.end());
        Self { devices: wanted.clamp(replicas * bounds.lengths.start(), most), replicas }
    }
}

/// Draws a number from 1 to `most`, each power of two as often as another.
fn any_magnitude(most: usize, rng: &mut impl Rng) -> usize {
    let least = 1 << rng.random_range(0..=most.ilog2());
    rng.random_range(least..=most.min(2 * least - 1))
}

/// Draws a grouping of the best devices among the first `offered`. What counts as best, and how
/// they are dealt to the replicas, is left to chance.
pub fn draw_grouping(
    context: &PlanningContext,
    offered: usize,
    shape: Shape,
    rng: &mut impl Rng,
) -> Grouping {
    context.spend_effort(30 + 12 * offered);
    let merit = Merit::draw(rng);
    let mut chosen = ranking(context, offered, merit, rng);
    chosen.truncate(shape.devices);
    let mut groups = deal(context, chosen, shape.replicas, merit, rng);
    let order = PipelineOrder::draw(rng);
    groups.iter_mut().for_each(|group| order.apply(context, group, shape.replicas));
    groups
}

/// Ranks devices one by one, or host by host with each host's best few. It may put the hosts that
/// are near some device first.
fn ranking(
    context: &PlanningContext,
    offered: usize,
    merit: Merit,
    rng: &mut impl Rng,
) -> Vec<usize> {
    let worth = |device: usize| merit.of(&context.devices[device]);
    let mut devices: Vec<_> = (0..offered).collect();
    devices.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));
    let hub = if rng.random() { devices[0] } else { rng.random_range(0..offered) };
    if rng.random_ratio(3, 4) {
        let taken = *[1, 2, 3, 4, usize::MAX, usize::MAX].choose(rng).expect("a count");
        let mut hosts = by_host(context, devices);
        let host_worth =
            |host: &[usize]| host.iter().take(taken).map(|&own| worth(own)).sum::<f64>();
        hosts.sort_by(|a, b| host_worth(b).total_cmp(&host_worth(a)));
        let best = hosts.iter().flat_map(|host| host.iter().take(taken));
        devices =
            best.chain(hosts.iter().flat_map(|host| host.iter().skip(taken))).copied().collect();
    }
    if rng.random_ratio(1, 4) {
        // Links of about one rate have the same exponent.
        let distance = |device| context.sending_seconds(hub, device, 1.0).to_bits() >> 52;
        devices.sort_by_key(|&device| distance(device));
    }
    devices
}

/// Gathers devices by their hosts, and keeps the order within each.
pub fn by_host(context: &PlanningContext, mut devices: Vec<usize>) -> Vec<Vec<usize>> {
    let host = |&device: &usize| context.devices[device].host;
    devices.sort_by_key(host);
    devices.chunk_by(|a, b| host(a) == host(b)).map(<[usize]>::to_vec).collect()
}

/// Deals the chosen devices to the replicas.
fn deal(
    context: &PlanningContext,
    chosen: Vec<usize>,
    replicas: usize,
    merit: Merit,
    rng: &mut impl Rng,
) -> Grouping {
    let count = chosen.len();
    let hosts = by_host(context, chosen);
    let by_rule = |replica_of: &dyn Fn(usize) -> usize| {
        let mut groups = vec![Vec::new(); replicas];
        for (index, &device) in hosts.iter().flatten().enumerate() {
            groups[replica_of(index)].push(device);
        }
        groups
    };
    // Each lot goes to the replica that has least so far, so lengths may differ.
    let balanced = |mut lots: Vec<&[usize]>| {
        context.spend_effort(lots.len() * replicas / 8);
        let worth =
            |lot: &[usize]| lot.iter().map(|&own| merit.of(&context.devices[own])).sum::<f64>();
        lots.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
        let mut groups = vec![(0.0_f64, Vec::new()); replicas];
        for lot in lots {
            let least = groups.iter_mut().min_by(|a, b| a.0.total_cmp(&b.0)).expect("a replica");
            least.0 += worth(lot);
            least.1.extend(lot);
        }
        groups.into_iter().map(|(_, group)| group).collect()
    };
    match rng.random_range(0..5) {
        // The first keeps pipelines inside hosts, and the second keeps rings inside hosts.
        0 => by_rule(&|index| index * replicas / count),
        1 => by_rule(&|index| index % replicas),
        2 | 3 if hosts.len() >= replicas => balanced(hosts.iter().map(Vec::as_slice).collect()),
        _ => balanced(hosts.iter().flat_map(|host| host.chunks(1)).collect()),
    }
}

/// Which devices come first in a pipeline. Early stages hold the most microbatches.
#[derive(Clone, Copy)]
pub enum PipelineOrder {
    Largest,
    /// A slow device has few layers, so its memory lasts for more microbatches.
    MostMemoryForSpeed,
}

impl PipelineOrder {
    pub fn draw(rng: &mut impl Rng) -> Self {
        if rng.random_ratio(1, 3) { Self::Largest } else { Self::MostMemoryForSpeed }
    }

    /// A host's devices stay together, because a change of host crosses the network. The last
    /// device must have room for the head, though.
    pub fn apply(self, context: &PlanningContext, group: &mut Vec<usize>, replicas: usize) {
        if group.len() < 2 {
            return;
        }
        context.spend_effort(8 * group.len());
        let key = |devices: &[usize]| {
            let memory = devices.iter().map(|&own| finite_memory(&context.devices[own]));
            match self {
                Self::Largest => memory.fold(0.0, f64::max),
                Self::MostMemoryForSpeed => memory.sum::<f64>() / context.summed_speed(devices),
            }
        };
        group.sort_by(|&a, &b| key(&[b]).total_cmp(&key(&[a])).then(a.cmp(&b)));
        let hosts = by_host(context, std::mem::take(group)).into_iter();
        group.extend(hosts.sorted_by(|a, b| key(b).total_cmp(&key(a))).flatten());

        let head = context.layers() - 1;
        // Blocks are in the order of their first layers, and only the embedding's is tied to the head.
        let ends = context.blocks.iter().take(2).chain(context.blocks.iter().skip(2).next_back());
        let blocks = ends.filter(|block| block.layers.last() == Some(&head));
        let activations =
            ActivationMemory::of(context.workload, head..head + 1, ActivationMode::default());
        let needed =
            blocks.map(|block| block.bytes(replicas * block.layers.len(), true)).sum::<f64>()
                + context.most_tokens(1) * activations.forward_bytes
                + activations.reserve_bytes(context.most_tokens(1));
        if let Some(large_enough) =
            (1..group.len()).rfind(|&position| context.devices[group[position]].memory >= needed)
        {
            group[large_enough..].rotate_left(1);
        }
    }
}

/// Drops empty replicas and sorts the rest. Rings follow the order of the replicas, so those of one
/// host are made neighbours.
pub fn in_ring_order(context: &PlanningContext, mut groups: Grouping) -> Grouping {
    groups.retain(|group| !group.is_empty());
    groups.sort_by_key(|group| (context.devices[group[0]].host, group[0]));
    groups
}
