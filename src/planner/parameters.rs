//! The model's parameters, gathered by the layers that use them.
//!
//! Sizes are floats throughout the planner: exact up to 8 PiB, and beyond that merely rounded.

use std::collections::BTreeMap;

use crate::planner::Workload;

/// The parameters that exactly the same layers use, and which therefore have the same holders.
#[derive(Clone, Debug, Default)]
pub struct ParameterBlock {
    /// The layers that use it, in order. There are several if it is tied.
    pub layers: Vec<usize>,
    /// The bytes of the working weights and gradients, which every holder has in full.
    pub copy_bytes: f64,
    /// The part of those that is frozen.
    pub frozen_bytes: f64,
    /// The bytes of the optimizer's state, which the holders share.
    state_bytes_with_barrier: f64,
    state_bytes_without_barrier: f64,
    pub trained_numbers: f64,
    /// The bytes of the working weights that an update changes, and that the holders then gather.
    pub gathered_bytes: f64,
}

impl ParameterBlock {
    pub fn is_tied(&self) -> bool {
        self.layers.len() > 1
    }

    /// Whether the embedding is its only user on a device that `holds` some layers.
    pub fn is_only_embedding(&self, holds: impl Fn(usize) -> bool) -> bool {
        self.layers.iter().filter(|&&layer| holds(layer)).eq([&0])
    }

    pub fn state_bytes(&self, barrier: bool) -> f64 {
        if barrier { self.state_bytes_with_barrier } else { self.state_bytes_without_barrier }
    }

    /// The memory that it takes on each of its holders.
    pub fn bytes(&self, holders: usize, barrier: bool) -> f64 {
        self.copy_bytes + self.owned_state_bytes(holders, barrier)
    }

    /// Each holder's share of the optimizer's state.
    pub fn owned_state_bytes(&self, holders: usize, barrier: bool) -> f64 {
        (self.state_bytes(barrier) / holders as f64).ceil()
    }
}

/// Returns the model's blocks, in the order in which a forward pass first needs them.
pub fn blocks(workload: &Workload) -> Vec<ParameterBlock> {
    let mut users = vec![Vec::new(); workload.parameters.len()];
    for (index, layer) in workload.layers.iter().enumerate() {
        for &parameter in &layer.parameters {
            users[parameter].push(index);
        }
    }
    let mut blocks = BTreeMap::<_, ParameterBlock>::new();
    for (size, mut layers) in workload.parameters.iter().zip(users) {
        layers.dedup();
        if layers.is_empty() {
            continue;
        }
        let block = blocks
            .entry(layers.clone())
            .or_insert(ParameterBlock { layers, ..ParameterBlock::default() });
        let bytes = |each: u64| size.numbers as f64 * each as f64;
        let working_bytes = (size.numbers as f64 * size.working_bytes).round();
        block.copy_bytes += working_bytes + bytes(size.gradient_bytes);
        block.state_bytes_without_barrier += bytes(size.state_bytes_without_barrier);
        block.state_bytes_with_barrier += bytes(size.state_bytes);
        if size.gradient_bytes > 0 {
            block.trained_numbers += size.numbers as f64;
            block.gathered_bytes += working_bytes;
        } else {
            block.frozen_bytes += working_bytes;
        }
    }
    blocks.into_values().collect()
}
