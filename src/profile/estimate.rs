//! Hardware that a file describes. Times are estimated from the model's shapes, since
//! nothing can be measured.

use std::num::NonZeroUsize;
use std::path::Path;

use serde::{Deserialize, Deserializer};

use crate::config::spelling::parse_size;
use crate::error::{Error, Result};
use crate::gpu::{Dtype, usable};
use crate::model::{Layer, Model, Role};
use crate::planner::{DeviceProfile, HostMemory, LinkProfile, PassTime};
use crate::text_file;

/// Between two devices of one host: down one PCIe link and up another.
const LOCAL_LINK: LinkProfile = LinkProfile { bytes_per_second: 5e9, delay_seconds: 2e-4 };
/// What any pass of a layer costs, however few its tokens.
const PASS_SECONDS: f64 = 1e-4;
/// A norm and an update move about 40 bytes for each number, in the time of this much arithmetic.
const UPDATE_FLOPS: f64 = 2000.0;
/// What a copy reaches over 16 lanes of PCIe 3, or 8 of PCIe 4.
const BUS_BYTES_PER_SECOND: f64 = 12e9;
const USUAL_HOST_MEMORY: u64 = 64 << 30;
const MOST_DEVICES: usize = 256;

/// The contents of a cluster file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DescribedCluster {
    #[serde(default)]
    network: DescribedNetwork,
    #[serde(rename = "device")]
    devices: Vec<DescribedDevice>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct DescribedNetwork {
    gigabits: f64,
    #[serde(alias = "delay_ms")]
    delay_ms: f64,
}

impl Default for DescribedNetwork {
    fn default() -> Self {
        Self { gigabits: 1.0, delay_ms: 0.3 }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct DescribedDevice {
    name: String,
    #[serde(deserialize_with = "quoted_size")]
    memory: u64,
    /// What a matrix product really reaches in the job's precision.
    tflops: f64,
    /// Without one, each device is a host of its own.
    host: Option<String>,
    /// The memory of that host. Any one of its devices may give it.
    #[serde(default, alias = "host_memory", deserialize_with = "some_quoted_size")]
    host_memory: Option<u64>,
    count: Option<NonZeroUsize>,
}

impl DescribedDevice {
    fn count(&self) -> usize {
        self.count.map_or(1, usize::from)
    }

    fn shares_host_with(&self, other: &Self) -> bool {
        self.host.is_some() && self.host == other.host
    }
}

/// A bare number is more likely meant as gigabytes than as bytes, so it is refused.
fn quoted_size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    let text = String::deserialize(from).unwrap_or_default();
    parse_size(&text).map_err(|hint| serde::de::Error::custom(format!("{hint}, in quotes")))
}

fn some_quoted_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    quoted_size(from).map(Some)
}

/// What measuring a model on a described cluster would probably give.
pub struct Estimate {
    pub devices: Vec<DeviceProfile>,
    /// From each device to each.
    pub links: Vec<Vec<LinkProfile>>,
}

impl DescribedCluster {
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(&text_file::read(file)?).map_err(|error| error.within(file.display()))
    }

    /// `length` is the mean number of tokens in an example, and `wire` the type of sent gradients.
    pub fn estimate(&self, model: &Model, wire: Dtype, length: f64) -> Estimate {
        let estimate = |layer| layer_flops(model, layer, length);
        let layers: Vec<_> = model.layers.iter().map(estimate).collect();
        let all: Vec<_> =
            self.devices.iter().flat_map(|device| vec![device; device.count()]).collect();

        let mut devices = Vec::new();
        for (index, device) in all.iter().enumerate() {
            let flops = device.tflops * 1e12;
            let time =
                |work: f64| PassTime { fixed_seconds: PASS_SECONDS, token_seconds: work / flops };
            let first_on_host = all.iter().position(|other| other.shares_host_with(device));
            let on_host = all.iter().filter(|other| other.shares_host_with(device));
            let host_bytes =
                device.host_memory.or(on_host.clone().find_map(|other| other.host_memory));
            let host_memory = HostMemory {
                bytes: usable(host_bytes.unwrap_or(USUAL_HOST_MEMORY))
                    / on_host.count().max(1) as u64,
                holds_device: false,
                byte_seconds: BUS_BYTES_PER_SECOND.recip(),
            };
            devices.push(DeviceProfile {
                name: device.name.clone(),
                memory_bytes: Some(usable(device.memory)),
                layers: layers.iter().map(|layer| layer.map(time)).collect(),
                update_seconds: UPDATE_FLOPS / flops,
                exchange_seconds: wire.bytes() as f64 / LOCAL_LINK.bytes_per_second,
                host: first_on_host.unwrap_or(index),
                host_memory,
            });
        }

        let network = LinkProfile {
            bytes_per_second: self.network.gigabits * 1e9 / 8.0,
            delay_seconds: self.network.delay_ms / 1e3,
        };
        let links_from = |from: &DeviceProfile| {
            devices
                .iter()
                .map(|to| if from.host == to.host { LOCAL_LINK } else { network })
                .collect()
        };
        let links = devices.iter().map(links_from).collect();
        Estimate { devices, links }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let cluster: Self = text_file::parse_toml(text)?;
        let is_sane = |value: f64| (1e-6..1e9).contains(&value);
        if let Some(device) = cluster.devices.iter().find(|device| !is_sane(device.tflops)) {
            return Err(Error::input(format!("the tflops of {} must be above 0", device.name)));
        }
        if !is_sane(cluster.network.gigabits) || !is_sane(cluster.network.delay_ms + 1e-6) {
            return Err(Error::input(
                "the network's gigabits must be above 0, and its delay-ms at least 0",
            ));
        }
        let sized = || cluster.devices.iter().filter(|device| device.host_memory.is_some());
        let is_contradicted = |device: &&DescribedDevice| {
            sized().any(|other| {
                other.shares_host_with(device) && other.host_memory != device.host_memory
            })
        };
        if let Some(host) = sized().find(is_contradicted).and_then(|device| device.host.as_ref()) {
            return Err(Error::input(format!("the host {host} has two sizes of host-memory")));
        }
        let counts = cluster.devices.iter().map(DescribedDevice::count);
        match counts.fold(0, usize::saturating_add) {
            1..=MOST_DEVICES => Ok(cluster),
            count => Err(Error::input(format!(
                "it must describe 1 to {MOST_DEVICES} devices, not {count}"
            ))),
        }
    }
}

/// The arithmetic of F, I and W for each token.
fn layer_flops(model: &Model, layer: &Layer, length: f64) -> [f64; 3] {
    let matrices =
        layer.parameters.iter().filter(|&&parameter| model.spec(parameter).role == Role::Matrix);
    let active = |&matrix| model.spec(matrix).stored_len() as f64 * layer.cost.active_share(matrix);
    let product = 2.0 * matrices.map(active).sum::<f64>();
    let weight_product = if model.adapter.is_none() { product } else { 0.0 };
    let width = model.width.stored() as f64;
    let mixing = layer.cost.mixing.flops(length);
    match (layer.has_input, layer.has_output) {
        (false, _) => [width; 3],
        // All of the head's products are part of I. For pairs, F makes the logits as well.
        (_, false) if model.objective.is_some() => [product, 2.0 * product + weight_product, 0.0],
        (_, false) => [width, 2.0 * product + weight_product, 0.0],
        _ => [product + mixing, product + 3.5 * mixing, weight_product],
    }
}
