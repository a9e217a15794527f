//! How much memory a device has, and how much of it a job may take.

use super::{DeviceInfo, DeviceKind};

/// The share of a device's or a host's memory that a job may take. The rest is for the driver, the
/// desktop, staging buffers and the gaps in the allocator's blocks.
const USABLE_PERCENT: u64 = 85;
/// The share of the free memory that a job may take. It is higher, because the desktop's memory is
/// not free to begin with.
const USABLE_PERCENT_OF_FREE: u64 = 90;
/// Free memory is rounded down to whole parts, of which a device's memory has this many, so that a
/// plan does not change whenever another program opens a window.
const PARTS: u64 = 64;

/// One pool of memory, as a driver reports it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heap {
    /// Whether it is the device's own, and not the host's.
    pub is_local: bool,
    pub bytes: u64,
    /// What this process may still allocate in it, if the driver tells.
    pub free_bytes: Option<u64>,
}

impl Heap {
    /// The free bytes, at most the heap's size. Some drivers' figure wraps round when it falls
    /// below zero.
    fn free(&self) -> Option<u64> {
        self.free_bytes.map(|free| free.min(self.bytes))
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Capacity {
    pub bytes: Option<u64>,
    pub free_bytes: Option<u64>,
}

/// The memory in which a device of this kind keeps tensors.
pub(super) fn capacity(kind: DeviceKind, heaps: &[Heap], host_bytes: Option<u64>) -> Capacity {
    let heaps = heaps.iter().filter(|heap| heap.bytes > 0);
    match kind {
        DeviceKind::Discrete => {
            let own = heaps.filter(|heap| heap.is_local).max_by_key(|heap| heap.bytes);
            Capacity { bytes: own.map(|heap| heap.bytes), free_bytes: own.and_then(Heap::free) }
        }
        // Its local heap may be a small carve-out, from which allocations spill into the others.
        DeviceKind::Integrated if heaps.clone().count() > 0 => {
            let bytes: u64 = heaps.clone().map(|heap| heap.bytes).sum();
            let bytes = bytes.min(host_bytes.unwrap_or(u64::MAX));
            let free_bytes: Option<u64> = heaps.map(Heap::free).sum();
            Capacity { bytes: Some(bytes), free_bytes: free_bytes.map(|free| free.min(bytes)) }
        }
        // A software driver's heap is a guess, and allocations succeed beyond it.
        DeviceKind::Integrated | DeviceKind::Software => {
            Capacity { bytes: host_bytes, free_bytes: None }
        }
    }
}

/// The most of the host's memory in which a device of this kind can keep tensors. AMD's driver and
/// Windows allow half of it by default.
pub(super) fn pinnable(kind: DeviceKind, heaps: &[Heap]) -> Option<u64> {
    let is_of_host = |heap: &&Heap| match kind {
        DeviceKind::Discrete => !heap.is_local,
        DeviceKind::Integrated => true,
        DeviceKind::Software => false,
    };
    Some(heaps.iter().filter(is_of_host).map(|heap| heap.bytes).sum()).filter(|&bytes| bytes > 0)
}

/// What a job may take of a memory of this size that no other program uses.
pub fn usable(memory_bytes: u64) -> u64 {
    percent(memory_bytes, USABLE_PERCENT)
}

fn percent(bytes: u64, percent: u64) -> u64 {
    (u128::from(bytes) * u128::from(percent) / 100) as u64
}

impl DeviceInfo {
    /// What all the workers on it may take together, if its driver tells its memory.
    pub fn budget(&self) -> Option<u64> {
        let bytes = self.memory_bytes?;
        let part = bytes.div_ceil(PARTS).max(1);
        let of_free = |free: u64| percent(free - free % part, USABLE_PERCENT_OF_FREE);
        Some(usable(bytes).min(self.free_bytes.map_or(u64::MAX, of_free)))
    }

    /// Whether other programs hold more of its memory than a desktop does.
    pub fn is_crowded(&self) -> bool {
        self.memory_bytes
            .zip(self.free_bytes)
            .is_some_and(|(bytes, free)| free < percent(bytes, 80))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;

    fn heap(is_local: bool, bytes: u64, free_bytes: Option<u64>) -> Heap {
        Heap { is_local, bytes, free_bytes }
    }

    fn both(bytes: u64, free_bytes: u64) -> Capacity {
        Capacity { bytes: Some(bytes), free_bytes: Some(free_bytes) }
    }

    #[test]
    fn a_card_has_its_largest_local_heap_whatever_the_host_has() {
        let heaps = [
            heap(true, 256 * MIB, Some(200 * MIB)),
            heap(false, 32 * GIB, Some(31 * GIB)),
            heap(true, 24 * GIB, Some(9 * GIB)),
        ];
        assert_eq!(capacity(DeviceKind::Discrete, &heaps, Some(8 * GIB)), both(24 * GIB, 9 * GIB));
        assert_eq!(pinnable(DeviceKind::Discrete, &heaps), Some(32 * GIB));
        assert_eq!(capacity(DeviceKind::Discrete, &[], Some(8 * GIB)), Capacity::default());
    }

    #[test]
    fn an_integrated_gpu_has_all_its_heaps_within_the_hosts_memory() {
        let heaps = [heap(true, GIB, Some(u64::MAX)), heap(false, 15 * GIB, Some(11 * GIB))];
        let within = |host| capacity(DeviceKind::Integrated, &heaps, Some(host));
        assert_eq!(within(31 * GIB), both(16 * GIB, 12 * GIB));
        assert_eq!(within(4 * GIB), both(4 * GIB, 4 * GIB));
    }

    #[test]
    fn a_mac_has_its_working_set_and_a_software_device_the_hosts_memory() {
        let heaps = [heap(true, 11 * GIB, None)];
        let of = |kind, heaps| capacity(kind, heaps, Some(16 * GIB)).bytes;
        assert_eq!(of(DeviceKind::Integrated, &heaps), Some(11 * GIB));
        assert_eq!(of(DeviceKind::Integrated, &[]), Some(16 * GIB));
        assert_eq!(of(DeviceKind::Software, &heaps), Some(16 * GIB));
    }

    #[test]
    fn the_budget_follows_other_programs_but_not_their_every_move() {
        let card = |free_bytes| DeviceInfo {
            memory_bytes: Some(20 * GIB),
            free_bytes,
            ..DeviceInfo::made_up(0, 0x10de)
        };
        for free in [None, Some(20 * GIB), Some(19 * GIB + 200 * MIB)] {
            assert_eq!(card(free).budget(), Some(17 * GIB));
            assert!(!card(free).is_crowded());
        }
        for free in [10 * GIB, 10 * GIB + 300 * MIB] {
            assert_eq!(card(Some(free)).budget(), Some(9 * GIB));
            assert!(card(Some(free)).is_crowded());
        }
        assert_eq!(card(Some(100 * MIB)).budget(), Some(0));
        assert_eq!(DeviceInfo { memory_bytes: None, ..card(None) }.budget(), None);
    }
}
