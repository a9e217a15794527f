//! What a host brings to a job.

use std::net::IpAddr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{addresses, allotment};
use crate::console;
use crate::error::{Error, Result};
use crate::gpu::{Adapter, DeviceInfo, DeviceKind, host_memory};

/// Hosts on one machine share its memory and its network card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    /// Names alone repeat.
    addresses: Vec<IpAddr>,
    pub memory_bytes: Option<u64>,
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
}

/// Room for one worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub device: DeviceInfo,
    /// From `--memory`.
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub machine: Machine,
    pub slots: Vec<Slot>,
}

impl Offer {
    /// From the flags `--devices` and `--memory`.
    pub fn own(devices: &[usize], memory: &[u64]) -> Result<Self> {
        let numbered = |&index| Adapter::numbered(index).map(|adapter| adapter.info.clone());
        let devices = match devices {
            [] => usual_devices()?,
            _ => devices.iter().map(numbered).collect::<Result<_>>()?,
        };
        if ![0, 1, devices.len()].contains(&memory.len()) {
            return Err(Error::input(format!(
                "--memory has {} sizes for {} workers: give one, or one for each",
                memory.len(),
                devices.len()
            )));
        }
        let unknown = devices.iter().find(|info| info.memory_bytes.is_none() && memory.is_empty());
        if let Some(DeviceInfo { name, .. }) = unknown {
            console::warn(format_args!(
                "the driver of {name} does not tell its memory, so the plan may not fit. Give it with --memory"
            ));
        }
        let mut sizes = memory.iter().copied().cycle();
        let slots = devices.into_iter().map(|device| Slot { device, memory_bytes: sizes.next() });
        Ok(Self { machine: Machine::own().clone(), slots: slots.collect() })
    }
}

/// Every real GPU that this process has been allotted, or a software one if the host has none.
fn usual_devices() -> Result<Vec<DeviceInfo>> {
    let mut all: Vec<_> = Adapter::all()?.iter().map(|adapter| adapter.info.clone()).collect();
    if all[0].kind == DeviceKind::Software {
        console::warn(format_args!(
            "no GPU was found, so this runs on the CPU through {}, which is slow. If there is a \
             GPU, install its Vulkan driver",
            all[0].name
        ));
        return Ok(vec![all.swap_remove(0)]);
    }
    all.retain(|info| info.kind != DeviceKind::Software);
    allotment::visible(all, |name| std::env::var(name).ok())
}
