//! Hardware that a file describes. Times and memory are estimated from the model's shapes, since
//! nothing can be measured.

use std::num::NonZeroUsize;
use std::path::Path;

use serde::{Deserialize, Deserializer};

use super::layer_timing::head_workspace;
use crate::config::spelling::parse_size;
use crate::error::{Error, Result};
use crate::gpu::{Dtype, usable};
use crate::kernels::HeadBlocks;
use crate::model::{Layer, Model, Role};
use crate::planner::{DeviceProfile, LayerMemory, LinkProfile, PassTime, Workspace};
use crate::text_file;

/// Between two devices of one host: down one PCIe link and up another.
const LOCAL_LINK: LinkProfile = LinkProfile { bytes_per_second: 5e9, delay_seconds: 2e-4 };
/// What any pass of a layer costs, however few its tokens.
const PASS_SECONDS: f64 = 1e-4;
/// A norm and an update move about 40 bytes for each number, in the time of this much arithmetic.
const UPDATE_FLOPS: f64 = 2000.0;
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
#[serde(deny_unknown_fields)]
struct DescribedDevice {
    name: String,
    #[serde(deserialize_with = "quoted_size")]
    memory: u64,
    /// What a matrix product really reaches in the job's precision.
    tflops: f64,
    /// Without one, each device is a host of its own.
    host: Option<String>,
    count: Option<NonZeroUsize>,
}

impl DescribedDevice {
    fn count(&self) -> usize {
        self.count.map_or(1, usize::from)
    }
}

/// A bare number is more likely meant as gigabytes than as bytes, so it is refused.
fn quoted_size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    let text = String::deserialize(from).unwrap_or_default();
    parse_size(&text).map_err(|hint| serde::de::Error::custom(format!("{hint}, in quotes")))
}

/// What measuring a model on a described cluster would probably give.
pub struct Estimate {
    pub devices: Vec<DeviceProfile>,
    /// From each device to each.
    pub links: Vec<Vec<LinkProfile>>,
    /// The activations of each layer.
    pub layer_memory: Vec<LayerMemory>,
}

impl DescribedCluster {
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(&text_file::read(file)?).map_err(|error| error.within(file.display()))
    }

    /// `length` is the mean number of tokens in an example, and `wire` the type of sent gradients.
    pub fn estimate(&self, model: &Model, operands: Dtype, wire: Dtype, length: f64) -> Estimate {
        let estimate = |layer| estimate_layer(model, layer, operands, length);
        let layers: Vec<_> = model.layers.iter().map(estimate).collect();
        let all: Vec<_> =
            self.devices.iter().flat_map(|device| vec![device; device.count()]).collect();

        let mut devices = Vec::new();
        for (index, device) in all.iter().enumerate() {
            let flops = device.tflops * 1e12;
            let time =
                |work: f64| PassTime { fixed_seconds: PASS_SECONDS, token_seconds: work / flops };
            let first_on_host =
                all.iter().position(|other| other.host.is_some() && other.host == device.host);
            devices.push(DeviceProfile {
                name: device.name.clone(),
                memory_bytes: Some(usable(device.memory)),
                layers: layers.iter().map(|layer| layer.flops.map(time)).collect(),
                update_seconds: UPDATE_FLOPS / flops,
                exchange_seconds: wire.bytes() as f64 / LOCAL_LINK.bytes_per_second,
                host: first_on_host.unwrap_or(index),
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
        Estimate { devices, links, layer_memory: layers.iter().map(|layer| layer.memory).collect() }
    }

    fn parse(text: &str) -> Result<Self> {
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
        let counts = cluster.devices.iter().map(DescribedDevice::count);
        match counts.fold(0, usize::saturating_add) {
            1..=MOST_DEVICES => Ok(cluster),
            count => Err(Error::input(format!(
                "it must describe 1 to {MOST_DEVICES} devices, not {count}"
            ))),
        }
    }
}

struct LayerEstimate {
    /// The arithmetic of F, I and W for each token.
    flops: [f64; 3],
    memory: LayerMemory,
}

fn estimate_layer(model: &Model, layer: &Layer, operands: Dtype, length: f64) -> LayerEstimate {
    let specs = layer.parameters.iter().map(|&parameter| model.spec(parameter));
    let matrices: Vec<_> =
        specs.filter(|spec| spec.role == Role::Matrix).map(|spec| spec.stored_shape()).collect();
    let is_trained = model.adapter.is_none();
    let product: f64 = matrices.iter().map(|[rows, cols]| (2 * rows * cols) as f64).sum();
    let weight_product = if is_trained { product } else { 0.0 };
    let width = model.width.stored() as u64;
    let operand_bytes = operands.bytes() as u64;

    let is_embedding = !layer.has_input;
    if is_embedding {
        let memory =
            LayerMemory { weight_bytes: 4 * width, scratch_bytes: 4 * width, ..Default::default() };
        return LayerEstimate { flops: [width as f64; 3], memory };
    }
    let is_head = !layer.has_output;
    if is_head {
        let workspace =
            |&[ids, _]: &[usize; 2]| head_workspace(HeadBlocks::new(ids, is_trained), operands);
        let memory = LayerMemory {
            forward_bytes: (4 + operand_bytes) * width,
            weight_bytes: 0,
            // The head's input, and three gradients in f32 on the way back.
            scratch_bytes: (3 * 4 + operand_bytes) * width,
            workspace: matrices
                .iter()
                .map(workspace)
                .fold(Workspace::default(), Workspace::covering),
        };
        // All of the head's products are part of I.
        return LayerEstimate {
            flops: [width as f64, 2.0 * product + weight_product, 0.0],
            memory,
        };
    }
    // Each product keeps its input and its output.
    let kept_bytes =
        operand_bytes * matrices.iter().map(|[rows, cols]| (rows + cols) as u64).sum::<u64>();
    let attention = 2.0 * length * width as f64;
    let memory = LayerMemory {
        // The two copies of the residual stream are f32 in any precision.
        forward_bytes: kept_bytes + 2 * (4 - operand_bytes) * width,
        weight_bytes: kept_bytes,
        scratch_bytes: kept_bytes,
        workspace: Workspace::default(),
    };
    LayerEstimate {
        flops: [product + attention, product + 3.5 * attention, weight_product],
        memory,
    }
}
