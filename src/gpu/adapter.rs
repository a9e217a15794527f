//! The GPUs of this host, before they are opened.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::Dtype;
use crate::error::{Error, Result};

/// What sort of hardware a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    /// A card with its own memory.
    Discrete,
    /// A GPU that shares the host's memory, or one of unknown make.
    Integrated,
    /// A driver that runs on the CPU, such as lavapipe.
    Software,
}

/// A device as `motley devices` lists it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// Its number for the `devices` setting.
    pub index: usize,
    /// The name that its driver gives.
    pub name: String,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// Its maker's PCI id.
    pub vendor: u32,
    /// Its PCI address, where the driver tells.
    pub bus: String,
    /// Vulkan, Metal or DX12.
    pub backend: String,
    /// The driver's name and version.
    pub driver: String,
    /// Its memory, where the driver tells.
    pub memory_bytes: Option<u64>,
    /// The sizes of the cooperative matrix tiles (tensor cores) that take f16.
    pub cooperative_tiles: Vec<u32>,
}

impl DeviceInfo {
    /// For two devices of one machine, which processes may number differently.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.bus, &self.name) == (&other.bus, &other.name)
            && (!self.bus.is_empty() || self.index == other.index)
    }
}

impl std::fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "device {} ({})", self.index, self.name)
    }
}

/// A square cooperative matrix product that sums in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cooperative {
    pub tile: u32,
    pub operands: Dtype,
}

#[derive(Clone)]
pub struct Adapter {
    pub(super) raw: wgpu::Adapter,
    pub info: DeviceInfo,
}

const HOW_TO_GET_A_DRIVER: &str = "Install your card's Vulkan driver, or lavapipe to try Motley \
    on the CPU (Debian and Ubuntu: apt-get install libvulkan1 mesa-vulkan-drivers). In a \
    container, NVIDIA's driver needs NVIDIA_DRIVER_CAPABILITIES to include `graphics`";

impl Adapter {
    /// This host's usable adapters, real ones first. There is at least one.
    pub fn all() -> Result<&'static [Self]> {
        // Drivers do not all survive being loaded and unloaded by several threads.
        static ALL: OnceLock<Vec<Adapter>> = OnceLock::new();
        match ALL.get_or_init(enumerate).as_slice() {
            [] => Err(Error::input(format!("no GPU adapter was found. {HOW_TO_GET_A_DRIVER}"))),
            all => Ok(all),
        }
    }

    pub fn numbered(index: usize) -> Result<&'static Self> {
        let all = Self::all()?;
        all.get(index).ok_or_else(|| {
            Error::input(format!(
                "there is no device {index}: the last one here is {}. `motley devices` lists \
                 them, and a number may be repeated, as in --devices 0,0",
                all.len() - 1
            ))
        })
    }
}

/// Without a desktop, Mesa's layer for ordering GPUs prints an error about Wayland at every start.
/// Adapters are ordered here anyway. Call this first in `main`.
#[allow(unsafe_code)]
pub fn silence_device_selection() {
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"]
        .iter()
        .all(|name| std::env::var_os(name).is_none())
    {
        // SAFETY: no other thread exists yet that could read the environment.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

fn enumerate() -> Vec<Adapter> {
    let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
    let flags = wgpu::InstanceFlags::empty();
    let descriptor = wgpu::InstanceDescriptor { flags, ..defaults }.with_env();
    let instance = wgpu::Instance::new(descriptor);
    let mut found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    found.retain(|adapter| adapter.features().contains(wgpu::Features::IMMEDIATES));

    // A card appears once for each backend. Keep the backend with the most real GPUs, and on a
    // tie not DX12, which has no cooperative matrices.
    let infos: Vec<_> = found.iter().map(wgpu::Adapter::get_info).collect();
    let backend = infos.iter().map(|info| info.backend).max_by_key(|&backend| {
        let real = |info: &&wgpu::AdapterInfo| kind(info) != DeviceKind::Software;
        let count = infos.iter().filter(|info| info.backend == backend).filter(real).count();
        (count, backend != wgpu::Backend::Dx12)
    });
    found.retain(|adapter| Some(adapter.get_info().backend) == backend);
    found.sort_by_cached_key(|adapter| {
        let info = adapter.get_info();
        (kind(&info), info.device_pci_bus_id)
    });
    found.into_iter().enumerate().map(describe).collect()
}

fn describe((index, raw): (usize, wgpu::Adapter)) -> Adapter {
    let about = raw.get_info();
    let takes_f16 = cooperative(&raw).into_iter().filter(|shape| shape.operands == Dtype::F16);
    let info = DeviceInfo {
        index,
        kind: kind(&about),
        backend: about.backend.to_string(),
        driver: format!("{} {}", about.driver, about.driver_info).trim().to_owned(),
        memory_bytes: match kind(&about) {
            DeviceKind::Discrete => dedicated_memory(&raw),
            // Their heaps are a small carve-out or a guess, and allocations succeed beyond them.
            DeviceKind::Integrated | DeviceKind::Software => host_memory(),
        },
        cooperative_tiles: takes_f16.map(|shape| shape.tile).collect(),
        vendor: about.vendor,
        bus: about.device_pci_bus_id,
        name: about.name,
    };
    Adapter { raw, info }
}

fn kind(info: &wgpu::AdapterInfo) -> DeviceKind {
    match info.device_type {
        wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::VirtualGpu => DeviceKind::Discrete,
        wgpu::DeviceType::Cpu => DeviceKind::Software,
        _ => DeviceKind::Integrated,
    }
}

/// The cooperative products that WGSL can spell.
pub(super) fn cooperative(adapter: &wgpu::Adapter) -> Vec<Cooperative> {
    use wgpu::{CooperativeScalarType as Scalar, Features};
    let features = adapter.features();
    let mut shapes = Vec::new();
    if !features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP) {
        return shapes;
    }
    for offer in adapter.cooperative_matrix_properties() {
        let operands = match offer.ab_type {
            Scalar::F16 if features.contains(Features::SHADER_F16) => Dtype::F16,
            Scalar::F32 => Dtype::F32,
            _ => continue,
        };
        let shape = Cooperative { tile: offer.m_size, operands };
        let square = [offer.n_size, offer.k_size] == [shape.tile; 2];
        let spelled = square && [8, 16].contains(&shape.tile);
        if spelled && offer.cr_type == Scalar::F32 && !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    shapes
}

/// What this process may have, where a container limits it.
pub fn host_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let bytes = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    (bytes > 0).then_some(bytes)
}

#[cfg(any(target_os = "linux", windows))]
#[allow(unsafe_code)]
fn dedicated_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are only read, while `adapter` keeps them alive.
    let memory = unsafe {
        let vulkan = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = vulkan.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0).map(|heap| heap.size).max()
}

#[cfg(not(any(target_os = "linux", windows)))]
fn dedicated_memory(_: &wgpu::Adapter) -> Option<u64> {
    None
}
