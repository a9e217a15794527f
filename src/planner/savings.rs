//! How a device that is short of memory makes its stages fit.
//!
//! It recomputes first, and then runs long microbatches in pieces. Only if that is not enough does
//! it offload, and then whichever mix of the embedding, the layers' inputs, the optimizer's state
//! and frozen layers fits and takes least time.

use std::ops::{Add, Range};

use super::activations::{ActivationMemory, ActivationMode};
use super::context::{DeviceModel, PlanningContext};
use super::in_flight::PeakInFlight;
use super::offload::{OffloadedParameters, pass_traffic, update_traffic};
use crate::planner::Pins;
use crate::schedule::{Offload, StagePlan};

/// The most modes that a stage chooses among.
const MODES: usize = 5;

/// The load that a split puts on its devices. Less is better, and earlier fields count first.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct SplitLoad {
    /// The memory that the devices and their hosts lack, summed over them.
    pub missing_bytes: f64,
    /// The slowest device's time for a microbatch.
    longest: f64,
    /// The sum of the squares of the devices' times, which evens out all but the slowest.
    squares: f64,
}

impl SplitLoad {
    pub const WORST: Self = Self { missing_bytes: f64::INFINITY, longest: 0.0, squares: 0.0 };

    pub fn and(self, other: Self) -> Self {
        Self {
            missing_bytes: self.missing_bytes + other.missing_bytes,
            longest: self.longest.max(other.longest),
            squares: self.squares + other.squares,
        }
    }
}

/// What a stage asks of its device before anything is saved.
#[derive(Clone)]
pub struct StageDemand {
    pub layers: Range<usize>,
    pub in_flight: PeakInFlight,
    pub parameters: ParameterBytes,
    /// The seconds for a microbatch of F, and of I and W together.
    forward_seconds: f64,
    backward_seconds: f64,
    /// One for each of the [modes](SavingsChooser::modes).
    activations: [ActivationMemory; MODES],
}

#[derive(Clone, Copy, Default)]
pub struct ParameterBytes {
    pub all: f64,
    /// The parts of that which can move: the optimizer's state, and a frozen embedding that no
    /// other layer on the device needs.
    pub state: f64,
    pub embedding: f64,
}

impl Add for ParameterBytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            all: self.all + other.all,
            state: self.state + other.state,
            embedding: self.embedding + other.embedding,
        }
    }
}

/// What one device does to save memory.
#[derive(Clone, Copy, Default)]
pub struct Savings {
    /// Its first `stages` take this mode, and the others the first of all. Earlier stages hold more
    /// microbatches, so they save more.
    mode: usize,
    stages: usize,
    embedding: bool,
    optimizer: bool,
    /// Over all its stages, from the first on.
    frozen_layers: usize,
}

pub struct SavingsChooser<'a> {
    context: &'a PlanningContext<'a>,
    offload: Option<bool>,
    /// The modes that the pins allow, from the one that saves least.
    modes: Vec<ActivationMode>,
    /// The examples in a microbatch, and the microbatches in a step.
    size: usize,
    microbatches: usize,
}

/// A device with its stages. If they are only one of `parts` that it has, they get that share of
/// its memory and time.
#[derive(Clone, Copy)]
pub struct DeviceStages<'a> {
    pub device: &'a DeviceModel,
    pub stages: &'a [StageDemand],
    pub parts: f64,
}

/// The modes that the pins allow, from the one that saves least. A microbatch `is_long` if it has
/// more tokens than a piece.
pub fn allowed_modes(pins: &Pins, is_long: bool) -> Vec<ActivationMode> {
    let recomputing = ActivationMode { recompute: true, ..ActivationMode::default() };
    let in_pieces = ActivationMode { in_pieces: is_long, ..recomputing };
    let offloading = |mode| ActivationMode { offloads_inputs: true, ..mode };
    let mut modes = vec![
        ActivationMode::default(),
        recomputing,
        in_pieces,
        offloading(recomputing),
        offloading(in_pieces),
    ];
    modes.dedup();
    modes.retain(|mode| pins.recompute.is_none_or(|pinned| pinned == mode.recompute));
    match pins.offload {
        Some(true) => modes.retain(|mode| mode.offloads_inputs || pins.recompute == Some(false)),
        Some(false) => modes.retain(|mode| !mode.offloads_inputs),
        None => {}
    }
    modes
}

