//! What is known of a device without opening it, as plain data that hosts can exchange.

use serde::{Deserialize, Serialize};

/// The PCI ids of GPU vendors.
pub mod vendor {
    pub const AMD: u32 = 0x1002;
    pub const INTEL: u32 = 0x8086;
    pub const NVIDIA: u32 = 0x10de;
}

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
    /// Its vendor's PCI id.
    pub vendor: u32,
    /// Its PCI address, where the driver tells.
    pub bus: String,
    /// The UUID of a real GPU under Vulkan. It is the same in every process, and under both of
    /// AMD's drivers, RADV and AMDVLK.
    pub uuid: Option<String>,
    /// Vulkan, Metal or DX12.
    pub backend: String,
    /// The driver's name and version.
    pub driver: String,
    /// Its memory, where the driver tells.
    pub memory_bytes: Option<u64>,
    /// How much of its memory was free when the driver was asked, if the driver tells. This changes
    /// from one start to the next, so it must not go into the key of anything that is stored.
    pub free_bytes: Option<u64>,
    /// The most of its host's memory that the driver lets it use, if the driver has such a limit.
    pub pinnable_bytes: Option<u64>,
    /// The sizes of the cooperative matrix tiles (tensor cores) that take f16.
    pub cooperative_tiles: Vec<u32>,
}

impl DeviceInfo {
    /// Whether two descriptions from one machine are of the same device. Processes may number
    /// devices differently, and may see them through different drivers.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let has_buses = !self.bus.is_empty() && !other.bus.is_empty();
        let is_same_uuid = self.uuid.as_ref().zip(other.uuid.as_ref()).map(|(a, b)| a == b);
        match is_same_uuid {
            _ if has_buses && self.bus != other.bus => false,
            Some(true) => true,
            // Two drivers may disagree on a card's UUID. One driver gives several UUIDs at one
            // address only to the partitions of a card.
            Some(false) => has_buses && self.driver != other.driver,
            None => has_buses || (self.index, &self.name) == (other.index, &other.name),
        }
    }

    /// A discrete card under Vulkan, of which nothing else is known.
    #[cfg(test)]
    pub fn made_up(index: usize, vendor: u32) -> Self {
        Self {
            index,
            name: "made up".into(),
            kind: DeviceKind::Discrete,
            vendor,
            bus: String::new(),
            uuid: None,
            backend: wgpu::Backend::Vulkan.to_string(),
            driver: String::new(),
            memory_bytes: None,
            free_bytes: None,
            pinnable_bytes: None,
            cooperative_tiles: Vec::new(),
        }
    }
}

impl std::fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "device {} ({})", self.index, self.name)
    }
}
