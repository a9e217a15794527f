//! The planner's input in the form that it computes with, and the count of its own work.

use std::cell::Cell;
use std::ops::Range;

use super::weights::{Block, blocks};
use crate::planner::{Hardware, Workload};

/// Every time and rate is brought into this range, so that sums and ratios stay finite.
const SMALLEST: f64 = 1e-15;
const LARGEST: f64 = 1e15;

fn tamed(figure: f64) -> f64 {
    if figure.is_nan() { LARGEST } else { figure.clamp(SMALLEST, LARGEST) }
}

/// The time of some work on a microbatch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Time {
    pub fixed: f64,
    pub per_example: f64,
}

impl Time {
    pub fn of(self, examples: usize) -> f64 {
        self.fixed + self.per_example * examples as f64
    }
}

impl std::ops::Add for Time {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { fixed: self.fixed + other.fixed, per_example: self.per_example + other.per_example }
    }
}

pub struct Device {
    /// F, I and W of each layer.
    pub passes: Vec<[Time; 3]>,
    /// Examples a second through the whole model, if it had the memory.
    pub speed: f64,
    /// Infinite if unknown.
    pub memory: f64,
    pub update_seconds: f64,
    pub exchange_seconds: f64,
    pub host: usize,
}

pub struct Job<'a> {
    pub workload: &'a Workload,
    pub hardware: &'a Hardware,
    pub devices: Vec<Device>,
    pub blocks: Vec<Block>,
    pub mean_tokens: f64,
    /// For each device, the first one that could take its place in any layout.
    pub twins: Vec<usize>,
    /// Layers weighed and actions placed so far.
    work: Cell<usize>,
}

impl<'a> Job<'a> {
    pub fn new(workload: &'a Workload, hardware: &'a Hardware) -> Self {
        let mean_tokens = tamed(workload.mean_tokens);
        let typical = workload.batch_size.div_ceil(hardware.devices.len()).clamp(1, 4);
        let devices = hardware.devices.iter().map(|profile| {
            let passes = profile.layers.iter().map(|passes| {
                passes.map(|pass| Time {
                    fixed: tamed(pass.fixed_seconds),
                    per_example: tamed(pass.token_seconds * mean_tokens),
                })
            });
            let passes: Vec<_> = passes.collect();
            let seconds: f64 = passes.iter().flatten().map(|pass| pass.of(typical)).sum();
            Device {
                passes,
                speed: typical as f64 / seconds,
                memory: profile.memory_bytes.map_or(f64::INFINITY, |bytes| bytes as f64),
                update_seconds: tamed(profile.update_seconds),
                exchange_seconds: tamed(profile.exchange_seconds),
                host: profile.host,
            }
        });
        let devices: Vec<_> = devices.collect();
        let twin = |own| (0..own).find(|&other| alike(hardware, own, other)).unwrap_or(own);
        let twins = (0..devices.len()).map(twin).collect();
        let blocks = blocks(workload);
        Self { workload, hardware, devices, blocks, mean_tokens, twins, work: Cell::new(0) }
    }

    /// With the devices below a speed taken to be slower still. A device that has too much work
    /// delays the whole step, and one that has too little wastes only its own small part, so the two
    /// risks are even only where a slow device has time to spare.
    pub fn hedged(mut self, speed: f64) -> Self {
        for device in &mut self.devices {
            let margin = (speed / device.speed).max(1.0).powf(self.hardware.doubt);
            for pass in device.passes.iter_mut().flatten() {
                (pass.fixed, pass.per_example) = (pass.fixed * margin, pass.per_example * margin);
            }
            device.speed /= margin;
        }
        self
    }

    pub fn layers(&self) -> usize {
        self.workload.layers.len()
    }

    pub fn name(&self, device: usize) -> &str {
        &self.hardware.devices[device].name
    }

    /// F, I and W of a stage. One that recomputes runs F again in its I.
    pub fn passes(&self, device: usize, layers: Range<usize>, recompute: bool) -> [Time; 3] {
        let add = |sum: [Time; 3], layer: &[Time; 3]| [0, 1, 2].map(|pass| sum[pass] + layer[pass]);
        let [forward, input, weight] =
            self.devices[device].passes[layers].iter().fold([Time::default(); 3], add);
        [forward, if recompute { forward + input } else { input }, weight]
    }

    /// The tokens that a microbatch must have room for.
    pub fn most_tokens(&self, examples: usize) -> f64 {
        examples as f64 * self.workload.most_tokens as f64
    }

    /// What a microbatch sends over a cut, each way.
    pub fn parcel_bytes(&self, examples: usize) -> f64 {
        examples as f64 * self.mean_tokens * self.workload.boundary_bytes as f64
    }

    pub fn reduced_bytes(&self, block: &Block) -> f64 {
        block.trained_numbers * self.workload.wire_bytes as f64
    }

    /// For how long some bytes occupy a link.
    pub fn sending_seconds(&self, from: usize, to: usize, bytes: f64) -> f64 {
        if from == to { 0.0 } else { bytes / tamed(self.hardware.links[from][to].bytes_per_second) }
    }

    pub fn delay_seconds(&self, from: usize, to: usize) -> f64 {
        if from == to { 0.0 } else { tamed(self.hardware.links[from][to].delay_seconds) }
    }

    pub fn spend(&self, work: usize) {
        self.work.set(self.work.get().saturating_add(work));
    }

    /// A test that holds until `work` more has been spent.
    pub fn allow(&self, work: usize) -> impl Fn() -> bool {
        let end = self.work.get().saturating_add(work);
        move || self.work.get() < end
    }
}

fn alike(hardware: &Hardware, one: usize, other: usize) -> bool {
    let Hardware { devices, links, .. } = hardware;
    let (a, b) = (&devices[one], &devices[other]);
    let looks_the_same_from = |third: usize| {
        let host = devices[third].host;
        (links[one][third], links[third][one], a.host == host)
            == (links[other][third], links[third][other], b.host == host)
    };
    (a.memory_bytes, a.update_seconds, a.exchange_seconds, &a.layers)
        == (b.memory_bytes, b.update_seconds, b.exchange_seconds, &b.layers)
        && (0..devices.len()).filter(|third| ![one, other].contains(third)).all(looks_the_same_from)
}
