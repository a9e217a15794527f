//! The model's parameters, gathered by the layers that use them.
//!
//! Sizes are floats throughout the planner: exact up to 8 PiB, and beyond that merely rounded.

use std::collections::BTreeMap;

use crate::planner::Workload;

/// The parameters that exactly the same layers use, and which therefore have the same holders.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// In order. There are several if it is tied.
    pub layers: Vec<usize>,
    /// Working weights and gradients, which every holder has in full.
    pub copy_bytes: f64,
    /// Without a barrier and with one. The holders share it.
    state_bytes: [f64; 2],
    pub trained_numbers: f64,
    /// The working weights that an update changes.
    pub gathered_bytes: f64,
}

impl Block {
    pub fn is_tied(&self) -> bool {
        self.layers.len() > 1
    }

    pub fn state_bytes(&self, barrier: bool) -> f64 {
        self.state_bytes[usize::from(barrier)]
    }

    /// What it takes on each of its holders.
    pub fn bytes(&self, holders: usize, barrier: bool) -> f64 {
        self.copy_bytes + (self.state_bytes(barrier) / holders as f64).ceil()
    }
}

/// In the order in which a forward pass first needs them.
pub fn blocks(workload: &Workload) -> Vec<Block> {
    let mut users = vec![Vec::new(); workload.parameters.len()];
    for (index, layer) in workload.layers.iter().enumerate() {
        layer.parameters.iter().for_each(|&parameter| users[parameter].push(index));
    }
    let mut blocks = BTreeMap::<_, Block>::new();
    for (size, mut layers) in workload.parameters.iter().zip(users) {
        layers.dedup();
        if layers.is_empty() {
            continue;
        }
        let block = blocks.entry(layers.clone()).or_insert(Block { layers, ..Block::default() });
        let bytes = |each: u64| size.numbers as f64 * each as f64;
        block.copy_bytes += bytes(size.working_bytes) + bytes(size.gradient_bytes);
        block.state_bytes[0] += bytes(size.state_bytes_without_barrier);
        block.state_bytes[1] += bytes(size.state_bytes);
        if size.gradient_bytes > 0 {
            block.trained_numbers += size.numbers as f64;
            block.gathered_bytes += bytes(size.working_bytes);
        }
    }
    blocks.into_values().collect()
}
