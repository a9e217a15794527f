//! What a host brings to a job.

use std::net::IpAddr;
use std::sync::LazyLock;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::addresses;
use super::visible::visible;
use crate::console;
use crate::error::{Error, Result};
use crate::gpu::{Adapter, DeviceInfo, DeviceKind, SystemFiles, UnseenCard, host_memory};

/// Hosts on one machine share its memory and its network card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    /// Names alone repeat.
    addresses: Vec<IpAddr>,
    /// What this host's process may have of it.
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
        let devices = match devices {
            [] => default_devices("--devices")?,
            named => named_devices(named)?,
        };
        if ![0, 1, devices.len()].contains(&memory.len()) {
            return Err(Error::input(format!(
                "--memory has {} sizes for {} workers: give one, or one for each",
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
}

fn remark_on_memory(info: &DeviceInfo) {
    match (info.budget(), info.free_bytes) {
        (None, _) => console::warn(format_args!(
            "the driver of {info} does not tell its memory, so the plan may not fit. Give it with \
             --memory"
        )),
        (Some(budget), Some(free)) if info.is_crowded() => console::note(format_args!(
            "Other programs leave {} of the memory of {info}, so a plan may take {}",
            ByteSize(free),
            ByteSize(budget)
        )),
        _ => {}
    }
}

/// For a command that takes one device, where `--device` names none.
pub fn default_device() -> Result<usize> {
    Ok(default_devices("--device")?[0].index)
}

fn all_devices() -> Result<Vec<DeviceInfo>> {
    Ok(Adapter::all()?.iter().map(Adapter::current_info).collect())
}

fn named_devices(numbers: &[usize]) -> Result<Vec<DeviceInfo>> {
    let numbered = |&index| Adapter::numbered(index).map(Adapter::current_info);
    let named = numbers.iter().map(numbered).collect::<Result<Vec<_>>>()?;
    // Whoever names device 0 may take it for their card.
    let all = all_devices()?;
    if let Some(card) = UnseenCard::beside(&all).iter().find(|card| card.outclasses(all[0].kind)) {
        console::warn(format_args!("this runs on {}, as asked, but {card}", named[0]));
    }
    Ok(named)
}

/// Every real GPU that this process has been allotted, or a software one if the host has none.
/// `flag` is how the user would name others.
fn default_devices(flag: &str) -> Result<Vec<DeviceInfo>> {
    let mut all = all_devices()?;
    let unseen = UnseenCard::beside(&all);
    refuse_stand_in(&all[0], &unseen, flag)?;
    if all[0].kind == DeviceKind::Software {
        console::warn(format_args!(
            "no GPU was found, so this runs on the CPU through {}, which is slow. If there is a \
             GPU, install its Vulkan driver",
            all[0].name
        ));
        return Ok(vec![all.swap_remove(0)]);
    }
    unseen.iter().filter(|card| card.is_within_reach()).for_each(console::warn);
    all.retain(|info| info.kind != DeviceKind::Software);
    visible(all, &SystemFiles::own(), |name| std::env::var(name).ok()).map_err(|cause| {
        Error::input(format!(
            "{cause}. Name a device with {flag}, as `motley devices` numbers them"
        ))
    })
}

/// Fails if the `best` device that Vulkan sees would only stand in for a card that it does not.
fn refuse_stand_in(best: &DeviceInfo, unseen: &[UnseenCard], flag: &str) -> Result<()> {
    let better = unseen.iter().filter(|card| card.outclasses(best.kind));
    let diagnoses: Vec<_> = better.map(UnseenCard::to_string).collect();
    if diagnoses.is_empty() {
        return Ok(());
    }
    let stand_in = if best.kind == DeviceKind::Software { "CPU" } else { "integrated GPU" };
    Err(Error::input(format!(
        "{}.\nTo run on the {stand_in} instead, which is slow, ask for {} with {flag} {}",
        diagnoses.join(".\nAlso, "),
        best.name,
        best.index
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::vendor;

    #[test]
    fn neither_the_cpu_nor_an_integrated_gpu_stands_in_for_an_unseen_card() {
        let refusal = |kind, files: &[(&str, &str)]| {
            let (system, _folder) = SystemFiles::made_up(files);
            let seen = [DeviceInfo { kind, ..DeviceInfo::made_up(0, vendor::INTEL) }];
            let unseen = UnseenCard::find(&system, &seen, |_| false);
            refuse_stand_in(&seen[0], &unseen, "--devices").err().map(|error| error.to_string())
        };
        let both = [("/dev/nvidia0", ""), ("/dev/kfd", "")];
        let message = refusal(DeviceKind::Software, &both).unwrap();
        for word in ["/dev/nvidia0", "/dev/kfd", "CPU", "--devices 0"] {
            assert!(message.contains(word), "{message}");
        }
        assert!(refusal(DeviceKind::Integrated, &both).unwrap().contains("integrated"));
        assert_eq!(refusal(DeviceKind::Integrated, &both[1..]), None);
        assert_eq!(refusal(DeviceKind::Discrete, &both), None);
        assert_eq!(refusal(DeviceKind::Software, &[]), None);
    }
}
