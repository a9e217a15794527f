//! What a Vulkan driver takes.

use crate::gpu::Adapter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpirvTarget {
    /// The major and minor version of SPIR-V.
    pub version: (u8, u8),
    /// Whether a shader may ask that f16 be rounded to nearest even.
    pub rounds_f16_to_even: bool,
    /// Whether a shader may ask that f16's subnormal numbers be kept.
    pub keeps_f16_subnormals: bool,
    /// Whether the driver itself keeps every access inside its buffer.
    pub checks_buffers: bool,
}

impl SpirvTarget {
    /// A current driver for a current card.
    pub const NEWEST: Self = Self {
        version: (1, 6),
        rounds_f16_to_even: true,
        keeps_f16_subnormals: true,
        checks_buffers: true,
    };

    /// What the adapter's driver takes, or None unless it is a Vulkan driver.
    #[cfg(not(target_vendor = "apple"))]
    #[allow(unsafe_code)]
    pub fn of(adapter: &Adapter) -> Option<Self> {
        use ash::vk;
        // SAFETY: the handles are only read, while `adapter` keeps them alive.
        let vulkan = unsafe { adapter.raw.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let instance = vulkan.shared_instance();
        let device = vulkan.raw_physical_device();
        let capabilities = vulkan.physical_device_capabilities();
        let api = if instance.instance_api_version() < vk::API_VERSION_1_1 {
            vk::API_VERSION_1_0
        } else {
            capabilities.properties().api_version
        };

        let mut floats = vk::PhysicalDeviceFloatControlsProperties::default();
        let mut robustness = vk::PhysicalDeviceRobustness2FeaturesEXT::default();
        if api >= vk::API_VERSION_1_2 {
            let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut floats);
            let mut features = vk::PhysicalDeviceFeatures2::default();
            if capabilities.supports_extension(ash::ext::robustness2::NAME) {
                features = features.push_next(&mut robustness);
            }
            // SAFETY: the instance has these queries, the device knows `floats`, and `robustness`
            // is asked for only where its extension exists.
            unsafe {
                instance.raw_instance().get_physical_device_properties2(device, &mut properties);
                instance.raw_instance().get_physical_device_features2(device, &mut features);
            }
        }
        Some(Self {
            version: match vk::api_version_minor(api) {
                0 => (1, 0),
                1 => (1, 3),
                2 => (1, 5),
                _ => (1, 6),
            },
            rounds_f16_to_even: floats.shader_rounding_mode_rte_float16 == vk::TRUE,
            keeps_f16_subnormals: floats.shader_denorm_preserve_float16 == vk::TRUE,
            // wgpu turns this feature on wherever it exists.
            checks_buffers: robustness.robust_buffer_access2 == vk::TRUE,
        })
    }

    #[cfg(target_vendor = "apple")]
    pub fn of(_: &Adapter) -> Option<Self> {
        None
    }
}
