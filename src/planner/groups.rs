//! Which devices form which pipelines: likely groupings, and small changes to one.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::job::Job;
use super::span::Span;
use crate::planner::Pins;
use crate::schedule::ScheduleChoice;

/// For each replica, its devices in pipeline order.
pub type Groups = Vec<Vec<usize>>;

/// What the pins, the model and the number of devices allow.
pub struct Bounds {
    /// Devices in a pipeline.
    pub lengths: RangeInclusive<usize>,
    pub replicas: RangeInclusive<usize>,
}

impl Bounds {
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

    fn admit(&self, groups: &Groups) -> bool {
        self.replicas.contains(&groups.len())
            && groups.iter().all(|group| self.lengths.contains(&group.len()))
    }
}

/// Groupings worth a draft, no two the same but for twins.
pub fn proposals(job: &Job, bounds: &Bounds) -> Vec<Groups> {
    let (mut proposals, mut seen) = (Vec::new(), BTreeSet::new());
    for ranking in rankings(job) {
        for replicas in ladder(bounds.replicas.clone()) {
            let most = ranking.len().min(replicas * bounds.lengths.end());
            let mut counts: BTreeSet<_> =
                ladder(replicas * bounds.lengths.start()..=most).collect();
            counts.extend(ladder(1..=most / replicas).map(|length| length * replicas));
            for groups in
                counts.into_iter().flat_map(|count| deals(job, &ranking[..count], replicas))
            {
                if bounds.admit(&groups) && seen.insert(signature(job, &groups)) {
                    proposals.push(groups);
                }
            }
        }
    }
    proposals
}

/// The same for groupings that differ only in twins.
pub fn signature(job: &Job, groups: &Groups) -> Groups {
    groups.iter().map(|group| group.iter().map(|&device| job.twins[device]).collect()).collect()
}

/// Every small number of a range, ever fewer of the large ones, and both its ends.
fn ladder(range: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
    let ends = [*range.start(), *range.end()];
    range.filter(move |&count| ends.contains(&count) || count.ilog2() - count.trailing_zeros() < 3)
}

/// Orders in which to take devices: fastest first, largest first, and nearest to the strongest host.
fn rankings(job: &Job) -> BTreeSet<Vec<usize>> {
    let devices = &job.devices;
    let descending = |key: &dyn Fn(usize) -> [f64; 3]| {
        let mut keyed: Vec<_> = (0..devices.len()).map(|device| (key(device), device)).collect();
        keyed.sort_by(|a, b| b.0.partial_cmp(&a.0).expect("tamed figures are numbers"));
        keyed.into_iter().map(|(_, device)| device).collect::<Vec<_>>()
    };
    let host_speed = |own: usize| -> f64 {
        devices
            .iter()
            .filter(|other| other.host == devices[own].host)
            .map(|other| other.speed)
            .sum()
    };
    let hub = descending(&|own| [host_speed(own), devices[own].speed, 0.0])[0];
    let nearness = |own| -job.sending_seconds(hub, own, 1.0).log2().round();
    BTreeSet::from([
        descending(&|own| [devices[own].speed, devices[own].memory, host_speed(own)]),
        descending(&|own| [devices[own].memory, devices[own].speed, host_speed(own)]),
        descending(&|own| [nearness(own), host_speed(own), devices[own].speed]),
    ])
}

/// Ways to deal devices out to replicas.
fn deals(job: &Job, chosen: &[usize], replicas: usize) -> [Groups; 4] {
    let mut by_host = chosen.to_vec();
    by_host.sort_by_key(|&device| job.devices[device].host);
    let dealt = |replica_of: &dyn Fn(usize) -> usize| {
        let mut groups = vec![Vec::new(); replicas];
        by_host.iter().enumerate().for_each(|(index, &own)| groups[replica_of(index)].push(own));
        groups
    };
    // Each device goes to the replica that has least so far, so lengths may differ.
    let levelled = |worth: &dyn Fn(usize) -> f64| {
        let mut order = chosen.to_vec();
        order.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));
        let mut groups = vec![(0.0_f64, Vec::new()); replicas];
        for own in order {
            let least = groups.iter_mut().min_by(|a, b| a.0.total_cmp(&b.0)).expect("a replica");
            least.0 += worth(own);
            least.1.push(own);
        }
        groups.into_iter().map(|(_, group)| group).collect()
    };
    let deals: [Groups; 4] = [
        // Pipelines inside hosts, or else rings inside hosts.
        dealt(&|index| index * replicas / chosen.len()),
        dealt(&|index| index % replicas),
        levelled(&|own| job.devices[own].speed),
        levelled(&|own| job.devices[own].memory.min(u64::MAX as f64)),
    ];
    deals.map(|mut groups| {
        groups.iter_mut().for_each(|group| line_up(job, group, replicas));
        tidy(job, groups)
    })
}

