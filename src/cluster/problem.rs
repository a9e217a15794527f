//! A job and its devices in the planner's terms.

use std::sync::Arc;

use bytesize::ByteSize;

use super::{Settings, profile};
use crate::error::{Error, Result};
use crate::gpu::{Adapter, Dtype};
use crate::kernels::matmul::Matmuls;
use crate::model::{Model, ParameterSpec};
use crate::optim::Rule;
use crate::schedule::{DeviceProfile, Hardware, LayerSize, ParameterSize, Workload};

/// The rest is for the driver, staging buffers, the desktop and rounding.
const USABLE_MEMORY: f64 = 0.85;

/// The tokens that go into a model for one example.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub mean: f64,
    pub most: usize,
}

/// `activations` holds each layer's bytes as in [`profile::LayerFigures`], if they are known yet.
pub fn workload(
    model: &Model,
    settings: &Settings,
    operands: Dtype,
    lengths: Lengths,
    activations: &[[u64; 3]],
) -> Workload {
    let moments = if settings.rule() == Rule::Sgd { 0 } else { 8 };
    let parameters = model.parameters.iter().map(|spec| {
        let (working, trained) = (spec.working_dtype(operands), u64::from(!spec.frozen));
        ParameterSize {
            numbers: spec.stored_len() as u64,
            working_bytes: working.bytes() as u64,
            gradient_bytes: trained * 4,
            state_bytes: trained * (moments + if working == Dtype::F32 { 0 } else { 4 }),
            state_bytes_without_barrier: trained * (moments + 4),
        }
    });
    let layers = model.layers.iter().enumerate().map(|(index, layer)| {
        let [forward_bytes, weight_bytes, scratch_bytes] =
            activations.get(index).copied().unwrap_or_default();
        let parameters = layer.parameters.iter().map(|parameter| parameter.0).collect();
        LayerSize {
            name: layer.name.clone(),
            parameters,
            forward_bytes,
            weight_bytes,
            scratch_bytes,
        }
    });
    Workload {
        layers: layers.collect(),
        parameters: parameters.collect(),
        batch_size: settings.batch_size,
        mean_tokens: lengths.mean,
        most_tokens: lengths.most,
        boundary_bytes: 4 * model.width.stored() as u64,
        wire_bytes: settings.wire(operands).bytes() as u64,
    }
}

pub fn usable(memory_bytes: u64) -> u64 {
    (memory_bytes as f64 * USABLE_MEMORY) as u64
}

/// What each worker may take. Workers on one adapter share its memory equally.
pub fn memory(settings: &Settings, adapters: &[&Adapter]) -> Result<Vec<Option<u64>>> {
    let sharers = |own: &Adapter| {
        adapters.iter().filter(|other| other.info.index == own.info.index).count() as u64
    };
    match settings.memory[..] {
        [] => Ok(adapters
            .iter()
            .map(|own| own.info.memory_bytes.map(|bytes| usable(bytes) / sharers(own)))
            .collect()),
        [each] => Ok(vec![Some(each); adapters.len()]),
        _ if settings.memory.len() == adapters.len() => {
            Ok(settings.memory.iter().copied().map(Some).collect())
        }
        _ => Err(Error::input(format!(
            "--memory has {} sizes for {} workers: give one, or one for each",
            settings.memory.len(),
            adapters.len()
        ))),
    }
}

pub fn check_buffers(model: &Model, operands: Dtype, largest: u64, device: &str) -> Result<()> {
    let bytes = |spec: &ParameterSpec| {
        (if spec.frozen { operands.bytes() } else { 4 } * spec.stored_len()) as u64
    };
    match model.parameters.iter().find(|spec| bytes(spec) > largest) {
        None => Ok(()),
        Some(spec) => Err(Error::input(format!(
            "the model is too large for {device}: {} takes {}, and its driver \
             allows buffers of {}. Use a smaller model, or leave the device out with --devices",
            spec.name(),
            ByteSize(bytes(spec)),
            ByteSize(largest)
        ))),
    }
}

pub fn measure(
    model: &Model,
    settings: &Settings,
    offered: &[Arc<Matmuls>],
    memory: &[Option<u64>],
    lengths: Lengths,
) -> Result<(Workload, Hardware)> {
    let (mut devices, mut staging, mut figures) =
        (Vec::<DeviceProfile>::new(), Vec::new(), Vec::new());
    for (index, device) in offered.iter().enumerate() {
        // Equal cards get equal figures, or noise would split their work unequally.
        let first = offered.iter().position(|other| other.fingerprint() == device.fingerprint());
        let sharers = offered.iter().filter(|other| Arc::ptr_eq(other, device)).count() as f64;
        let twin = &offered[first.unwrap_or(index)];
        figures = profile::layers(model, twin, lengths.mean.ceil() as usize)?;
        staging.push(profile::staging_seconds(twin)?);
        devices.push(DeviceProfile {
            name: format!("{}: {}", device.gpu().info.index, device.gpu().info.name),
            memory_bytes: memory[index],
            layers: figures.iter().map(|layer| layer.times(sharers)).collect(),
            update_seconds: profile::update_seconds(twin, settings.rule())? * sharers,
            host: 0,
        });
    }
    let wire =
        if offered.len() > 1 { profile::wire_seconds(settings.transport)? } else { [0.0; 2] };
    let links = staging
        .iter()
        .map(|&from| staging.iter().map(|&to| profile::link(from, wire, to)).collect());
    let activations: Vec<_> = figures.iter().map(|layer| layer.bytes).collect();
    let workload = workload(model, settings, offered[0].operands(), lengths, &activations);
    Ok((workload, Hardware { devices, links: links.collect() }))
}
