//! Which of the adapters that drivers list are this host's devices, and in which order.
//!
//! A card is listed once for each backend, and within Vulkan once for each driver that takes it.

use std::cmp::Reverse;

use super::DeviceInfo;

/// The name that wgpu gives the DirectX 12 backend.
const DX12: &str = "dx12";
/// Where several drivers take one card, these have the better compilers.
const PREFERRED_DRIVERS: [&str; 2] = ["radv", "NVIDIA"];

/// Keeps each card once, under one backend, and numbers them: discrete ones first, by PCI address.
/// Each `info.index` of `listed` must be unique. The handles go along with their devices.
pub(super) fn select<Handle>(mut listed: Vec<(DeviceInfo, Handle)>) -> Vec<(DeviceInfo, Handle)> {
    // DX12 has no cooperative matrices, so it is taken only for a better kind of device. The number
    // of devices does not count, because DXGI lists a card twice under a remote desktop.
    let best = listed.iter().min_by_key(|(info, _)| (info.kind, info.backend == DX12));
    let backend = best.map(|(info, _)| info.backend.clone());
    listed.retain(|(info, _)| Some(&info.backend) == backend.as_ref());
    for (info, _) in listed.iter_mut().filter(|(info, _)| info.backend == DX12) {
        // wgpu looks the address up by the card's model, so equal cards would all get the first
        // one's.
        info.bus.clear();
    }

    listed.sort_by_key(|(info, _)| {
        let is_preferred = PREFERRED_DRIVERS.iter().any(|name| info.driver.starts_with(name));
        Reverse((!info.cooperative_tiles.is_empty(), is_preferred))
    });
    let mut kept: Vec<(DeviceInfo, Handle)> = Vec::new();
    for (info, handle) in listed {
        if !kept.iter().any(|(known, _)| known.is_same_as(&info)) {
            kept.push((info, handle));
        }
    }

    kept.sort_by_key(|(info, _)| (info.kind, info.bus.clone(), info.index));
    for (index, (info, _)) in kept.iter_mut().enumerate() {
        info.index = index;
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::DeviceKind;

    fn vulkan(driver: &str, bus: &str, uuid: &str) -> DeviceInfo {
        DeviceInfo {
            name: format!("a card under {driver}"),
            driver: driver.into(),
            bus: bus.into(),
            uuid: (!uuid.is_empty()).then(|| uuid.into()),
            ..DeviceInfo::made_up(0, 0x1002)
        }
    }

    fn dx12(bus: &str) -> DeviceInfo {
        DeviceInfo { backend: wgpu::Backend::Dx12.to_string(), ..vulkan("32.0", bus, "") }
    }

    fn of_kind(kind: DeviceKind, info: DeviceInfo) -> DeviceInfo {
        DeviceInfo { kind, ..info }
    }

    fn selected(listed: &[DeviceInfo]) -> Vec<(DeviceInfo, usize)> {
        let numbered = listed.iter().cloned().enumerate();
        select(numbered.map(|(index, info)| (DeviceInfo { index, ..info }, index)).collect())
    }

    /// The indices in `listed` of the devices that are kept.
    fn places(listed: &[DeviceInfo]) -> Vec<usize> {
        selected(listed).into_iter().map(|(_, place)| place).collect()
    }

    #[test]
    fn vulkan_wins_although_dxgi_lists_the_card_twice() {
        assert_eq!(places(&[dx12("01"), dx12("01"), vulkan("NVIDIA", "01", "aa")]), [2]);
        let integrated = |info| of_kind(DeviceKind::Integrated, info);
        let listed = [dx12("00"), dx12("00"), vulkan("Intel", "", "aa")].map(integrated);
        assert_eq!(places(&listed), [2]);
    }

    #[test]
    fn dx12_is_taken_for_a_card_that_vulkan_lacks() {
        for kind in [DeviceKind::Integrated, DeviceKind::Software] {
            assert_eq!(places(&[of_kind(kind, vulkan("other", "", "")), dx12("01")]), [1]);
        }
    }

    #[test]
    fn equal_cards_under_dx12_stay_apart() {
        let [(first, _), (second, _)] = &selected(&[dx12("01"), dx12("01")])[..] else {
            panic!("not two devices");
        };
        assert!(!first.is_same_as(second) && first.is_same_as(&first.clone()));
    }

    #[test]
    fn a_card_with_two_drivers_counts_once_under_the_better() {
        let amdvlk = |bus, uuid| vulkan("AMD open-source driver", bus, uuid);
        let radv = |bus, uuid| vulkan("radv Mesa", bus, uuid);
        let listed = [amdvlk("08", "bb"), amdvlk("03", "aa"), radv("08", "bb"), radv("03", "aa")];
        assert_eq!(places(&listed), [3, 2]);
        // Either the address or the UUID is enough.
        assert_eq!(places(&[amdvlk("", "aa"), radv("03", "aa")]), [1]);
        assert_eq!(places(&[amdvlk("03", "cc"), radv("03", "aa")]), [1]);

        let with_matrices = DeviceInfo { cooperative_tiles: vec![16], ..amdvlk("03", "aa") };
        assert_eq!(places(&[radv("03", "aa"), with_matrices]), [1]);
    }

    #[test]
    fn a_driver_that_is_installed_twice_counts_once() {
        assert_eq!(places(&[vulkan("NVIDIA", "01", "aa"), vulkan("NVIDIA", "01", "aa")]), [0]);
    }

    #[test]
    fn equal_cards_and_partitions_of_one_card_stay_apart() {
        let card = |bus, uuid| vulkan("NVIDIA", bus, uuid);
        assert_eq!(places(&[card("01", "aa"), card("02", "aa")]), [0, 1]);
        assert_eq!(places(&[card("01", "aa"), card("01", "bb")]), [0, 1]);
        assert_eq!(places(&[card("", ""), card("", "")]), [0, 1]);
    }

    #[test]
    fn devices_are_numbered_by_kind_and_address() {
        let listed = [
            of_kind(DeviceKind::Software, vulkan("llvmpipe", "", "")),
            of_kind(DeviceKind::Integrated, vulkan("radv", "01", "aa")),
            vulkan("NVIDIA", "09", "bb"),
            vulkan("Intel", "03", "cc"),
        ];
        assert_eq!(places(&listed), [3, 2, 1, 0]);
        assert!(selected(&listed).iter().map(|(info, _)| info.index).eq(0..4));
    }
}
