//! Random changes to a grouping, of single devices, of whole hosts and of replicas.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::context::PlanningContext;
use super::grouping::{Grouping, Merit, PipelineOrder, by_host};

/// Changes a grouping of some of the first `offered` devices. The result may have empty replicas.
pub fn change(
    context: &PlanningContext,
    offered: usize,
    groups: &mut Grouping,
    rng: &mut impl Rng,
) {
    context.spend_effort(10 + offered / 4 + 4 * groups.len());
    let mut editor = GroupingEditor { context, offered, groups, rng };
    match editor.rng.random_range(0..20) {
        0..6 => editor.exchange_devices(),
        6..10 => editor.move_device(),
        10..12 => editor.drop_device(),
        12..14 => editor.exchange_hosts(),
        14 => editor.move_host(),
        15 => editor.drop_host(),
        16 => editor.reorder(),
        17 => editor.add_replica(),
        18 => editor.split_replica(),
        _ => editor.dissolve_replica(),
    }
}

struct GroupingEditor<'a, R> {
    context: &'a PlanningContext<'a>,
    offered: usize,
    groups: &'a mut Grouping,
    rng: &'a mut R,
}

impl<R: Rng> GroupingEditor<'_, R> {
    fn any_replica(&mut self) -> usize {
        self.rng.random_range(0..self.groups.len())
    }

    fn used_device(&mut self, replica: usize) -> usize {
        *self.groups[replica].choose(self.rng).expect("a replica has a device")
    }

    /// Draws a device that might do well in a replica: the newest on offer, which no layout has
    /// tried yet, one of the replica's own or of its hosts, or the better of any two.
    fn device_for(&mut self, replica: usize) -> usize {
        match self.rng.random_range(0..6) {
            0 => self.offered - 1,
            1 => self.used_device(replica),
            2 => {
                let member = self.used_device(replica);
                *self.host_of(member).choose(self.rng).expect("a device is on its own host")
            }
            3 => self.rng.random_range(0..self.offered),
            _ => {
                let merit = Merit::draw(self.rng);
                let drawn = [(); 2].map(|()| self.rng.random_range(0..self.offered));
                let [one, other] = drawn.map(|device| merit.of(&self.context.devices[device]));
                drawn[usize::from(other > one)]
            }
        }
    }

    /// The devices of a device's host, with the best first.
    fn host_of(&mut self, device: usize) -> Vec<usize> {
        let devices = &self.context.devices;
        let merit = Merit::draw(self.rng);
        let mut all: Vec<_> = (0..self.offered)
            .filter(|&other| devices[other].host == devices[device].host)
            .collect();
        all.sort_by(|&a, &b| merit.of(&devices[b]).total_cmp(&merit.of(&devices[a])));
        all
    }

    fn remove(&mut self, devices: &[usize]) {
        self.groups.iter_mut().for_each(|group| group.retain(|own| !devices.contains(own)));
    }

    /// Puts devices of one host into a replica: beside others of their host if it has any, and
    /// else between two hosts.
    fn insert(&mut self, replica: usize, devices: &[usize]) {
        let group = &mut self.groups[replica];
        let host = |position: usize| group.get(position).map(|&own| self.context.devices[own].host);
        let own = Some(self.context.devices[devices[0]].host);
        let sides = |gap: usize| [host(gap.wrapping_sub(1)), host(gap)];
        let mut gaps: Vec<_> = (0..=group.len()).filter(|&gap| sides(gap).contains(&own)).collect();
        if gaps.is_empty() {
            gaps.extend((0..=group.len()).filter(|&gap| sides(gap)[0] != sides(gap)[1]));
        }
        let gap = gaps.choose(self.rng).copied().unwrap_or(0);
        group.splice(gap..gap, devices.iter().copied());
    }

    fn order(&mut self, replica: usize) {
        let replicas = self.groups.len();
        PipelineOrder::draw(self.rng).apply(self.context, &mut self.groups[replica], replicas);
    }

    /// A new member often suits another position in the pipeline than the one that it took.
    fn perhaps_order(&mut self, replica: usize) {
        if self.rng.random_ratio(1, 3) {
            self.order(replica);
        }
    }

    fn swap(&mut self, one: usize, other: usize) {
        for device in self.groups.iter_mut().flatten() {
            if *device == one {
                *device = other;
            } else if *device == other {
                *device = one;
            }
        }
    }

    fn exchange_devices(&mut self) {
        let replica = self.any_replica();
        let one = self.used_device(replica);
        let other = self.device_for(replica);
        self.swap(one, other);
        self.perhaps_order(replica);
    }

    fn exchange_hosts(&mut self) {
        let replica = self.any_replica();
        let pair = [self.used_device(replica), self.device_for(replica)];
        let [ones, others] = pair.map(|device| self.host_of(device));
        for (one, other) in ones.into_iter().zip(others) {
            self.swap(one, other);
        }
        self.perhaps_order(replica);
    }

    fn move_device(&mut self) {
        let replica = self.any_replica();
        let device = self.device_for(replica);
        self.remove(&[device]);
        self.insert(replica, &[device]);
    }

    fn move_host(&mut self) {
        let replica = self.any_replica();
        let device = self.device_for(replica);
        let mut devices = self.host_of(device);
        devices.truncate(self.rng.random_range(1..=2 * devices.len()));
        self.remove(&devices);
        self.insert(replica, &devices);
        self.perhaps_order(replica);
    }

    fn drop_device(&mut self) {
        let replica = self.any_replica();
        let device = self.used_device(replica);
        self.remove(&[device]);
    }

    fn drop_host(&mut self) {
        let replica = self.any_replica();
        let device = self.used_device(replica);
        let devices = self.host_of(device);
        self.remove(&devices);
    }

    /// Orders a pipeline by a rule, or turns a part of it round.
    fn reorder(&mut self) {
        let replica = self.any_replica();
        if self.rng.random() {
            return self.order(replica);
        }
        let group = &mut self.groups[replica];
        let [one, other] = [(); 2].map(|()| self.rng.random_range(0..group.len()));
        group[one.min(other)..=one.max(other)].reverse();
    }

    /// Makes a replica of the best idle devices, about as long as some other.
    fn add_replica(&mut self) {
        let mut is_idle = vec![true; self.offered];
        self.groups.iter().flatten().for_each(|&device| is_idle[device] = false);
        let merit = Merit::draw(self.rng);
        let worth = |device: usize| merit.of(&self.context.devices[device]);
        let mut idle: Vec<_> = (0..self.offered).filter(|&device| is_idle[device]).collect();
        self.context.spend_effort(6 * idle.len());
        idle.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));
        if self.rng.random() {
            let mut hosts = by_host(self.context, idle);
            let host_worth = |host: &[usize]| host.iter().map(|&own| worth(own)).sum::<f64>();
            hosts.sort_by(|a, b| host_worth(b).total_cmp(&host_worth(a)));
            idle = hosts.concat();
        }
        let like = self.any_replica();
        idle.truncate((self.groups[like].len() + self.rng.random_range(0..3)).max(2) - 1);
        self.groups.push(idle);
        self.order(self.groups.len() - 1);
    }

    fn split_replica(&mut self) {
        let replica = self.any_replica();
        let at = self.rng.random_range(0..self.groups[replica].len());
        let rest = self.groups[replica].split_off(at);
        self.groups.push(rest);
    }

    /// Ends a replica. Each of its hosts joins another replica, or is left out.
    fn dissolve_replica(&mut self) {
        let replica = self.any_replica();
        let devices = self.groups.swap_remove(replica);
        if self.groups.is_empty() || self.rng.random_ratio(1, 3) {
            return;
        }
        for host in by_host(self.context, devices) {
            let replica = self.any_replica();
            self.insert(replica, &host);
        }
    }
}