impl<'a> SavingsChooser<'a> {
    pub fn new(
        context: &'a PlanningContext<'a>,
        pins: &Pins,
        size: usize,
        microbatches: usize,
    ) -> Self {
        let is_long = context.most_tokens(size) > context.workload.piece_tokens as f64;
        let modes = allowed_modes(pins, is_long);
        Self { context, offload: pins.offload, modes, size, microbatches }
    }

    /// A stage that ends before the layer `end`, and has no layers yet.
    pub fn empty_stage(&self, end: usize, in_flight: PeakInFlight) -> StageDemand {
        let mode = |index: usize| self.modes.get(index).copied().unwrap_or_default();
        StageDemand {
            layers: end..end,
            in_flight,
            parameters: ParameterBytes::default(),
            forward_seconds: 0.0,
            backward_seconds: 0.0,
            activations: std::array::from_fn(|index| ActivationMemory::empty(mode(index))),
        }
    }

    /// Gives `stage` the layer before its first, apart from that layer's parameters.
    pub fn grow(&self, stage: &mut StageDemand, device: &DeviceModel) {
        stage.layers.start -= 1;
        let [f, i, w] = device.passes[stage.layers.start];
        stage.forward_seconds += f.of(self.size);
        stage.backward_seconds += (i + w).of(self.size);
        for activations in &mut stage.activations[..self.modes.len()] {
            activations.prepend(self.context.workload, stage.layers.start);
        }
    }

    /// The savings with which the stages fit best, and the load that they then put on the device.
    pub fn choose(&self, held: DeviceStages) -> (Savings, SplitLoad) {
        let has_embedding = held.stages.iter().any(|stage| stage.parameters.embedding > 0.0);
        let has_state = held.stages.iter().any(|stage| stage.parameters.state > 0.0);
        if self.offload == Some(true) {
            let all = Savings {
                embedding: has_embedding,
                optimizer: has_state,
                frozen_layers: self.fetchable(held).0,
                ..Savings::default()
            };
            // Pieces change the order of sums, so even here they are taken only if they are needed.
            let with_mode = |mode| {
                let savings = Savings { mode, stages: held.stages.len(), ..all };
                (savings, self.load(held, savings).0)
            };
            let better = |best: (_, SplitLoad), next: (_, SplitLoad)| {
                if next.1 < best.1 { next } else { best }
            };
            return (0..self.modes.len())
                .map(with_mode)
                .reduce(better)
                .expect("the pins allow a mode");
        }
        let with_modes = || {
            let others = (1..=held.stages.len()).flat_map(|stages| {
                (1..self.modes.len()).map(move |mode| Savings {
                    mode,
                    stages,
                    ..Savings::default()
                })
            });
            std::iter::once(Savings::default()).chain(others)
        };
        let mut best = (Savings::default(), SplitLoad::WORST);
        for savings in with_modes().filter(|savings| !self.modes[savings.mode].offloads_inputs) {
            let (load, _) = self.load(held, savings);
            if load.missing_bytes == 0.0 {
                return (savings, load);
            } else if load < best.1 {
                best = (savings, load);
            }
        }
        if self.offload == Some(false) || held.device.host_memory.bytes == 0 {
            return best;
        }
        let choices = |is_possible: bool| &[false, true][..1 + usize::from(is_possible)];
        for savings in with_modes() {
            for &embedding in choices(has_embedding) {
                for &optimizer in choices(has_state) {
                    let tried =
                        self.with_frozen_layers(held, Savings { embedding, optimizer, ..savings });
                    if tried.1 < best.1 {
                        best = tried;
                    }
                }
            }
        }
        best
    }

    /// How many layers could be fetched for each pass, and their bytes.
    fn fetchable(&self, held: DeviceStages) -> (usize, f64) {
        let all = Savings { frozen_layers: usize::MAX, ..Savings::default() };
        let mut count = 0;
        let mut bytes = 0.0;
        for plan in self.plans(held.stages, all) {
            count += plan.offload.frozen_layers;
            bytes += self.context.frozen.bytes(plan.fetched_layers(self.context.layers()));
        }
        (count, bytes)
    }

