//! How the hosts and workers of one machine share its GPUs and their memory.

use super::offer::{Offer, Slot};
use crate::gpu::{DeviceKind, usable};
use crate::planner::HostMemory;

/// The memory that each slot of `offers` may take, in their order. Workers on one device share it equally.
pub fn memory_shares(offers: &[&Offer]) -> Vec<Option<u64>> {
    let slots =
        offers.iter().flat_map(|offer| offer.slots.iter().map(|slot| (&offer.machine, slot)));
    let mut shares = Vec::new();
    for (machine, slot) in slots.clone() {
        let sharers = slots.clone().filter(|(other_machine, other)| {
            *other_machine == machine && other.device.is_same_as(&slot.device)
        });
        // A host that joins later finds less free, because this job's own workers hold some.
        let budget = sharers.clone().filter_map(|(_, other)| other.device.budget()).max();
        let share = budget.map(|bytes| bytes / sharers.count() as u64);
        // Its own control group may allow less than the others'.
        let own_limit = slot.device.memory_bytes.map_or(u64::MAX, usable);
        shares.push(slot.memory_bytes.or(share.map(|bytes| bytes.min(own_limit))));
    }
    shares
}

/// The part of its machine's memory that each slot of `offers` may offload to, in their order.
/// Drivers limit what all of a machine's cards pin together, so its workers share that equally.
pub fn host_memory_shares(offers: &[&Offer]) -> Vec<HostMemory> {
    let mut shares = Vec::new();
    for offer in offers {
        let on_machine = offers.iter().filter(|other| other.machine == offer.machine);
        let workers: usize = on_machine.map(|other| other.slots.len()).sum();
        for Slot { device, .. } in &offer.slots {
            let limit = offer.machine.memory_bytes.into_iter().chain(device.pinnable_bytes).min();
            shares.push(HostMemory {
                bytes: limit.map_or(0, usable) / workers as u64,
                holds_device: device.kind != DeviceKind::Discrete,
                ..HostMemory::default()
            });
        }
    }
    shares
}

/// Gives each slot that several tasks of one machine offer to just one of them. A task that gets
/// none shares the least used of its own, since the launcher has started it to work.
pub fn share_out(offers: &mut [&mut Offer]) {
    let all: Vec<_> = (0..offers.len())
        .flat_map(|task| (0..offers[task].slots.len()).map(move |slot| TaskSlot { task, slot }))
        .collect();
    let are_same = |a: TaskSlot, b: TaskSlot| a.is_same_as(b, offers);
    let load = |kept: &[TaskSlot], task| kept.iter().filter(|own| own.task == task).count();

    let mut kept: Vec<TaskSlot> = Vec::new();
    for &slot in &all {
        if !kept.iter().any(|&taken| are_same(slot, taken)) {
            let rivals = all.iter().filter(|&&other| are_same(slot, other));
            let winner =
                rivals.min_by_key(|own| (load(&kept, own.task), offers[own.task].slots.len()));
            kept.extend(winner);
        }
    }
    for task in 0..offers.len() {
        if load(&kept, task) == 0 {
            let users =
                |slot: &&TaskSlot| kept.iter().filter(|&&taken| are_same(**slot, taken)).count();
            let least_used = all.iter().filter(|own| own.task == task).min_by_key(users);
            kept.extend(least_used);
        }
    }
    for (task, offer) in offers.iter_mut().enumerate() {
        let numbered = std::mem::take(&mut offer.slots).into_iter().enumerate();
        let own = numbered.filter(|&(slot, _)| kept.contains(&TaskSlot { task, slot }));
        offer.slots = own.map(|(_, slot)| slot).collect();
    }
}

/// One slot of one task's offer, both by their index.
#[derive(Clone, Copy, PartialEq)]
struct TaskSlot {
    task: usize,
    slot: usize,
}

impl TaskSlot {
    /// Whether both mean the same worker on the same device. A device that a task names twice has
    /// two slots, and its second matches only another task's second.
    fn is_same_as(self, other: Self, offers: &[&mut Offer]) -> bool {
        let device = |own: Self| &offers[own.task].slots[own.slot].device;
        let earlier_repeats = |own: Self| {
            let earlier = &offers[own.task].slots[..own.slot];
            earlier.iter().filter(|slot| slot.device.is_same_as(device(own))).count()
        };
        offers[self.task].machine == offers[other.task].machine
            && device(self).is_same_as(device(other))
            && earlier_repeats(self) == earlier_repeats(other)
    }
}

#[cfg(test)]
mod tests {
    use super::super::offer::{Machine, Slot};
    use super::*;
    use crate::gpu::{DeviceInfo, vendor};

    const GIB: u64 = 1 << 30;

    /// An offer of cards of 20 GiB on these buses.
    fn offer(machine_name: &str, buses: &[usize]) -> Offer {
        let card = |bus| DeviceInfo {
            bus: format!("0000:{bus:02x}:00.0"),
            memory_bytes: Some(20 * GIB),
            ..DeviceInfo::made_up(bus, vendor::NVIDIA)
        };
        let mut machine = Machine::own().clone();
        machine.name = machine_name.into();
        let slots = buses.iter().map(|&bus| Slot { device: card(bus), memory_bytes: None });
        Offer { machine, slots: slots.collect() }
    }

    #[test]
    fn workers_on_one_card_share_what_was_free_before_the_job() {
        let mut first = offer("a", &[1, 1, 2]);
        for slot in &mut first.slots[..2] {
            slot.device.free_bytes = Some(10 * GIB);
        }
        let mut latecomer = offer("a", &[1]);
        latecomer.slots[0].device.free_bytes = Some(GIB);
        latecomer.machine.memory_bytes = Some(8 * GIB);
        let mut elsewhere = offer("b", &[1, 2]);
        elsewhere.slots[1].memory_bytes = Some(19 * GIB);
        let expected = [3, 3, 17, 3, 17, 19].map(|size| Some(size * GIB));
        assert_eq!(memory_shares(&[&first, &latecomer, &elsewhere]), expected);
    }

    /// Each task is a machine's name and the buses of the cards that it sees.
    fn shared(tasks: &[(&str, &[usize])]) -> Vec<Vec<usize>> {
        let mut offers: Vec<_> = tasks.iter().map(|(name, buses)| offer(name, buses)).collect();
        share_out(&mut offers.iter_mut().collect::<Vec<_>>());
        offers.iter().map(|own| own.slots.iter().map(|slot| slot.device.index).collect()).collect()
    }

    #[test]
    fn tasks_of_one_machine_split_what_they_all_see_and_keep_what_is_theirs_alone() {
        let four = &[0, 1, 2, 3][..];
        assert_eq!(shared(&[("a", four), ("a", four), ("b", four)]), [&[0, 2], &[1, 3], four]);
        assert_eq!(shared(&[("a", &[0, 1]), ("a", &[2, 3])]), [[0, 1], [2, 3]]);
        assert_eq!(shared(&[("a", &[0, 1]), ("a", &[0])]), [[1], [0]]);
        assert_eq!(shared(&[("a", &[0, 1][..]); 4]), [[0], [1], [0], [1]]);
        assert_eq!(shared(&[("a", four), ("a", &[0, 0, 0])]), [&[1, 2, 3], &[0, 0, 0]]);
    }
}
