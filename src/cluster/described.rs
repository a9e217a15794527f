//! Planning for hardware that a file describes. Times and memory are estimated from the model's
//! shapes, since nothing can be measured.

use std::num::NonZeroUsize;
use std::path::Path;

use serde::{Deserialize, Deserializer};

use super::Settings;
use super::problem::{self, Lengths};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::HeadBlocks;
use crate::model::{Layer, Model, Role};
use crate::planner::{
    DeviceProfile, Forecast, Hardware, LayerMemory, LinkProfile, PassTime, Workspace,
};
use crate::schedule::{self};
use crate::text_file;

/// Between two devices of one host: down one PCIe link and up another.
const LOCAL_LINK: LinkProfile = LinkProfile { bytes_per_second: 5e9, delay_seconds: 2e-4 };
const PASS_SECONDS: f64 = 1e-4;
/// A norm and an update move about 40 bytes for each number.
const UPDATE_FLOPS: f64 = 2000.0;
const MOST_DEVICES: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cluster {
    #[serde(default)]
    network: Network,
    device: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct Network {
    gigabits: f64,
    #[serde(alias = "delay_ms")]
    delay_ms: f64,
}

impl Default for Network {
    fn default() -> Self {
        Self { gigabits: 1.0, delay_ms: 0.3 }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Device {
    name: String,
    #[serde(deserialize_with = "size")]
    memory: u64,
    /// What a matrix product really reaches in the job's precision.
    tflops: f64,
    /// Without one, each device is a host of its own.
    host: Option<String>,
    count: Option<NonZeroUsize>,
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    // A bare number is more likely meant as gigabytes than as bytes, so it is refused too.
    let text = String::deserialize(deserializer).unwrap_or_default();
    super::settings::bytes(&text)
        .map_err(|hint| serde::de::Error::custom(format!("{hint}, in quotes")))
}

/// The arithmetic of F, I and W for each token, and the memory as a measurement would give it.
fn estimate(model: &Model, layer: &Layer, operands: Dtype, length: f64) -> ([f64; 3], LayerMemory) {
    let specs = layer.parameters.iter().map(|&parameter| model.spec(parameter));
    let shapes: Vec<_> =
        specs.filter(|spec| spec.role == Role::Matrix).map(|spec| spec.stored_shape()).collect();
    let is_trained = model.adapter.is_none();
    let product: f64 = shapes.iter().map(|[rows, cols]| (2 * rows * cols) as f64).sum();
    let weight_product = if is_trained { product } else { 0.0 };
    let (width, bytes) = (model.width.stored() as u64, operands.bytes() as u64);
    if !layer.has_input {
        let memory =
            LayerMemory { weight_bytes: 4 * width, scratch_bytes: 4 * width, ..Default::default() };
        return ([width as f64; 3], memory);
    }
    if !layer.has_output {
        let workspace = |&[ids, _]: &[usize; 2]| {
            problem::head_workspace(HeadBlocks::new(ids, is_trained), operands)
        };
        let memory = LayerMemory {
            forward_bytes: (4 + bytes) * width,
            weight_bytes: 0,
            // The head's input, and three gradients in f32 on the way back.
            scratch_bytes: (3 * 4 + bytes) * width,
            workspace: shapes.iter().map(workspace).fold(Workspace::default(), Workspace::covering),
        };
        // All of the head's products are part of I.
        return ([width as f64, 2.0 * product + weight_product, 0.0], memory);
    }
    let ends = bytes * shapes.iter().map(|[rows, cols]| (rows + cols) as u64).sum::<u64>();
    let attention = 2.0 * length * width as f64;
    let memory = LayerMemory {
        forward_bytes: ends + 2 * (4 - bytes) * width,
        weight_bytes: ends,
        scratch_bytes: ends,
        workspace: Workspace::default(),
    };
    ([product + attention, product + 3.5 * attention, weight_product], memory)
}

pub fn forecast(
    file: &Path,
    model: &Model,
    settings: &Settings,
    lengths: Lengths,
) -> Result<(Forecast, Dtype)> {
    let cluster = read(&text_file::read(file)?).map_err(|error| error.within(file.display()))?;
    let operands = settings.precision.pinned().unwrap_or(Dtype::F16);
    let estimates: Vec<_> =
        model.layers.iter().map(|layer| estimate(model, layer, operands, lengths.mean)).collect();
    let activations: Vec<_> = estimates.iter().map(|(_, memory)| *memory).collect();
    let workload = problem::workload(model, settings, operands, lengths, &activations);

    let all: Vec<_> = cluster
        .device
        .iter()
        .flat_map(|device| vec![device; device.count.map_or(1, usize::from)])
        .collect();
    let profile = |(index, device): (usize, &&Device)| {
        let flops = device.tflops * 1e12;
        let time =
            |work: f64| PassTime { fixed_seconds: PASS_SECONDS, token_seconds: work / flops };
        let named_host =
            all.iter().position(|other| other.host.is_some() && other.host == device.host);
        DeviceProfile {
            name: device.name.clone(),
            memory_bytes: Some(crate::gpu::usable(device.memory)),
            layers: estimates.iter().map(|(work, _)| work.map(time)).collect(),
            update_seconds: UPDATE_FLOPS / flops,
            exchange_seconds: workload.wire_bytes as f64 / LOCAL_LINK.bytes_per_second,
            host: named_host.unwrap_or(index),
        }
    };
    let devices: Vec<_> = all.iter().enumerate().map(profile).collect();
    let Network { gigabits, delay_ms } = cluster.network;
    let network =
        LinkProfile { bytes_per_second: gigabits * 1e9 / 8.0, delay_seconds: delay_ms / 1e3 };
    let link = |from: &DeviceProfile, to: &DeviceProfile| {
        if from.host == to.host { LOCAL_LINK } else { network }
    };
    let links =
        devices.iter().map(|from| devices.iter().map(|to| link(from, to)).collect()).collect();
    let hardware = Hardware { devices, links, margin_exponent: problem::DOUBT };
    Ok((crate::planner::plan(&workload, &hardware, &settings.pins()?)?.1, operands))
}

fn read(text: &str) -> Result<Cluster> {
    let cluster: Cluster = text_file::parse_toml(text)?;
    let sane = |value: f64| (1e-6..1e9).contains(&value);
    if let Some(device) = cluster.device.iter().find(|device| !sane(device.tflops)) {
        return Err(Error::input(format!("the tflops of {} must be above 0", device.name)));
    }
    if !sane(cluster.network.gigabits) || !sane(cluster.network.delay_ms + 1e-6) {
        return Err(Error::input(
            "the network's gigabits must be above 0, and its delay-ms at least 0",
        ));
    }
    let count = cluster
        .device
        .iter()
        .fold(0, |sum, device| device.count.map_or(1, usize::from).saturating_add(sum));
    match count {
        1..=MOST_DEVICES => Ok(cluster),
        _ => {
            Err(Error::input(format!("it must describe 1 to {MOST_DEVICES} devices, not {count}")))
        }
    }
}
