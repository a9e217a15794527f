//! A job and its devices in the planner's terms.

use bytesize::ByteSize;

use super::device::Device;
use super::profile::{self, Figures, Survey};
use super::{Settings, hosts};
use crate::error::{Error, Result};
use crate::gpu::{DeviceKind, Dtype};
use crate::kernels::HeadBlocks;
use crate::model::{Model, ParameterSpec};
use crate::optim::Rule;
use crate::planner::{
    DeviceProfile, Hardware, LayerMemory, LayerSize, ParameterSize, Workload, Workspace,
};

/// A few seconds of timing miss a device's speed over a run by about a tenth. This gives a margin of
/// 7% to a device of half the speed, and 17% to one of a fifth.
pub const DOUBT: f64 = 0.1;
/// A microbatch of this many tokens fills a GPU, so the planner seldom takes a larger one.
const FILLING_TOKENS: usize = 4096;
const MOST_TUNED_TOKENS: usize = 16_384;

/// The tokens that go into a model for one example.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub mean: f64,
    pub most: usize,
}

/// What a layout is wanted for.
#[derive(Clone, Copy)]
pub struct Brief<'a> {
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub lengths: Lengths,
    pub operands: Dtype,
    /// Whether it needs host memory for checkpoints.
    pub saves: bool,
}

/// A worker that the planner may use.
pub struct Seat {
    pub device: Device,
    pub figures: Figures,
    pub memory: Option<u64>,
    pub shares_host_memory: bool,
}

/// `activations` holds each layer's memory, if that is known yet.
pub fn workload(
    model: &Model,
    settings: &Settings,
    operands: Dtype,
    lengths: Lengths,
    activations: &[LayerMemory],
) -> Workload {
    let moments = moment_bytes(settings);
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
        let memory = activations.get(index).copied().unwrap_or_default();
        let parameters = layer.parameters.iter().map(|parameter| parameter.0).collect();
        LayerSize { name: layer.name.clone(), parameters, memory }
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

/// The memory for a head's logits.
pub fn head_workspace(blocks: HeadBlocks, operands: Dtype) -> Workspace {
    Workspace {
        token_bytes: blocks.token_bytes(operands) as u64,
        most_tokens: blocks.tokens as u64,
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

impl Brief<'_> {
    pub fn survey(&self) -> Survey {
        let (model, length) = (self.model.clone(), self.lengths.mean.ceil() as usize);
        let Self { settings, operands, .. } = *self;
        let tokens = match settings.micro_batch_size {
            Some(examples) => examples.saturating_mul(length),
            None => settings.batch_size.saturating_mul(length).min(FILLING_TOKENS.max(length)),
        };
        Survey {
            model,
            operands,
            wire: settings.wire(operands),
            rule: settings.rule(),
            length,
            tokens: tokens.min(MOST_TUNED_TOKENS),
            kernels: settings.kernels,
        }
    }

    pub fn moment_bytes(&self) -> u64 {
        moment_bytes(self.settings)
    }

    pub fn workload(&self, activations: &[LayerMemory]) -> Workload {
        workload(self.model, self.settings, self.operands, self.lengths, activations)
    }

    pub fn problem(&self, seats: &[Seat]) -> Result<(Workload, Hardware)> {
        // Equal cards get equal figures, or noise would split their work unequally.
        let twin = |seat: &'_ Seat| {
            let first = seats.iter().position(|other| other.figures.is_like(&seat.figures));
            &seats[first.expect("a seat is like itself")].figures
        };
        let profile = |seat @ Seat { device, .. }: &Seat| {
            // Each process has a software device of its own, on whatever cores it was given.
            let is_real = device.info().kind != DeviceKind::Software;
            let shares = |other: &&Seat| {
                other.device.is_same_as(device) && (is_real || other.device.host() == device.host())
            };
            let (sharers, figures) = (seats.iter().filter(shares).count() as f64, twin(seat));
            let host = device.peer().map_or(String::new(), |peer| format!(" on {}", peer.name));
            DeviceProfile {
                name: format!("{}: {}{host}", device.info().index, device.info().name),
                memory_bytes: seat.memory,
                layers: figures.layers.iter().map(|layer| layer.times(sharers)).collect(),
                update_seconds: figures.update_seconds * sharers,
                exchange_seconds: figures.exchange_seconds * sharers,
                host: seats
                    .iter()
                    .take_while(|own| own.device.machine() != device.machine())
                    .count(),
            }
        };
        let within = if seats.len() > 1 {
            profile::wire_seconds(self.settings.transport)?
        } else {
            [0.0; 2]
        };
        let link = |from: &Seat, to: &Seat| {
            let wire = hosts::wire_seconds(&from.device, &to.device).unwrap_or(within);
            profile::link(twin(from).staging_seconds, wire, twin(to).staging_seconds)
        };
        let links = seats.iter().map(|from| seats.iter().map(|to| link(from, to)).collect());
        let hardware = Hardware {
            devices: seats.iter().map(profile).collect(),
            links: links.collect(),
            margin_exponent: DOUBT,
        };

        let most = |layer: usize| {
            let measured = seats.iter().map(|seat| seat.figures.layers[layer].memory);
            measured.fold(LayerMemory::default(), LayerMemory::covering)
        };
        let layers = (0..self.model.layers.len()).map(most);
        Ok((self.workload(&layers.collect::<Vec<_>>()), hardware))
    }
}

fn moment_bytes(settings: &Settings) -> u64 {
    if settings.rule() == Rule::Sgd { 0 } else { 8 }
}
