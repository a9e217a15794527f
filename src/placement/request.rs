//! What a layout is wanted for, and its translation into the planner's terms.

use crate::cluster::{OfferedDevice, wire_times};
use crate::config::Settings;
use crate::error::Result;
use crate::gpu::{DeviceKind, Dtype};
use crate::kernels::{Choice, packed_cut_cols};
use crate::model::{Model, ParameterSpec};
use crate::planner::{DeviceProfile, Hardware, HostMemory, LayerSize, ParameterSize, Workload};
use crate::profile::{
    Measurements, ProfileRequest, TransferTimes, layer_sizes, layer_sizes_without_activations,
    local_wire_times,
};

/// A few seconds of timing miss a device's speed over a run by about a tenth. This gives a margin of
/// 7% to a device of half the speed, and 17% to one of a fifth.
pub const TIMING_UNCERTAINTY: f64 = 0.1;
/// A microbatch of this many tokens fills a GPU, so the planner seldom takes a larger one.
const FILLING_TOKENS: usize = 4096;
/// The workgroups that fill a large card, towards which it splits long sums.
const USUAL_SPLIT_GROUPS: usize = 512;
const MOST_TUNED_TOKENS: usize = 16_384;

/// The number of tokens that go into the model for one example, or for one side of a pair.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    /// It decides the time of a step.
    pub mean: f64,
    /// It decides the memory.
    pub most: usize,
}

impl Lengths {
    /// For examples that all have this length, or whose lengths are not known.
    pub fn uniform(length: usize) -> Self {
        Self { mean: length as f64, most: length }
    }
}

#[derive(Clone, Copy)]
pub struct PlanRequest<'a> {
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub lengths: Lengths,
    pub operands: Dtype,
    /// Whether host memory must be left for checkpoints.
    pub saves_checkpoints: bool,
    /// The steps that have been taken, which decide which layout of a plan file holds.
    pub steps_done: u64,
}

impl<'a> PlanRequest<'a> {
    /// In f32, until a precision has been chosen, and without checkpoints.
    pub fn new(model: &'a Model, settings: &'a Settings, lengths: Lengths) -> Self {
        Self {
            model,
            settings,
            lengths,
            operands: Dtype::F32,
            saves_checkpoints: false,
            steps_done: 0,
        }
    }

    pub fn with_checkpoints(self) -> Self {
        Self { saves_checkpoints: true, ..self }
    }

    pub fn with_operands(self, operands: Dtype) -> Self {
        Self { operands, ..self }
    }

    pub(super) fn profile_request(&self) -> ProfileRequest {
        let Self { settings, operands, .. } = *self;
        let length = self.lengths.mean.ceil() as usize;
        let of_example = length * self.model.sequences_per_example();
        let tokens = match settings.micro_batch_size {
            Some(examples) => examples.saturating_mul(of_example),
            None => {
                settings.batch_size.saturating_mul(of_example).min(FILLING_TOKENS.max(of_example))
            }
        };
        ProfileRequest {
            model: self.model.clone(),
            operands,
            wire: settings.wire_dtype(operands),
            rule: settings.rule(),
            length,
            tokens: tokens.min(MOST_TUNED_TOKENS),
            kernels: settings.kernels,
        }
    }

    /// The job before its activations have been counted, for a quick refusal.
    pub fn workload_without_activations(&self) -> Workload {
        self.workload_of(layer_sizes_without_activations(self.model))
    }

    /// The job on devices that have not been tuned.
    pub fn workload(&self) -> Result<Workload> {
        self.workload_splitting(USUAL_SPLIT_GROUPS)
    }