    /// Adds as few frozen layers to `savings` as make the stages fit their device.
    fn with_frozen_layers(&self, held: DeviceStages, savings: Savings) -> (Savings, SplitLoad) {
        self.context.spend_effort(2);
        let (load, excess_bytes) = self.load(held, savings);
        let (count, bytes) = self.fetchable(held);
        let buffers = self.context.frozen.buffer_bytes(count);
        if excess_bytes == 0.0 || bytes <= buffers {
            return (savings, load);
        }
        // This is exact if the layers are of one size.
        let guess = ((excess_bytes + buffers) / bytes * count as f64).ceil() as usize;
        let mut savings = Savings { frozen_layers: guess.min(count), ..savings };
        loop {
            let (load, excess_bytes) = self.load(held, savings);
            if excess_bytes == 0.0 || savings.frozen_layers == count {
                return (savings, load);
            }
            savings.frozen_layers += 1;
        }
    }

    /// The plan of each stage under `savings`.
    pub fn plans(
        &self,
        stages: &[StageDemand],
        savings: Savings,
    ) -> impl Iterator<Item = StagePlan> {
        let mut frozen_layers = savings.frozen_layers;
        stages.iter().enumerate().map(move |(index, stage)| {
            let ActivationMode { recompute, in_pieces, offloads_inputs } =
                self.modes[savings.mode_of(index)];
            let offload = Offload {
                embedding: savings.embedding && stage.parameters.embedding > 0.0,
                inputs: offloads_inputs,
                optimizer: savings.optimizer,
                frozen_layers,
            };
            let mut plan =
                StagePlan { layers: stage.layers.clone(), recompute, in_pieces, offload };
            let fetched = plan.fetched_layers(self.context.layers());
            let is_frozen = self.context.frozen.bytes(fetched.clone()) > 0.0;
            plan.offload.frozen_layers = if is_frozen { fetched.len() } else { 0 };
            frozen_layers -= plan.offload.frozen_layers;
            plan
        })
    }

    /// Also returns the bytes by which the device's own memory is exceeded.
    fn load(&self, held: DeviceStages, savings: Savings) -> (SplitLoad, f64) {
        let DeviceStages { device, stages, parts } = held;
        let context = self.context;
        let tokens = context.most_tokens(self.size);
        let mut on_device = 0.0;
        let mut on_host = 0.0;
        let mut reserve = 0.0_f64;
        let mut offloaded = OffloadedParameters::default();
        let mut seconds = 0.0;
        let mut traffic = 0.0;
        for (index, (stage, plan)) in stages.iter().zip(self.plans(stages, savings)).enumerate() {
            let activations = &stage.activations[savings.mode_of(index)];
            on_device += stage.parameters.all + tokens * stage.in_flight.bytes(activations);
            reserve = reserve.max(activations.reserve_bytes(tokens));
            seconds += stage.forward_seconds * if plan.recompute { 2.0 } else { 1.0 }
                + stage.backward_seconds;
            if plan.offload == Offload::default() {
                continue;
            }
            let state = if plan.offload.optimizer { stage.parameters.state } else { 0.0 };
            offloaded.add_state(state);
            offloaded.add_frozen(&context.frozen, &plan, stage.parameters.embedding);
            on_host += tokens * stage.in_flight.window() as f64 * activations.host_bytes;
            traffic += update_traffic(state) / self.microbatches as f64;
            for pass in pass_traffic(context.workload, &context.frozen, &plan, plan.layers.clone())
            {
                traffic +=
                    pass.fixed_bytes + pass.token_bytes * self.size as f64 * context.mean_tokens;
            }
        }
        on_device += reserve - offloaded.freed_bytes(&context.frozen);
        on_host += offloaded.host_bytes;
        let excess_bytes = (on_device - device.memory / parts).max(0.0);
        let host_spare = device.host_memory.spare_bytes(on_device * parts, on_host * parts) / parts;
        let seconds = (seconds + traffic * device.host_memory.byte_seconds) * parts;
        let missing_bytes = excess_bytes + (-host_spare).max(0.0);
        (SplitLoad { missing_bytes, longest: seconds, squares: seconds * seconds }, excess_bytes)
    }
}

impl Savings {
    fn mode_of(self, stage: usize) -> usize {
        if stage < self.stages { self.mode } else { 0 }
    }
}
