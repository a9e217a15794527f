//! Which of this host's devices are used: those that the user names, or else the best ones.

use std::sync::Arc;

use super::visible::visible;
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::gpu::{Adapter, DeviceInfo, DeviceKind, Gpu, SystemFiles, UnseenCard};
use crate::setting::{DEVICE, Setting};

/// Opens the device with this number, or else the first that a run would take.
pub fn open_device(index: Option<usize>) -> Result<Arc<Gpu>> {
    Gpu::open(Adapter::numbered(index.map_or_else(default_device, Ok)?)?)
}

/// For a command that takes one device, where the user names none.
pub fn default_device() -> Result<usize> {
    Ok(default_devices(DEVICE)?[0].index)
}

fn all_devices() -> Result<Vec<DeviceInfo>> {
    Ok(Adapter::all()?.iter().map(Adapter::current_info).collect())
}

pub(super) fn named_devices(numbers: &[usize]) -> Result<Vec<DeviceInfo>> {
    let numbered = |&index| Adapter::numbered(index).map(Adapter::current_info);
    let named = numbers.iter().map(numbered).collect::<Result<Vec<_>>>()?;
    // Whoever names device 0 may take it for their card.
    let all = all_devices()?;
    if let Some(card) = UnseenCard::beside(&all).iter().find(|card| card.outclasses(all[0].kind)) {
        events::warn(Warning::BetterCardUnseen {
            device: named[0].to_string(),
            diagnosis: card.to_string(),
        });
    }
    Ok(named)
}

/// Every real GPU that this process has been allotted, or a software one if the host has none.
/// `setting` is how the user would name others.
pub(super) fn default_devices(setting: Setting) -> Result<Vec<DeviceInfo>> {
    let mut all = all_devices()?;
    let unseen = UnseenCard::beside(&all);
    refuse_stand_in(&all[0], &unseen, setting)?;
    if all[0].kind == DeviceKind::Software {
        events::warn(Warning::RunningOnCpu { driver: all[0].name.clone() });
        return Ok(vec![all.swap_remove(0)]);
    }
    for card in unseen.iter().filter(|card| card.is_within_reach()) {
        events::warn(Warning::UnseenCard { diagnosis: card.to_string() });
    }
    all.retain(|info| info.kind != DeviceKind::Software);
    visible(all, &SystemFiles::own(), |name| std::env::var(name).ok()).map_err(|error| {
        error.with_advice(format_args!(
            "Name a device with {setting}, as `motley devices` numbers them"
        ))
    })
}

/// Fails if the `best` device that Vulkan sees would only stand in for a card that it does not.
fn refuse_stand_in(best: &DeviceInfo, unseen: &[UnseenCard], setting: Setting) -> Result<()> {
    let better = unseen.iter().filter(|card| card.outclasses(best.kind));
    let diagnoses: Vec<_> = better.map(UnseenCard::to_string).collect();
    if diagnoses.is_empty() {
        return Ok(());
    }
    let stand_in = if best.kind == DeviceKind::Software { "CPU" } else { "integrated GPU" };
    Err(Error::input(format!(
        "{}.\nTo run on the {stand_in} instead, which is slow, ask for {} with {setting} {}",
        diagnoses.join(".\nAlso, "),
        best.name,
        best.index
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::vendor;
    use crate::setting::DEVICES;

    #[test]
    fn neither_the_cpu_nor_an_integrated_gpu_stands_in_for_an_unseen_card() {
        let refusal = |kind, files: &[(&str, &str)]| {
            let (system, _folder) = SystemFiles::made_up(files);
            let seen = [DeviceInfo { kind, ..DeviceInfo::made_up(0, vendor::INTEL) }];
            let unseen = UnseenCard::find(&system, &seen, |_| false);
            refuse_stand_in(&seen[0], &unseen, DEVICES).err().map(|error| error.to_string())
        };
        let both = [("/dev/nvidia0", ""), ("/dev/kfd", "")];
        let message = refusal(DeviceKind::Software, &both).unwrap();
        for word in ["/dev/nvidia0", "/dev/kfd", "CPU", &format!("{DEVICES} 0")] {
            assert!(message.contains(word), "{message}");
        }
        assert!(refusal(DeviceKind::Integrated, &both).unwrap().contains("integrated"));
        assert_eq!(refusal(DeviceKind::Integrated, &both[1..]), None);
        assert_eq!(refusal(DeviceKind::Discrete, &both), None);
        assert_eq!(refusal(DeviceKind::Software, &[]), None);
    }
}
