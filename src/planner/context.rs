//! The workload and the hardware in the form that the search computes with, and a counter of the
//! search's own effort.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;

use super::offload::{FrozenLayers, pass_traffic};
use super::parameters::{ParameterBlock, blocks};
use crate::planner::{Hardware, HostMemory, Workload};
use crate::schedule::{Cut, Plan, StagePlan};

/// Every time and rate is brought into this range, so that sums and ratios stay finite.
const SMALLEST: f64 = 1e-15;
const LARGEST: f64 = 1e15;
/// Devices are compared on microbatches of this many examples.
const TYPICAL_MICROBATCH: usize = 4;

fn clamped(value: f64) -> f64 {
    if value.is_nan() { LARGEST } else { value.clamp(SMALLEST, LARGEST) }
}

/// The time of some work on a microbatch, as a linear function of its examples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinearTime {
    pub fixed: f64,
    pub per_example: f64,
}

impl LinearTime {
    pub fn of(self, examples: usize) -> f64 {
        self.fixed + self.per_example * examples as f64
    }
}

impl std::ops::Add for LinearTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { fixed: self.fixed + other.fixed, per_example: self.per_example + other.per_example }
    }
}

/// A device's profile, converted from tokens to examples of the mean length.
pub struct DeviceModel {
    /// The times of F, I and W of each layer.
    pub passes: Vec<[LinearTime; 3]>,
    /// The examples a second that it would take through the whole model, if it had the memory.
    pub speed: f64,
    /// The same on microbatches so large that fixed costs vanish.
    top_speed: f64,
    /// Its memory in bytes, which is infinite if it is unknown.
    pub memory: f64,
    pub update_seconds: f64,
    pub exchange_seconds: f64,
    pub host: usize,
    pub host_memory: HostMemory,
}

pub struct PlanningContext<'a> {
    pub workload: &'a Workload,
    pub hardware: &'a Hardware,
    pub devices: Vec<DeviceModel>,
    pub blocks: Vec<ParameterBlock>,
    pub frozen: FrozenLayers,
    pub mean_tokens: f64,
    /// The links that carry cuts in f16, by the devices that they go from and to, once a plan has
    /// settled them.
    f16_links: Option<BTreeSet<[usize; 2]>>,
    /// The effort spent so far. A unit is about one layer looked at, or one action placed.
    effort: Cell<usize>,
}

impl<'a> PlanningContext<'a> {
    pub fn new(workload: &'a Workload, hardware: &'a Hardware) -> Self {
        let mean_tokens = clamped(workload.mean_tokens);
        let typical = workload.batch_size.clamp(1, TYPICAL_MICROBATCH);
        let devices = hardware.devices.iter().map(|profile| {
            let passes = profile.layers.iter().map(|passes| {
                passes.map(|pass| LinearTime {
                    fixed: clamped(pass.fixed_seconds),
                    per_example: clamped(pass.token_seconds * mean_tokens),
                })
            });
            let passes: Vec<_> = passes.collect();
            let seconds: f64 = passes.iter().flatten().map(|pass| pass.of(typical)).sum();
            let per_example: f64 = passes.iter().flatten().map(|pass| pass.per_example).sum();
            DeviceModel {
                passes,
                top_speed: per_example.recip(),
                speed: typical as f64 / seconds,
                memory: profile.memory_bytes.map_or(f64::INFINITY, |bytes| bytes as f64),
                update_seconds: clamped(profile.update_seconds),
                exchange_seconds: clamped(profile.exchange_seconds),
                host: profile.host,
                host_memory: HostMemory {
                    byte_seconds: clamped(profile.host_memory.byte_seconds),
                    ..profile.host_memory
                },
            }
        });
        let devices: Vec<_> = devices.collect();
        let blocks = blocks(workload);
        Self {
            workload,
            hardware,
            devices,
            frozen: FrozenLayers::new(workload.layers.len(), &blocks),
            blocks,
            mean_tokens,
            f16_links: None,
            effort: Cell::new(0),
        }
    }

    /// A context in which the cuts carry the types that `plan` has settled on.
    pub fn of_plan(workload: &'a Workload, hardware: &'a Hardware, plan: &Plan) -> Self {
        let mut context = Self::new(workload, hardware);
        context.set_f16_cuts(plan, &plan.f16_cuts);
        context
    }

