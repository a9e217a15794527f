//! The GPUs of this host, before they are opened.

use std::sync::OnceLock;

use super::memory::{self, Capacity};
use super::{DeviceInfo, DeviceKind, Dtype, UnseenCard, host_memory, native, selection};
use crate::error::{Error, Result};
use crate::setting::DEVICES;

/// A square cooperative matrix product that sums in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CooperativeShape {
    pub tile: u32,
    pub operands: Dtype,
}

/// A device that has not been opened.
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
            [] => Err(Error::input(match UnseenCard::beside(&[]).first() {
                Some(card) => format!("no GPU adapter was found: {card}"),
                None => format!("no GPU adapter was found. {HOW_TO_GET_A_DRIVER}"),
            })),
            all => Ok(all),
        }
    }

    /// The adapter with this index in [`all`](Self::all).
    pub fn numbered(index: usize) -> Result<&'static Self> {
        let all = Self::all()?;
        all.get(index).ok_or_else(|| {
            Error::input(format!(
                "there is no device {index}: the last one here is {}. `motley devices` lists \
                 them, and a number may be repeated, as in {DEVICES} 0,0",
                all.len() - 1
            ))
        })
    }

    /// wgpu's adapter that takes every command and does nothing.
    pub(super) fn imaginary() -> Self {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.backends = wgpu::Backends::NOOP;
        descriptor.backend_options.noop = wgpu::NoopBackendOptions::enabled();
        let instance = wgpu::Instance::new(descriptor);
        let raw = pollster::block_on(instance.request_adapter(&Default::default()));
        let raw = raw.expect("its backend is built in");
        Self { info: DeviceInfo { kind: DeviceKind::Discrete, ..describe(0, &raw) }, raw }
    }

    /// Its `info`, with the memory that is free at this moment.
    pub fn current_info(&self) -> DeviceInfo {
        let free_bytes = capacity(&self.raw, self.info.kind).free_bytes;
        DeviceInfo { free_bytes, ..self.info.clone() }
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
    // The memory budget thresholds stay off. With them wgpu refuses a staging buffer once a card's
    // small host-visible heap is full, where it would otherwise take the host's memory.
    let descriptor = wgpu::InstanceDescriptor { flags, ..defaults }.with_env();
    let instance = wgpu::Instance::new(descriptor);
    let mut found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    found.retain(|adapter| adapter.features().contains(wgpu::Features::IMMEDIATES));
    let listed = found.into_iter().enumerate().map(|(index, raw)| (describe(index, &raw), raw));
    selection::select(listed.collect())
        .into_iter()
        .map(|(info, raw)| Adapter { raw, info })
        .collect()
}

fn describe(index: usize, raw: &wgpu::Adapter) -> DeviceInfo {
    let about = raw.get_info();
    let kind = kind(&about);
    let capacity = capacity(raw, kind);
    let takes_f16 = cooperative(raw).into_iter().filter(|shape| shape.operands == Dtype::F16);
    DeviceInfo {
        index,
        name: about.name,
        kind,
        vendor: about.vendor,
        bus: about.device_pci_bus_id,
        // The UUID of a software driver identifies its version, and no piece of hardware.
        uuid: native::uuid(raw).filter(|_| kind != DeviceKind::Software),
        backend: about.backend.to_string(),
        driver: format!("{} {}", about.driver, about.driver_info).trim().to_owned(),
        memory_bytes: capacity.bytes,
        free_bytes: capacity.free_bytes,
        pinnable_bytes: memory::pinnable(kind, &native::heaps(raw)),
        cooperative_tiles: takes_f16.map(|shape| shape.tile).collect(),
    }
}

fn capacity(raw: &wgpu::Adapter, kind: DeviceKind) -> Capacity {
    memory::capacity(kind, &native::heaps(raw), host_memory())
}

fn kind(info: &wgpu::AdapterInfo) -> DeviceKind {
    match info.device_type {
        wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::VirtualGpu => DeviceKind::Discrete,
        wgpu::DeviceType::Cpu => DeviceKind::Software,
        _ => DeviceKind::Integrated,
    }
}

/// The adapter's cooperative matrix products that WGSL can express.
pub(super) fn cooperative(adapter: &wgpu::Adapter) -> Vec<CooperativeShape> {
    use wgpu::{CooperativeScalarType as Scalar, Features};
    let features = adapter.features();
    let mut shapes = Vec::new();
    let subgroups = Features::SUBGROUP | Features::SUBGROUP_BARRIER;
    if !features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | subgroups) {
        return shapes;
    }
    for offer in adapter.cooperative_matrix_properties() {
        let operands = match offer.ab_type {
            Scalar::F16 if features.contains(Features::SHADER_F16) => Dtype::F16,
            Scalar::F32 => Dtype::F32,
            _ => continue,
        };
        let shape = CooperativeShape { tile: offer.m_size, operands };
        let square = [offer.n_size, offer.k_size] == [shape.tile; 2];
        let is_expressible = square && [8, 16].contains(&shape.tile);
        if is_expressible && offer.cr_type == Scalar::F32 && !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    shapes
}
