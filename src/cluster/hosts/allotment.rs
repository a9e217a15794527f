//! Which of a machine's GPUs a task may take.

use super::offer::{Offer, Slot};
use crate::console;
use crate::error::{Error, Result};
use crate::gpu::DeviceInfo;

/// By PCI id, the variables through which schedulers allot a maker's cards. Vulkan ignores them all.
const VARIABLES: [(u32, &str); 4] = [
    (0x10de, "CUDA_VISIBLE_DEVICES"),
    (0x1002, "ROCR_VISIBLE_DEVICES"),
    (0x1002, "HIP_VISIBLE_DEVICES"),
    (0x8086, "ZE_AFFINITY_MASK"),
];

/// Those of `devices` that no variable hides. Each maker's cards are counted in bus order.
pub fn visible(
    mut devices: Vec<DeviceInfo>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Vec<DeviceInfo>> {
    for (vendor, name) in VARIABLES {
        let mut cards: Vec<_> = devices.iter().filter(|card| card.vendor == vendor).collect();
        let Some(list) = variable(name).filter(|_| !cards.is_empty()) else { continue };
        cards.sort_by_key(|card| &card.bus);
        let is_none = |entry: &&str| ["", "-1", "NoDevFiles"].contains(entry);
        let entries: Vec<_> =
            list.split(',').map(str::trim).take_while(|own| !is_none(own)).collect();
        // Where the scheduler hides the other cards too, the list may still have their numbers.
        if entries.len() >= cards.len() {
            continue;
        }
        let card = |entry: &&str| Some(cards.get(entry.parse::<usize>().ok()?)?.index);
        let allotted: Vec<_> = entries.iter().map(card).collect::<Option<_>>().ok_or_else(|| {
            Error::input(format!(
                "cannot tell which GPUs {name}={list} means. Name them with --devices, as `motley devices` numbers them"
            ))
        })?;
        console::note(format_args!("{name} allots {} of {} GPUs", allotted.len(), cards.len()));
        devices.retain(|card| card.vendor != vendor || allotted.contains(&card.index));
        if devices.is_empty() {
            return Err(Error::input(format!(
                "{name} allots no GPU to this process. Ask for one, or name one with --devices"
            )));
        }
    }
    Ok(devices)
}

/// Gives each slot that several tasks of one machine offer to just one of them. A task that gets
/// none shares the least used of its own, since the launcher has started it to work.
pub fn share_out(offers: &mut [&mut Offer]) {
    // A repeat in `--devices` is a slot of its own.
    let repeats = |slots: &[Slot], at: usize| {
        slots[..at].iter().filter(|other| other.device.is_same_as(&slots[at].device)).count()
    };
    let is_same = |(a, i): (&Offer, usize), (b, j): (&Offer, usize)| {
        a.machine == b.machine
            && a.slots[i].device.is_same_as(&b.slots[j].device)
            && repeats(&a.slots, i) == repeats(&b.slots, j)
    };
    let all: Vec<_> = (0..offers.len())
        .flat_map(|task| (0..offers[task].slots.len()).map(move |slot| (task, slot)))
        .collect();
    let alike = |one: (usize, usize), other: &(usize, usize)| {
        is_same((offers[one.0], one.1), (offers[other.0], other.1))
    };

    let mut kept: Vec<(usize, usize)> = Vec::new();
    let load = |kept: &[(usize, usize)], task| kept.iter().filter(|own| own.0 == task).count();
    for &slot in &all {
        if !kept.iter().any(|taken| alike(slot, taken)) {
            let rivals = all.iter().filter(|other| alike(slot, other));
            let winner = rivals.min_by_key(|own| (load(&kept, own.0), offers[own.0].slots.len()));
            kept.extend(winner);
        }
    }
    for task in 0..offers.len() {
        let users =
            |slot: &&(usize, usize)| kept.iter().filter(|taken| alike(**slot, taken)).count();
        let shared = all.iter().filter(|own| own.0 == task).min_by_key(users);
        kept.extend(shared.filter(|_| load(&kept, task) == 0));
    }
    for (task, offer) in offers.iter_mut().enumerate() {
        let mut slots = 0..;
        offer.slots.retain(|_| kept.contains(&(task, slots.next().unwrap_or_default())));
    }
}

#[cfg(test)]
mod tests {
    use super::super::Machine;
    use super::*;
    use crate::gpu::DeviceKind;

    fn card(index: usize, vendor: u32, bus: usize) -> DeviceInfo {
        let (name, backend, driver, cooperative_tiles) = Default::default();
        let (kind, bus, memory_bytes) =
            (DeviceKind::Discrete, format!("0000:{bus:02x}:00.0"), None);
        DeviceInfo {
            index,
            name,
            kind,
            vendor,
            bus,
            backend,
            driver,
            memory_bytes,
            cooperative_tiles,
        }
    }

    #[test]
    fn a_variable_hides_only_its_own_makers_cards() {
        let cards =
            vec![card(0, 0x10de, 9), card(1, 0x1002, 2), card(2, 0x10de, 3), card(3, 0x10de, 5)];
        let left = |cards: &[DeviceInfo], list: &str| {
            let variable = |name: &str| (name == "CUDA_VISIBLE_DEVICES").then(|| list.into());
            let left = visible(cards.to_vec(), variable).map_err(|error| error.to_string());
            left.map(|cards| cards.iter().map(|card| card.index).collect::<Vec<_>>())
        };
        assert_eq!(left(&cards, "2, 0"), Ok(vec![0, 1, 2]));
        assert_eq!(left(&cards, ""), Ok(vec![1]));
        assert_eq!(left(&cards, "4,5,GPU-a1b2"), Ok(vec![0, 1, 2, 3]));
        assert!(left(&cards, "GPU-a1b2").unwrap_err().contains("--devices"));
        assert!(left(&cards[..1], "-1").unwrap_err().contains("allots no GPU"));
    }

    /// Each task is a machine's name and the buses of the cards that it sees.
    fn shared(tasks: &[(&str, &[usize])]) -> Vec<Vec<usize>> {
        let offer = |(name, buses): &(&str, &[usize])| {
            let slot = |&bus| Slot { device: card(bus, 0x10de, bus), memory_bytes: None };
            let mut machine = Machine::own().clone();
            machine.name = name.to_string();
            Offer { machine, slots: buses.iter().map(slot).collect() }
        };
        let mut offers: Vec<_> = tasks.iter().map(offer).collect();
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
