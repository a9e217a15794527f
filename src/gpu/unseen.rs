//! Cards that Linux shows and Vulkan does not, each with the likely cause and its cure.

use std::fmt;
use std::fs::OpenOptions;
use std::io::ErrorKind;

use super::{DeviceInfo, DeviceKind, SystemFiles, vendor};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const MANIFEST_FOLDERS: [&str; 3] =
    ["/etc/vulkan/icd.d", "/usr/local/share/vulkan/icd.d", "/usr/share/vulkan/icd.d"];
/// These make the Vulkan loader pass over drivers that are installed.
const LOADER_VARIABLES: [&str; 4] = [
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
    "VK_LOADER_DRIVERS_SELECT",
    "VK_LOADER_DRIVERS_DISABLE",
];
/// WSL's one device file for all the GPUs of Windows.
const WSL_DEVICE: &str = "/dev/dxg";

/// How to find one vendor's cards, and what to advise about them.
#[derive(Debug)]
struct VendorProfile {
    name: &'static str,
    vendor: u32,
    /// The prefixes of its cards' PCI classes: 03 for displays, 12 for accelerators.
    classes: &'static [&'static str],
    /// A file of its kernel driver that belongs to no single card.
    control_file: Option<&'static str>,
    /// The prefixes of the file names of its Vulkan drivers' manifests.
    manifests: &'static [&'static str],
    how_to_pass_it_in: &'static str,
    how_to_install: &'static str,
    why_it_may_fail: &'static str,
}

const VENDORS: [VendorProfile; 3] = [
    VendorProfile {
        name: "NVIDIA",
        vendor: vendor::NVIDIA,
        classes: &["0x03"],
        control_file: Some("/dev/nvidiactl"),
        manifests: &["nvidia"],
        how_to_pass_it_in: "Start a container with --gpus all, and elsewhere see that nvidia-smi \
            lists the card",
        how_to_install: "On Ubuntu install libnvidia-gl-N, where N is the version that nvidia-smi \
            shows, and on Debian nvidia-vulkan-icd. Start a container with \
            NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics",
        why_it_may_fail: "Even without a display it needs libXext and libEGL (apt-get install \
            libxext6 libegl1), or else libEGL_nvidia.so.0 as the library_path in nvidia_icd.json. \
            A container needs `graphics` in NVIDIA_DRIVER_CAPABILITIES, and an updated driver needs \
            a reboot",
    },
    VendorProfile {
        name: "AMD",
        vendor: vendor::AMD,
        classes: &["0x03", "0x12"],
        control_file: Some("/dev/kfd"),
        manifests: &["radeon", "amd"],
        how_to_pass_it_in: "Start a container with --device /dev/dri",
        how_to_install: "Install Mesa's RADV (Debian and Ubuntu: mesa-vulkan-drivers)",
        why_it_may_fail: "A new card needs a recent Mesa, and Instinct accelerators have no Vulkan \
            driver",
    },
    VendorProfile {
        name: "Intel",
        vendor: vendor::INTEL,
        classes: &["0x03"],
        control_file: None,
        manifests: &["intel"],
        how_to_pass_it_in: "Start a container with --device /dev/dri",
        how_to_install: "Install Mesa's ANV (Debian and Ubuntu: mesa-vulkan-drivers)",
        why_it_may_fail: "A new card needs a recent Mesa",
    },
];

/// A card that Vulkan does not see. It stands for all the cards of a vendor that has none among the
/// adapters. A vendor with one adapter is not reported, because a scheduler hides the cards that it
/// has allotted to others.
#[derive(Debug)]
pub struct UnseenCard {
    /// The file or the PCI address that shows it.
    evidence: String,
    /// None under WSL, which does not tell the vendor.
    diagnosis: Option<Diagnosis>,
}

