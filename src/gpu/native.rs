//! What wgpu does not tell about an adapter, asked of Vulkan, Metal or DXGI directly.
#![allow(unsafe_code)]

use super::memory::Heap;

#[cfg(not(target_vendor = "apple"))]
pub(super) use vulkan::uuid;

/// The adapter's heaps of memory, or none if the driver does not tell.
#[cfg(not(target_vendor = "apple"))]
pub(super) fn heaps(adapter: &wgpu::Adapter) -> Vec<Heap> {
    let heaps = vulkan::heaps(adapter);
    #[cfg(windows)]
    let heaps = heaps.or_else(|| dx12_heaps(adapter));
    heaps.unwrap_or_default()
}

#[cfg(not(target_vendor = "apple"))]
mod vulkan {
    use ash::{ext, vk};
    use wgpu::hal;

    use super::Heap;

    /// The adapter's UUID, in the form that `nvidia-smi -L` prints after `GPU-`.
    pub fn uuid(adapter: &wgpu::Adapter) -> Option<String> {
        // SAFETY: the handle is only read, and not destroyed.
        let adapter = unsafe { adapter.as_hal::<hal::api::Vulkan>() }?;
        if !has_version_1_1(&adapter) {
            return None;
        }
        let instance = adapter.shared_instance().raw_instance();
        let mut ids = vk::PhysicalDeviceIDProperties::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
        // SAFETY: the device is this instance's, and both have the version that the call needs.
        unsafe {
            instance
                .get_physical_device_properties2(adapter.raw_physical_device(), &mut properties);
        }
        let number = u128::from_be_bytes(ids.device_uuid);
        let mut text = format!("{number:032x}");
        for place in [20, 16, 12, 8] {
            text.insert(place, '-');
        }
        (number != 0).then_some(text)
    }

    pub fn heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
        // SAFETY: the handle is only read, and not destroyed.
        let adapter = unsafe { adapter.as_hal::<hal::api::Vulkan>() }?;
        let instance = adapter.shared_instance().raw_instance();
        let device = adapter.raw_physical_device();
        // SAFETY: the device is this instance's.
        let memory = unsafe { instance.get_physical_device_memory_properties(device) };

        let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        // wgpu's list leaves this extension out on RADV, which miscounts imported memory. Motley
        // imports none.
        // SAFETY: the device is this instance's.
        let extensions = unsafe { instance.enumerate_device_extension_properties(device) };
        let mut names = extensions.iter().flatten().map(|own| own.extension_name_as_c_str());
        let has_budgets =
            has_version_1_1(&adapter) && names.any(|name| name == Ok(ext::memory_budget::NAME));
        if has_budgets {
            let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
            // SAFETY: the device is this instance's, and has the version and the extension.
            unsafe { instance.get_physical_device_memory_properties2(device, &mut query) };
        }
        let heap = |(index, heap): (usize, &vk::MemoryHeap)| Heap {
            is_local: heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL),
            bytes: heap.size,
            free_bytes: has_budgets
                .then(|| budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index])),
        };
        Some(memory.memory_heaps_as_slice().iter().enumerate().map(heap).collect())
    }

    fn has_version_1_1(adapter: &hal::vulkan::Adapter) -> bool {
        let device_version = adapter.physical_device_capabilities().properties().api_version;
        device_version.min(adapter.shared_instance().instance_api_version()) >= vk::API_VERSION_1_1
    }
}

#[cfg(windows)]
fn dx12_heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
    // SAFETY: the handle is only read, and not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // SAFETY: the call only fills the description that it returns.
    let sizes = unsafe { adapter.raw_adapter().GetDesc2() }.ok()?;
    // The default is the local segment group, which on an integrated GPU spans both heaps.
    let budget = adapter.raw_adapter().query_video_memory_info(Default::default()).ok();
    let free_bytes = budget.map(|local| local.Budget.saturating_sub(local.CurrentUsage));
    Some(vec![
        Heap { is_local: true, bytes: sizes.DedicatedVideoMemory as u64, free_bytes },
        Heap { is_local: false, bytes: sizes.SharedSystemMemory as u64, free_bytes: Some(0) },
    ])
}

/// Metal lists each GPU once, so no UUID is needed to find duplicates.
#[cfg(target_vendor = "apple")]
pub(super) fn uuid(_: &wgpu::Adapter) -> Option<String> {
    None
}

/// One heap the size of the recommended working set, beyond which macOS pages a GPU's memory out.
#[cfg(target_vendor = "apple")]
pub(super) fn heaps(adapter: &wgpu::Adapter) -> Vec<Heap> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is only read, and not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() };
    let bytes = adapter.map(|metal| metal.raw_device().recommendedMaxWorkingSetSize());
    Vec::from_iter(bytes.map(|bytes| Heap { is_local: true, bytes, free_bytes: None }))
}
