//! The activation memory of a run of layers, for one token.

use std::ops::Range;

use crate::planner::{Workload, Workspace};
use crate::schedule::StagePlan;

/// How a stage keeps what its backward passes need.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ActivationMode {
    pub recompute: bool,
    pub in_pieces: bool,
    pub offloads_inputs: bool,
}

impl ActivationMode {
    pub fn of(stage: &StagePlan) -> Self {
        let StagePlan { recompute, in_pieces, offload, .. } = *stage;
        Self { recompute, in_pieces, offloads_inputs: recompute && offload.inputs }
    }
}

/// What a run of layers needs for each token. Layers are added from the last to the first, in the
/// order in which a backward pass goes through them.
#[derive(Clone, Copy, Debug, Default)]
pub struct ActivationMemory {
    pub mode: ActivationMode,
    /// The bytes that are held in the host's memory from F to I.
    pub host_bytes: f64,
    /// The bytes that are held from F to I.
    pub forward_bytes: f64,
    /// The bytes that are held from I to W.
    pub weight_bytes: f64,
    /// The most that F, B or W needs beyond the higher of what is held before and after it.
    passing_bytes: f64,
    /// The most that I needs beyond what is held before it.
    input_bytes: f64,
    /// Unlike the rest, this is not for each token.
    fixed_bytes: f64,
    workspace: Workspace,
}

impl ActivationMemory {
    pub fn empty(mode: ActivationMode) -> Self {
        Self { mode, ..Self::default() }
    }

    pub fn of(workload: &Workload, layers: Range<usize>, mode: ActivationMode) -> Self {
        let mut activations = Self::empty(mode);
        for layer in layers.rev() {
            activations.prepend(workload, layer);
        }
        activations
    }

    pub fn of_stage(workload: &Workload, stage: &StagePlan) -> Self {
        Self::of(workload, stage.layers.clone(), ActivationMode::of(stage))
    }

    pub fn prepend(&mut self, workload: &Workload, layer: usize) {
        let own = &workload.layers[layer];
        let size = if self.mode.in_pieces { &own.memory_in_pieces } else { &own.memory };
        let scratch = size.scratch_bytes as f64;
        let running = size.forward_bytes.max(size.weight_bytes) as f64 + scratch;
        // The embedding has no input.
        let input = if layer == 0 { 0 } else { workload.boundary_bytes };
        let kept = match self.mode {
            ActivationMode { offloads_inputs: true, .. } => {
                self.host_bytes += input as f64;
                0
            }
            ActivationMode { recompute: true, .. } => input,
            _ => size.forward_bytes,
        };
        // While this layer runs, the later layers hold nothing for their I: in F they have not run
        // yet, and in a backward pass they are done.
        self.forward_bytes += kept as f64;
        self.passing_bytes = self.passing_bytes.max(running - self.forward_bytes).max(scratch);
        self.input_bytes = self.input_bytes.max(running + self.weight_bytes - self.forward_bytes);
        self.weight_bytes += size.weight_bytes as f64;
        self.fixed_bytes = self.fixed_bytes.max(size.fixed_bytes as f64);
        self.workspace = self.workspace.covering(size.workspace);
    }

    /// What must stay free, besides all that is held between passes, for any pass over a microbatch
    /// of `tokens` to run.
    pub fn reserve_bytes(&self, tokens: f64) -> f64 {
        let growth = (self.weight_bytes - self.forward_bytes).max(0.0);
        let token_bytes = self.passing_bytes.max(self.input_bytes - growth);
        tokens * token_bytes + self.fixed_bytes + self.workspace.bytes(tokens as u64) as f64
    }
}