#[derive(Clone, Copy, Debug)]
struct Diagnosis {
    profile: &'static VendorProfile,
    cause: UnseenCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum UnseenCause {
    NoKernelDriver,
    NoDeviceFile,
    NoPermission,
    LoaderVariable(&'static str),
    NoVulkanDriver,
    VulkanDriverFails,
}

impl UnseenCard {
    /// The unseen cards of this host, given that its adapters are `seen`.
    pub fn beside(seen: &[DeviceInfo]) -> Vec<Self> {
        let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        Self::find(&SystemFiles::own(), seen, is_set)
    }

    pub fn find(
        system: &SystemFiles,
        seen: &[DeviceInfo],
        is_set: impl Fn(&str) -> bool,
    ) -> Vec<Self> {
        let real: Vec<_> = seen.iter().filter(|info| info.kind != DeviceKind::Software).collect();
        if real.is_empty() && system.locate(WSL_DEVICE).exists() {
            return vec![Self { evidence: WSL_DEVICE.into(), diagnosis: None }];
        }
        let unseen =
            VENDORS.iter().filter(|profile| real.iter().all(|own| own.vendor != profile.vendor));
        unseen.filter_map(|profile| profile.examine(system, &is_set)).collect()
    }

    /// Whether this process may use the card, so that only its Vulkan driver is missing.
    pub fn is_within_reach(&self) -> bool {
        use UnseenCause::{NoDeviceFile, NoKernelDriver, NoPermission};
        let cause = self.diagnosis.map(|diagnosis| diagnosis.cause);
        !matches!(cause, Some(NoKernelDriver | NoDeviceFile | NoPermission))
    }

    /// Whether it is certainly much faster than a device of this kind. Only AMD's and Intel's GPUs
    /// may be integrated ones themselves.
    pub fn outclasses(&self, kind: DeviceKind) -> bool {
        let is_nvidia =
            self.diagnosis.is_some_and(|diagnosis| diagnosis.profile.vendor == vendor::NVIDIA);
        match kind {
            DeviceKind::Software => true,
            DeviceKind::Integrated => is_nvidia && self.is_within_reach(),
            DeviceKind::Discrete => false,
        }
    }
}

impl VendorProfile {
    /// Finds a card of this vendor and why Vulkan does not see it. Returns None if the host has no
    /// such card.
    fn examine(
        &'static self,
        system: &SystemFiles,
        is_set: impl Fn(&str) -> bool,
    ) -> Option<UnseenCard> {
        let files = self.device_files(system);
        let is_forbidden = |file: &str| {
            let opened = OpenOptions::new().read(true).write(true).open(system.locate(file));
            opened.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        };
        let control_file = self.control_file.filter(|file| system.locate(file).exists());
        let (evidence, cause) = if let Some(file) = files.iter().find(|file| !is_forbidden(file)) {
            (file.clone(), self.fault_of_vulkan(system, is_set))
        } else if let Some(file) = files.first() {
            (file.clone(), UnseenCause::NoPermission)
        } else if let Some(file) = control_file {
            (file.into(), UnseenCause::NoDeviceFile)
        } else {
            self.card_on_the_bus(system)?
        };
        Some(UnseenCard { evidence, diagnosis: Some(Diagnosis { profile: self, cause }) })
    }

    /// The device files through which a Vulkan driver reaches this vendor's cards.
    fn device_files(&self, system: &SystemFiles) -> Vec<String> {
        let is_nvidia_card = |name: &String| {
            let number = name.strip_prefix("nvidia").and_then(|rest| rest.parse::<u32>().ok());
            self.vendor == vendor::NVIDIA && number.is_some()
        };
        let is_render_node = |name: &String| {
            name.starts_with("renderD")
                && self.made(system, &format!("/sys/class/drm/{name}/device"))
        };
        let cards = system.list("/dev").into_iter().filter(is_nvidia_card);
        let nodes = system.list("/dev/dri").into_iter().filter(is_render_node);
        let nodes = nodes.map(|name| format!("/dev/dri/{name}"));
        cards.map(|name| format!("/dev/{name}")).chain(nodes).collect()
    }

    fn card_on_the_bus(&self, system: &SystemFiles) -> Option<(String, UnseenCause)> {
        system.list(PCI_DEVICES).into_iter().find_map(|address| {
            let folder = format!("{PCI_DEVICES}/{address}");
            let class = system.read(format!("{folder}/class"))?;
            let is_gpu = self.classes.iter().any(|start| class.starts_with(start));
            if !is_gpu || !self.made(system, &folder) {
                return None;
            }
            let properties = system.read(format!("{folder}/uevent")).unwrap_or_default();
            let cause = match properties.lines().find_map(|line| line.strip_prefix("DRIVER=")) {
                // It has been set aside for a virtual machine.
                Some("vfio-pci" | "pci-stub") => return None,
                Some(_) => UnseenCause::NoDeviceFile,
                None => UnseenCause::NoKernelDriver,
            };
            Some((format!("PCI {address}"), cause))
        })
    }

    /// Whether this vendor made the device that has this folder in `/sys`.
    fn made(&self, system: &SystemFiles, folder: &str) -> bool {
        system.read(format!("{folder}/vendor")) == Some(format!("{:#06x}", self.vendor))
    }

    fn fault_of_vulkan(&self, system: &SystemFiles, is_set: impl Fn(&str) -> bool) -> UnseenCause {
        let mut manifests = MANIFEST_FOLDERS.iter().flat_map(|folder| system.list(folder));
        if !manifests.any(|name| self.manifests.iter().any(|start| name.starts_with(start))) {
            return UnseenCause::NoVulkanDriver;
        }
        let variable = LOADER_VARIABLES.into_iter().find(|name| is_set(name));
        variable.map_or(UnseenCause::VulkanDriverFails, UnseenCause::LoaderVariable)
    }
}

impl fmt::Display for UnseenCard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let evidence = &self.evidence;
        let Some(Diagnosis { profile, cause }) = self.diagnosis else {
            return write!(
                f,
                "this host has a GPU ({evidence}) that Vulkan does not see. WSL has no Vulkan \
                 driver that Motley can use, so run Motley on Windows itself"
            );
        };
        write!(f, "this host has an {} GPU ({evidence}) that Vulkan does not see. ", profile.name)?;
        match cause {
            UnseenCause::NoKernelDriver => {
                write!(f, "No kernel driver has taken it: install {}'s, and reboot", profile.name)
            }
            UnseenCause::NoDeviceFile => {
                write!(f, "The card has no device file here. {}", profile.how_to_pass_it_in)
            }
            UnseenCause::NoPermission => write!(
                f,
                "This process may not open that file. Join its group, usually render or video, \
                 or ask your scheduler for a GPU"
            ),
            UnseenCause::LoaderVariable(name) => {
                write!(f, "{name} decides which drivers are loaded: unset it")
            }
            UnseenCause::NoVulkanDriver => {
                write!(f, "Its Vulkan driver is not installed. {}", profile.how_to_install)
            }
            UnseenCause::VulkanDriverFails => write!(
                f,
                "Its Vulkan driver is installed but offers no device. {}. The Vulkan loader \
                 (libvulkan1) tells more under VK_LOADER_DEBUG=error,warn",
                profile.why_it_may_fail
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NVIDIA_FILE: (&str, &str) = ("/dev/nvidia3", "");
    const NVIDIA_MANIFEST: (&str, &str) = ("/etc/vulkan/icd.d/nvidia_icd.json", "");
    const AMD_NODE: [(&str, &str); 2] =
        [("/dev/dri/renderD129", ""), ("/sys/class/drm/renderD129/device/vendor", "0x1002")];

    fn find(files: &[(&str, &str)], seen: &[DeviceInfo], variable: &str) -> Vec<UnseenCard> {
        let (system, _folder) = SystemFiles::made_up(files);
        UnseenCard::find(&system, seen, |name| name == variable)
    }

    #[track_caller]
    fn assert_says(found: &[UnseenCard], words: &[&str]) {
        assert_eq!(found.len(), 1, "{found:?}");
        let text = found[0].to_string();
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }

    #[cfg(unix)]
    fn on_the_bus(vendor: &str, class: &str, properties: &str) -> Vec<UnseenCard> {
        let files = [
            ("/sys/bus/pci/devices/0000:41:00.0/vendor", vendor),
            ("/sys/bus/pci/devices/0000:41:00.0/class", class),
            ("/sys/bus/pci/devices/0000:41:00.0/uevent", properties),
        ];
        find(&files, &[], "")
    }

    #[test]
    fn the_message_blames_the_vulkan_driver_for_a_device_file_without_an_adapter() {
        let words = ["NVIDIA", "/dev/nvidia3", "not installed", "graphics"];
        assert_says(&find(&[NVIDIA_FILE], &[], ""), &words);
        let installed = [NVIDIA_FILE, NVIDIA_MANIFEST];
        assert_says(&find(&installed, &[], ""), &["libXext", "libEGL_nvidia.so.0"]);
        assert_says(&find(&installed, &[], "VK_ICD_FILENAMES"), &["VK_ICD_FILENAMES", "unset"]);
        assert_says(&find(&AMD_NODE, &[], ""), &["AMD", "/dev/dri/renderD129", "RADV"]);
    }

    #[test]
    fn a_container_for_rocm_and_wsl_get_messages_of_their_own() {
        assert_says(&find(&[("/dev/kfd", "")], &[], ""), &["/dev/kfd", "--device /dev/dri"]);
        assert_says(&find(&[("/dev/dxg", "")], &[], ""), &["/dev/dxg", "Windows"]);
    }

    /// This test needs colons in file names, which Windows does not allow.
    #[cfg(unix)]
    #[test]
    fn the_message_names_a_card_without_a_device_file_by_its_address() {
        assert_says(&on_the_bus("0x10de", "0x030200", ""), &["0000:41:00.0", "No kernel driver"]);
        let bound = on_the_bus("0x10de", "0x030000", "DRIVER=nvidia\nPCI_CLASS=30000");
        assert_says(&bound, &["--gpus all"]);
        assert!(bound[0].outclasses(DeviceKind::Software));
        assert!(!bound[0].outclasses(DeviceKind::Integrated) && !bound[0].is_within_reach());

        // These are a GPU for a virtual machine, a server's console, a card's sound device, and a
        // neural accelerator.
        for (vendor, class, properties) in [
            ("0x10de", "0x030000", "DRIVER=vfio-pci"),
            ("0x1a03", "0x030000", "DRIVER=ast"),
            ("0x10de", "0x040300", ""),
            ("0x8086", "0x120000", ""),
        ] {
            assert!(on_the_bus(vendor, class, properties).is_empty(), "{vendor} {class}");
        }
    }

    #[test]
    fn only_vendors_without_an_adapter_get_a_message() {
        let files =
            [&AMD_NODE[..], &[NVIDIA_FILE, ("/dev/nvidia4", ""), ("/dev/dxg", "")]].concat();
        let [nvidia, amd] = [vendor::NVIDIA, vendor::AMD].map(|id| DeviceInfo::made_up(0, id));
        assert_says(&find(&files, std::slice::from_ref(&nvidia), ""), &["AMD"]);
        assert!(find(&files, &[nvidia, amd], "").is_empty());
        assert!(find(&[("/dev/nvidia-caps/nvidia-cap1", ""), NVIDIA_MANIFEST], &[], "").is_empty());
    }
}