/// Large devices first, as early stages hold the most microbatches, and each host's together, as a
/// change of host crosses the network. But the last must have room for the head.
fn line_up(job: &Job, group: &mut [usize], replicas: usize) {
    let key = |&own: &usize| {
        let device = &job.devices[own];
        let all = group.iter().map(|&other| &job.devices[other]);
        let on_host = all.filter(|other| other.host == device.host);
        let largest = on_host.map(|other| other.memory as u64).max();
        (Reverse(largest), device.host, Reverse(device.memory as u64), own)
    };
    let keys: BTreeSet<_> = group.iter().map(key).collect();
    group.iter_mut().zip(keys).for_each(|(place, (.., own))| *place = own);

    let head = job.layers() - 1;
    let blocks = job.blocks.iter().filter(|block| block.layers.last() == Some(&head));
    let span = Span::of(job.workload, head..head + 1, false);
    let needed = blocks.map(|block| block.bytes(replicas * block.layers.len(), true)).sum::<f64>()
        + job.most_tokens(1) * span.forward_bytes
        + span.reserve_bytes(job.most_tokens(1));
    if let Some(roomy) = (1..group.len()).rfind(|&place| job.devices[group[place]].memory >= needed)
    {
        group[roomy..].rotate_left(1);
    }
}

/// Rings follow the order of the replicas, so those of one host are made neighbours.
fn tidy(job: &Job, mut groups: Groups) -> Groups {
    groups.retain(|group| !group.is_empty());
    groups.sort_by_key(|group| (job.devices[group[0]].host, job.twins[group[0]], group[0]));
    groups
}

/// Groupings with one device dropped, exchanged for another, added or moved.
pub fn neighbours<'a>(
    job: &'a Job,
    bounds: &'a Bounds,
    groups: &'a Groups,
) -> impl Iterator<Item = Groups> + 'a {
    let without = |device: usize| {
        let mut groups = groups.clone();
        groups.iter_mut().for_each(|group| group.retain(|&own| own != device));
        groups
    };
    let used = || groups.iter().flatten().copied();
    let exchanges = used().flat_map(move |one| {
        let others =
            (0..job.devices.len()).filter(move |&other| job.twins[other] != job.twins[one]);
        others.map(move |other| {
            let exchanged = |&own: &usize| match own {
                _ if own == one => other,
                _ if own == other => one,
                _ => own,
            };
            groups.iter().map(|group| group.iter().map(exchanged).collect()).collect()
        })
    });
    let moves = (0..job.devices.len()).flat_map(move |device| {
        (0..=groups.len()).map(move |replica| {
            let mut groups = without(device);
            groups.push(Vec::new());
            groups[replica].push(device);
            groups
        })
    });
    let changes = used().map(without).chain(exchanges).chain(moves);
    changes.map(|groups| tidy(job, groups)).filter(|groups| bounds.admit(groups))
}

/// A first, hopeful look at a grouping.
pub struct Glance {
    /// The least that any replica has left when it holds the parameters and nothing else.
    pub spare_bytes: f64,
    /// With every device always busy, or else every link.
    pub seconds: f64,
}

pub fn glance(job: &Job, groups: &Groups) -> Glance {
    let replicas = groups.len();
    let parameters: f64 = job.blocks.iter().map(|block| block.bytes(replicas, true)).sum();
    let memory = |group: &Vec<usize>| group.iter().map(|&own| job.devices[own].memory).sum::<f64>();
    let speed: f64 = groups.iter().flatten().map(|&own| job.devices[own].speed).sum();
    let computing = job.workload.batch_size as f64 / speed;

    let synced = job.blocks.iter().map(|block| job.reduced_bytes(block) + block.gathered_bytes);
    let synced = synced.sum::<f64>() * (replicas - 1) as f64 / replicas as f64;
    let parcels = job.parcel_bytes(job.workload.batch_size / replicas);
    let (mut syncing, mut passing) = (0.0_f64, 0.0_f64);
    for (group, next) in groups.iter().zip(groups.iter().cycle().skip(1)) {
        for (place, &own) in group.iter().enumerate() {
            let peer = next[place * next.len() / group.len()];
            syncing = syncing.max(job.sending_seconds(own, peer, synced / group.len() as f64));
            let after = group[(place + 1).min(group.len() - 1)];
            passing = passing.max(job.sending_seconds(own, after, parcels));
        }
    }
    Glance {
        spare_bytes: groups.iter().map(memory).fold(f64::INFINITY, f64::min) - parameters,
        seconds: computing.max(passing) + syncing,
    }
}