    /// A context for a variation of the same job on the same devices, with the same cuts in f16.
    pub fn varied<'b>(
        &self,
        workload: &'b Workload,
        hardware: &'b Hardware,
    ) -> PlanningContext<'b> {
        PlanningContext {
            f16_links: self.f16_links.clone(),
            ..PlanningContext::new(workload, hardware)
        }
    }

    /// Makes the devices that are slower than `speed` look slower still. A device that has too much
    /// work delays the whole step, and one that has too little wastes only its own small part. So
    /// the two risks are even only where a slow device has time to spare.
    pub fn with_margin(mut self, speed: f64) -> Self {
        for device in &mut self.devices {
            let margin = (speed / device.speed).max(1.0).powf(self.hardware.margin_exponent);
            for pass in device.passes.iter_mut().flatten() {
                pass.fixed *= margin;
                pass.per_example *= margin;
            }
            device.speed /= margin;
            device.top_speed /= margin;
        }
        self
    }

    pub fn layers(&self) -> usize {
        self.workload.layers.len()
    }

    /// The examples a second that some devices take between them if none ever waits.
    pub fn summed_speed(&self, devices: &[usize]) -> f64 {
        devices.iter().map(|&device| self.devices[device].speed).sum()
    }

    /// The time of a step on some devices if none ever waits, and passes have no fixed costs.
    pub fn least_seconds(&self, devices: impl Iterator<Item = usize>) -> f64 {
        let speed: f64 = devices.map(|device| self.devices[device].top_speed).sum();
        self.workload.batch_size as f64 / speed
    }

    pub fn name(&self, device: usize) -> &str {
        &self.hardware.devices[device].name
    }

    /// The times of F, I and W of some `layers` of a stage. One that recomputes runs F again in its
    /// I, and one that runs in pieces has most of its W there too.
    pub fn passes(
        &self,
        device: usize,
        stage: &StagePlan,
        layers: Range<usize>,
    ) -> [LinearTime; 3] {
        let add = |sum: [LinearTime; 3], layer: &[LinearTime; 3]| {
            [0, 1, 2].map(|pass| sum[pass] + layer[pass])
        };
        let [forward, mut input, mut weight] = self.devices[device].passes[layers.clone()]
            .iter()
            .fold([LinearTime::default(); 3], add);
        if stage.recompute {
            input = forward + input;
        }
        if stage.in_pieces {
            input = input
                + std::mem::replace(&mut weight, LinearTime { fixed: SMALLEST, per_example: 0.0 });
        }
        let [forward_copies, input_copies] = self.copies(device, stage, layers);
        [forward + forward_copies, input + input_copies, weight]
    }

    /// The time that F and I of some `layers` of a stage spend on what is offloaded. A driver may
    /// overlap that with arithmetic, but none promises to.
    pub fn copies(
        &self,
        device: usize,
        stage: &StagePlan,
        layers: Range<usize>,
    ) -> [LinearTime; 2] {
        let byte_seconds = self.devices[device].host_memory.byte_seconds;
        pass_traffic(self.workload, &self.frozen, stage, layers).map(|traffic| LinearTime {
            fixed: traffic.fixed_bytes * byte_seconds,
            per_example: traffic.token_bytes * self.mean_tokens * byte_seconds,
        })
    }

    /// The frozen bytes that only the embedding uses, on a device that `holds` some layers.
    pub fn embedding_bytes(&self, holds: impl Fn(usize) -> bool) -> f64 {
        let of_embedding = self.blocks.iter().take_while(|block| block.layers[0] == 0);
        let own = of_embedding.filter(|block| block.is_only_embedding(&holds));
        own.map(|block| block.frozen_bytes).sum()
    }

    /// The tokens that a microbatch must have room for.
    pub fn most_tokens(&self, examples: usize) -> f64 {
        examples as f64 * self.workload.most_tokens as f64
    }

    /// The bytes that a microbatch sends from one stage to the next, in each direction, in f16 if
    /// that is allowed.
    pub fn activation_bytes(&self, examples: usize) -> f64 {
        self.rows_bytes(examples, self.workload.f16_cuts != Some(false))
    }

    /// The same between two devices, in the type that a plan has settled for them, if one has.
    pub fn cut_bytes(&self, from: usize, to: usize, examples: usize) -> f64 {
        match &self.f16_links {
            Some(links) => self.rows_bytes(examples, links.contains(&[from, to])),
            None => self.activation_bytes(examples),
        }
    }

    fn rows_bytes(&self, examples: usize, is_f16: bool) -> f64 {
        let Workload { boundary_bytes, f16_cut_bytes, .. } = *self.workload;
        examples as f64
            * self.mean_tokens
            * if is_f16 { f16_cut_bytes } else { boundary_bytes } as f64
    }

    /// From now on, only these `cuts` of `plan` carry f16.
    pub fn set_f16_cuts(&mut self, plan: &Plan, cuts: &BTreeSet<Cut>) {
        let pairs = cuts.iter().map(|cut| cut.ranks().map(|rank| plan.devices[rank]));
        self.f16_links = Some(pairs.flat_map(|[a, b]| [[a, b], [b, a]]).collect());
    }

    /// The pairs of devices between which a plan has settled on f16.
    pub fn f16_pairs(&self) -> Vec<[usize; 2]> {
        self.f16_links.iter().flatten().copied().filter(|[from, to]| from < to).collect()
    }

    /// The bytes of a block's gradients as they are sent.
    pub fn reduced_bytes(&self, block: &ParameterBlock) -> f64 {
        block.trained_numbers * self.workload.wire_bytes as f64
    }

    /// For how long some bytes occupy a link.
    pub fn sending_seconds(&self, from: usize, to: usize, bytes: f64) -> f64 {
        if from == to {
            0.0
        } else {
            bytes / clamped(self.hardware.links[from][to].bytes_per_second)
        }
    }

    pub fn delay_seconds(&self, from: usize, to: usize) -> f64 {
        if from == to { 0.0 } else { clamped(self.hardware.links[from][to].delay_seconds) }
    }

    pub fn spend_effort(&self, effort: usize) {
        self.effort.set(self.effort.get().saturating_add(effort));
    }

    pub fn effort_spent(&self) -> usize {
        self.effort.get()
    }

    /// Returns a function that is true until `effort` more has been spent.
    pub fn effort_budget(&self, effort: usize) -> impl Fn() -> bool {
        let end = self.effort.get().saturating_add(effort);
        move || self.effort.get() < end
    }
}