    /// The job on devices that have made these choices of kernels.
    pub fn workload_with<'c>(
        &self,
        choices: impl IntoIterator<Item = &'c Choice>,
    ) -> Result<Workload> {
        self.workload_splitting(choices.into_iter().map(Choice::split_groups).max().unwrap_or(0))
    }

    fn workload_splitting(&self, groups: usize) -> Result<Workload> {
        Ok(self.workload_of(layer_sizes(self.model, self.operands, self.lengths.most, groups)?))
    }

    fn workload_of(&self, layers: Vec<LayerSize>) -> Workload {
        let Self { model, settings, lengths, operands, .. } = *self;
        Workload {
            layers,
            piece_tokens: model.piece_tokens.unwrap_or(usize::MAX),
            parameters: model.parameters.iter().map(|spec| self.parameter_size(spec)).collect(),
            batch_size: settings.batch_size,
            mean_tokens: lengths.mean * model.sequences_per_example() as f64,
            most_tokens: lengths.most * model.sequences_per_example(),
            boundary_bytes: 4 * model.width.stored() as u64,
            f16_cut_bytes: 2 * packed_cut_cols(model.width.stored()) as u64,
            f16_cuts: settings.cut_dtype.pinned_f16().or((operands != Dtype::F16).then_some(false)),
            wire_bytes: settings.wire_dtype(operands).bytes() as u64,
        }
    }

    fn parameter_size(&self, spec: &ParameterSpec) -> ParameterSize {
        let working = spec.working_dtype(self.operands);
        let if_trained = |bytes: u64| if spec.frozen { 0 } else { bytes };
        let moment_bytes = self.settings.moment_bytes();
        // With a barrier, a working weight in f32 is its own master.
        let master_bytes = if working == Dtype::F32 { 0 } else { 4 };
        ParameterSize {
            numbers: spec.stored_len() as u64,
            working_bytes: spec.working_bytes(self.operands) as f64 / spec.stored_len() as f64,
            gradient_bytes: if_trained(4),
            state_bytes: if_trained(moment_bytes + master_bytes),
            state_bytes_without_barrier: if_trained(moment_bytes + 4),
        }
    }

    /// The speeds of `offered`, and of the links between them.
    pub(super) fn hardware(&self, offered: &[OfferedDevice]) -> Result<Hardware> {
        let local_wire = match offered.len() {
            0 | 1 => TransferTimes::default(),
            _ => local_wire_times(self.settings.transport)?,
        };
        let link = |from: &OfferedDevice, to: &OfferedDevice| {
            let wire = wire_times(&from.device, &to.device).unwrap_or(local_wire);
            wire.link_between(denoised(from, offered).staging, denoised(to, offered).staging)
        };
        let links_from = |from| offered.iter().map(|to| link(from, to)).collect();
        Ok(Hardware {
            devices: offered.iter().map(|own| device_profile(own, offered)).collect(),
            links: offered.iter().map(links_from).collect(),
            margin_exponent: TIMING_UNCERTAINTY,
        })
    }
}

/// Equal cards all get the measurements of the first, or noise would split their work unequally.
fn denoised<'a>(own: &OfferedDevice, all: &'a [OfferedDevice]) -> &'a Measurements {
    let mut measurements = all.iter().map(|other| &other.measurements);
    measurements.find(|other| other.is_like(&own.measurements)).expect("a device is like itself")
}

fn device_profile(own: &OfferedDevice, all: &[OfferedDevice]) -> DeviceProfile {
    let device = &own.device;
    // Each process has a software device of its own, on whatever cores it was given.
    let is_real = device.info().kind != DeviceKind::Software;
    let shares_device = |other: &&OfferedDevice| {
        other.device.is_same_as(device) && (is_real || other.device.host_id() == device.host_id())
    };
    let sharers = all.iter().filter(shares_device).count() as f64;
    let measurements = denoised(own, all);
    let on_host = device.peer().map_or(String::new(), |peer| format!(" on {}", peer.name));
    let first_on_machine = all.iter().position(|other| other.device.machine() == device.machine());
    DeviceProfile {
        name: format!("{}: {}{on_host}", device.info().index, device.info().name),
        memory_bytes: own.memory_bytes,
        layers: measurements.layers.iter().map(|layer| layer.times(sharers)).collect(),
        update_seconds: measurements.update_seconds * sharers,
        exchange_seconds: measurements.exchange_seconds * sharers,
        host: first_on_machine.expect("a device is on its own machine"),
        host_memory: HostMemory {
            byte_seconds: measurements.bus_seconds * sharers,
            ..own.host_memory
        },
    }
}
