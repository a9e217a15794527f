//! What offloading moves into a host's memory, and how many bytes then cross the bus.

use std::ops::Range;

use super::parameters::ParameterBlock;
use crate::planner::Workload;
use crate::schedule::StagePlan;

/// The frozen weights that only one layer uses, which can be fetched for its passes.
pub struct FrozenLayers {
    /// The bytes of all layers before each, and last those of all.
    bytes_before: Vec<f64>,
    largest_bytes: f64,
}

impl FrozenLayers {
    pub fn new(layers: usize, blocks: &[ParameterBlock]) -> Self {
        let mut bytes = vec![0.0; layers];
        for block in blocks.iter().filter(|block| !block.is_tied()) {
            if (1..layers - 1).contains(&block.layers[0]) {
                bytes[block.layers[0]] = block.frozen_bytes;
            }
        }
        let mut bytes_before = vec![0.0];
        for own in &bytes {
            bytes_before.push(bytes_before[bytes_before.len() - 1] + own);
        }
        Self { bytes_before, largest_bytes: bytes.into_iter().fold(0.0, f64::max) }
    }

    pub fn bytes(&self, layers: Range<usize>) -> f64 {
        self.bytes_before[layers.end] - self.bytes_before[layers.start]
    }

    /// The device's memory for the copies of `count` fetched layers: one that runs, and the next.
    pub fn buffer_bytes(&self, count: usize) -> f64 {
        count.min(2) as f64 * self.largest_bytes
    }
}

/// The parameters' memory that one device keeps on its host, summed over its stages.
#[derive(Clone, Copy, Default)]
pub struct OffloadedParameters {
    pub host_bytes: f64,
    /// The most layers that one of the stages fetches.
    most_fetched: usize,
}

impl OffloadedParameters {
    /// Adds the frozen weights that `stage` offloads: the layers that it fetches, and its embedding
    /// of `embedding_bytes`.
    pub fn add_frozen(&mut self, frozen: &FrozenLayers, stage: &StagePlan, embedding_bytes: f64) {
        let fetched = stage.fetched_layers(frozen.bytes_before.len() - 1);
        self.most_fetched = self.most_fetched.max(fetched.len());
        self.host_bytes += frozen.bytes(fetched);
        if stage.offload.embedding {
            self.host_bytes += embedding_bytes;
        }
    }

    pub fn add_state(&mut self, bytes: f64) {
        self.host_bytes += bytes;
    }

    /// What this frees on the device, less the buffers that layers are fetched into.
    pub fn freed_bytes(self, frozen: &FrozenLayers) -> f64 {
        self.host_bytes - frozen.buffer_bytes(self.most_fetched)
    }
}

/// The bytes that cross the bus in one pass of a microbatch.
#[derive(Clone, Copy, Default)]
pub struct PassTraffic {
    pub fixed_bytes: f64,
    pub token_bytes: f64,
}

/// The traffic of F and of I, through some `layers` of a stage.
pub fn pass_traffic(
    workload: &Workload,
    frozen: &FrozenLayers,
    stage: &StagePlan,
    layers: Range<usize>,
) -> [PassTraffic; 2] {
    let fetched = stage.fetched_layers(workload.layers.len());
    let fetched = layers.start.clamp(fetched.start, fetched.end)
        ..layers.end.clamp(fetched.start, fetched.end);
    let row_bytes = workload.boundary_bytes as f64;
    let inputs = if stage.offload.inputs { layers.end - layers.start.max(1) } else { 0 };
    // A token's row of the embedding takes at most as much as the input that it becomes.
    let looks_up = stage.offload.embedding && layers.start == 0;
    [looks_up, looks_up && stage.recompute].map(|looks_up| PassTraffic {
        fixed_bytes: frozen.bytes(fetched.clone()),
        token_bytes: row_bytes * (inputs + usize::from(looks_up)) as f64,
    })
}

/// The bytes that cross the bus in an update of offloaded state: each is read and written.
pub fn update_traffic(state_bytes: f64) -> f64 {
    2.0 * state_bytes
}
