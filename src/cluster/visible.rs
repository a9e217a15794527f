//! The GPUs that a scheduler has left visible to this process. It says so in the variables of CUDA,
//! ROCm and Level Zero, all of which Vulkan ignores.

use crate::error::{Error, Result};
use crate::events::{self, Event};
use crate::gpu::{DeviceInfo, SystemFiles, vendor};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";

/// Those of `devices` that no variable hides, of which there is at least one.
pub fn visible(
    mut devices: Vec<DeviceInfo>,
    system: &SystemFiles,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Vec<DeviceInfo>> {
    // HIP has three names for its list. Beside NVIDIA's cards, the numbers in CUDA's are theirs.
    let has_nvidia = devices.iter().any(|card| card.vendor == vendor::NVIDIA);
    let hip = ["HIP_VISIBLE_DEVICES", CUDA, "GPU_DEVICE_ORDINAL"]
        .into_iter()
        .find(|&name| variable(name).is_some() && !(name == CUDA && has_nvidia));
    // Each list of a maker picks from what the one before it has left, in that one's order.
    let lists = [
        (vendor::NVIDIA, [Some(CUDA), None]),
        (vendor::AMD, [Some("ROCR_VISIBLE_DEVICES"), hip]),
        (vendor::INTEL, [Some("ZE_AFFINITY_MASK"), None]),
    ];
    for (vendor, names) in lists {
        let mut cards: Vec<_> =
            devices.iter().filter(|card| card.vendor == vendor).cloned().collect();
        cards.sort_by_key(|card| card.bus.clone());
        for name in names.into_iter().flatten() {
            let Some(list) = variable(name).filter(|_| !cards.is_empty()) else { continue };
            let allotted = pick(&cards, &list, system).ok_or_else(|| {
                Error::input(format!("cannot tell which GPUs {name}={list} means"))
            })?;
            if allotted.len() < cards.len() {
                events::emit(Event::GpusAllotted {
                    variable: name.into(),
                    allotted: allotted.len(),
                    present: cards.len(),
                });
            }
            cards = allotted;
            devices.retain(|card| {
                card.vendor != vendor || cards.iter().any(|own| own.index == card.index)
            });
            if devices.is_empty() {
                return Err(Error::input(format!("{name} allots no GPU to this process")));
            }
        }
    }
    Ok(devices)
}

/// The cards that `list` names, in its order. None if it cannot be understood.
fn pick(cards: &[DeviceInfo], list: &str, system: &SystemFiles) -> Option<Vec<DeviceInfo>> {
    let is_end = |entry: &&str| ["", "-1", "NoDevFiles"].contains(entry);
    let entries: Vec<_> = list.split(',').map(str::trim).take_while(|own| !is_end(own)).collect();
    let mut picked: Vec<DeviceInfo> = Vec::new();
    for entry in &entries {
        let Some(card) = named(cards, entry, system) else {
            // Where the scheduler hides the other cards too, the list may still have their numbers.
            return (entries.len() >= cards.len()).then(|| cards.to_vec());
        };
        if picked.iter().all(|own| own.index != card.index) {
            picked.push(card.clone());
        }
    }
    Some(picked)
}

/// An entry is a card's number, or `GPU-` and a start of its id that no other card shares.
fn named<'a>(cards: &'a [DeviceInfo], entry: &str, system: &SystemFiles) -> Option<&'a DeviceInfo> {
    let Some(start) = entry.strip_prefix("GPU-").map(str::to_ascii_lowercase) else {
        // Level Zero names a card's tiles as in 1.0.
        let number = entry.split_once('.').map_or(entry, |(card, _)| card);
        return cards.get(number.parse::<usize>().ok()?);
    };
    let mut matches = cards.iter().filter(|card| {
        // CUDA's id is the UUID. ROCm's is the serial number that the kernel shows.
        let serial = system.read(format!("/sys/bus/pci/devices/{}/unique_id", card.bus));
        card.uuid.iter().chain(&serial).any(|id| id.starts_with(&start))
    });
    matches.next().filter(|_| matches.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::vendor::{AMD, INTEL, NVIDIA};

    /// On the buses 1, 2 and so on, with the UUIDs `ab10-ff`, `ab20-ff` and so on.
    fn cards(vendors: &[u32]) -> Vec<DeviceInfo> {
        let card = |(index, &vendor): (usize, &u32)| DeviceInfo {
            bus: format!("bus{}", index + 1),
            uuid: Some(format!("ab{}0-ff", index + 1)),
            ..DeviceInfo::made_up(index, vendor)
        };
        vendors.iter().enumerate().map(card).collect()
    }

    /// The numbers that are left, where `variables` is as in `A=1 B=2`.
    fn left(cards: &[DeviceInfo], variables: &str) -> Result<Vec<usize>, String> {
        let serial = ("/sys/bus/pci/devices/bus2/unique_id", "deadbeef00000002");
        let (system, _folder) = SystemFiles::made_up(&[serial]);
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(own, _)| *own == name).map(|(_, list)| list.to_owned())
        };
        let left = visible(cards.to_vec(), &system, variable).map_err(|error| error.to_string())?;
        Ok(left.iter().map(|card| card.index).collect())
    }

    #[test]
    fn on_a_mixed_host_a_variable_hides_only_its_own_makers_cards() {
        let mut cards = cards(&[NVIDIA, AMD, NVIDIA, NVIDIA, INTEL, INTEL]);
        cards[0].bus = "bus9".into();
        assert_eq!(left(&cards, "CUDA_VISIBLE_DEVICES=2,0"), Ok(vec![0, 1, 2, 4, 5]));
        assert_eq!(left(&cards, "CUDA_VISIBLE_DEVICES= ZE_AFFINITY_MASK=1.0,1.1"), Ok(vec![1, 5]));
        assert!(
            left(&cards[..1], "CUDA_VISIBLE_DEVICES=-1").unwrap_err().contains("allots no GPU")
        );
    }

    #[test]
    fn a_list_may_still_count_cards_that_the_scheduler_has_hidden() {
        assert_eq!(left(&cards(&[NVIDIA; 2]), "CUDA_VISIBLE_DEVICES=4,5"), Ok(vec![0, 1]));
        assert_eq!(left(&cards(&[NVIDIA]), "CUDA_VISIBLE_DEVICES=MIG-77"), Ok(vec![0]));
    }

    #[test]
    fn cards_are_named_by_a_start_of_their_id() {
        let nvidia = cards(&[NVIDIA; 3]);
        assert_eq!(left(&nvidia, "CUDA_VISIBLE_DEVICES=GPU-AB30-FF,GPU-ab1"), Ok(vec![0, 2]));
        for list in ["GPU-ab", "GPU-cd", "MIG-ab10", "7"] {
            let refusal = left(&nvidia, &format!("CUDA_VISIBLE_DEVICES={list}")).unwrap_err();
            assert!(refusal.contains("cannot tell") && refusal.contains(list), "{refusal}");
        }
        let variables = "ROCR_VISIBLE_DEVICES=0,GPU-DEADBEEF00000002";
        assert_eq!(left(&cards(&[AMD; 3]), variables), Ok(vec![0, 1]));
    }

    #[test]
    fn amd_cards_are_picked_as_rocm_picks_them() {
        for (variables, expected) in [
            ("CUDA_VISIBLE_DEVICES=1,3", &[1, 3][..]),
            ("GPU_DEVICE_ORDINAL=2", &[2]),
            ("CUDA_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=2", &[2]),
            ("ROCR_VISIBLE_DEVICES=3,1 HIP_VISIBLE_DEVICES=0", &[3]),
            ("ROCR_VISIBLE_DEVICES=3,2,1,0 CUDA_VISIBLE_DEVICES=1", &[2]),
            // SLURM sets them all to the same.
            ("ROCR_VISIBLE_DEVICES=1,2 CUDA_VISIBLE_DEVICES=1,2 GPU_DEVICE_ORDINAL=1,2", &[1, 2]),
        ] {
            assert_eq!(left(&cards(&[AMD; 4]), variables).unwrap(), expected, "{variables}");
        }
        assert!(left(&cards(&[AMD]), "CUDA_VISIBLE_DEVICES=").unwrap_err().contains("allots no"));
    }
}
