//! What a host brings to a job.

use std::net::IpAddr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::addresses;
use super::local_devices::{default_devices, named_devices};
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::gpu::{DeviceInfo, host_memory};
use crate::printable::one_line;
use crate::setting::{DEVICES, MEMORY};

/// Hosts on one machine share its memory and its network card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    /// These tell apart two machines with the same name.
    addresses: Vec<IpAddr>,
    /// The part of its memory that this host's process may take.
    pub memory_bytes: Option<u64>,
}

/// Two tasks are on one machine even if their control groups give them different memory.
impl PartialEq for Machine {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.addresses == other.addresses
    }
}

impl Machine {
    pub fn own() -> &'static Self {
        static OWN: LazyLock<Machine> = LazyLock::new(|| Machine {
            name: sysinfo::System::host_name().unwrap_or_else(|| "unnamed".into()),
            addresses: addresses::interfaces(),
            memory_bytes: host_memory(),
        });
        &OWN
    }

    /// The same for machines that are equal.
    pub fn fingerprint(&self) -> String {
        format!("{:.16x}", Sha256::digest(format!("{} {:?}", self.name, self.addresses)))
    }
}

/// Room for one worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub device: DeviceInfo,
    /// What the user lets that worker take, if they have said.
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub machine: Machine,
    pub slots: Vec<Slot>,
}

impl Offer {
    /// This host's offer, from the settings of the same names.
    pub fn own(devices: &[usize], memory: &[u64]) -> Result<Self> {
        let devices = match devices {
            [] => default_devices(DEVICES)?,
            named => named_devices(named)?,
        };
        if ![0, 1, devices.len()].contains(&memory.len()) {
            return Err(Error::input(format!(
                "{MEMORY} has {} sizes for {} workers: give one, or one for each",
                memory.len(),
                devices.len()
            )));
        }
        if memory.is_empty() {
            let mut distinct: Vec<_> = devices.iter().collect();
            distinct.sort_by_key(|info| info.index);
            distinct.dedup_by_key(|info| info.index);
            distinct.into_iter().for_each(remark_on_memory);
        }
        let mut sizes = memory.iter().copied().cycle();
        let slots = devices.into_iter().map(|device| Slot { device, memory_bytes: sizes.next() });
        Ok(Self { machine: Machine::own().clone(), slots: slots.collect() })
    }

    pub fn device_names(&self) -> Vec<String> {
        self.slots.iter().map(|slot| one_line(&slot.device.name)).collect()
    }
}

fn remark_on_memory(info: &DeviceInfo) {
    let device = info.to_string();
    match (info.budget(), info.free_bytes) {
        (None, _) => events::warn(Warning::MemoryUnknown { device }),
        (Some(budget_bytes), Some(free_bytes)) if info.is_crowded() => {
            events::emit(Event::DeviceShared { device, free_bytes, budget_bytes });
        }
        _ => {}
    }
}
