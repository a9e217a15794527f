//! One typed launcher for each shader.
//!
//! T is the tokens of a microbatch, its examples end to end, and C a model's width. Launchers split
//! their work to fit the device's limits, so callers never see those.

mod attention;
mod axis;
pub mod bench;
mod checks;
pub mod doctor;
mod elementwise;
mod embedding;
mod head;
pub mod inventory;
mod label;
pub mod matmul;
mod norm;
mod optimizer;
mod rotary;
mod rows;
mod scales;
mod self_test;
#[cfg(test)]
pub mod testing;
mod tokens;
mod tuning;

use std::ops::Range;
use std::sync::Arc;

pub use attention::{Heads, Past};
pub use axis::Axis;
pub use elementwise::Function;
pub use head::{Head, HeadBlocks, WeightRows, total_loss};
pub use label::Label;
pub use norm::Norm;
pub use optimizer::{Moments, UpdateFactors, UpdateTarget};
pub use rotary::Rotary;
pub use scales::{Magnitudes, Position, Scales, Site, Sites, note_magnitude, suitable_exponent};
pub use tokens::{Packed, Tokens};
pub use tuning::{Choice, KernelMode, Tuner, Tuning};

use crate::gpu::{Dtype, ElementType, Launch, Stream, Tensor};

/// Mesa 22 silently ends an invocation's loops after 65,535 rounds in all.
const LOOP_ROUNDS: usize = 32_768;
/// The workgroup of shaders with an invocation for each quad.
const QUADS_PER_GROUP: usize = 256;
/// The invocations that share a run of quads: the lanes of a CPU driver, and 128 bytes on a GPU.
const NEIGHBOURS: usize = 8;

/// Compiled shaders are told apart by name, so two frames of one file must differ in their `pass`.
macro_rules! shader {
    ($name:literal $(after $($common:literal),+)?) => {
        $crate::gpu::Shader {
            name: $name,
            template: concat!(
                $($(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $common, ".wgsl")),)+)?
                include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl")),
            ),
        }
    };
}
use shader;

/// A worker's stream, and what its launchers share.
pub struct Kernels {
    pub stream: Stream,
    /// The precision of matrix operands and their gradients.
    pub operands: Dtype,
    pub sites: Sites,
    tuning: Arc<Tuning>,
    token_capacity: usize,
}

impl Kernels {
    pub fn new(tuning: &Arc<Tuning>) -> Self {
        Self::on(Stream::new(tuning.gpu()), tuning.clone())
    }

    /// For variants that are not trusted yet: they can spoil no tensor, flag or device of a worker.
    fn isolated(tuning: Tuning) -> Self {
        Self::on(Stream::isolated(tuning.gpu()), Arc::new(tuning))
    }

    /// For finding out what some work would launch.
    fn dry(tuning: Tuning) -> Self {
        Self::on(Stream::dry(tuning.gpu()), Arc::new(tuning))
    }

    fn on(stream: Stream, tuning: Arc<Tuning>) -> Self {
        Self {
            stream,
            operands: tuning.operands(),
            sites: Sites::default(),
            tuning,
            token_capacity: 0,
        }
    }

    /// Makes room for microbatches of `tokens`. Smaller ones then use the same buffers, so a pool
    /// neither fills with odd sizes nor allocates in a steady step.
    pub fn reserve_tokens(&mut self, tokens: usize) {
        if tokens > self.token_capacity {
            self.token_capacity = tokens.next_multiple_of(16);
            self.stream.trim();
        }
    }

    /// A tensor with a row for each token, holding anything. In f16 it has a scale of its own, so an
    /// operation must allocate the same f16 tensors in the same order on every device and microbatch.
    pub fn per_token(
        &mut self,
        element: impl Into<ElementType>,
        tokens: usize,
        cols: usize,
    ) -> Tensor {
        let element = element.into();
        let room = self.stream.allocate(element, tokens.max(self.token_capacity), cols);
        let tensor = room.slice_rows(&(0..tokens));
        if element.is_scaled() { tensor.with_scale(self.sites.next_tensor()) } else { tensor }
    }

    pub fn zeros_per_token(&mut self, tokens: usize, cols: usize) -> Tensor {
        let zeros = self.per_token(Dtype::F32, tokens, cols);
        self.stream.clear(&zeros);
        zeros
    }

    /// The most rows of `tensors` that one launch can bind, and cover with a row of workgroups.
    fn rows_per_launch<'a>(
        &self,
        rows_per_group: usize,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> usize {
        let limits = &self.stream.gpu().limits;
        let bound = tensors.into_iter().map(|tensor| tensor.rows_within(limits.binding_bytes));
        bound.fold(limits.groups.saturating_mul(rows_per_group), usize::min).max(1)
    }

    /// Runs a shader that follows `shaders/quads_common.wgsl` on `quads` of every row, in blocks of
    /// rows. `launch` binds a block of `tensors`.
    fn for_each_quad(
        &mut self,
        quads: usize,
        tensors: &[&Tensor],
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        self.visit_quads(self.stream.gpu().limits.quads_per_invocation, quads, tensors, launch);
    }

    /// The same, with `visits` quads for each invocation.
    fn visit_quads(
        &mut self,
        visits: usize,
        quads: usize,
        tensors: &[&Tensor],
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        let gpu = self.stream.gpu();
        let covered = gpu.limits.groups.saturating_mul(QUADS_PER_GROUP * visits) / quads;
        let bound = self.rows_per_launch(usize::MAX, tensors.iter().copied());
        for rows in blocks(tensors[0].rows(), covered.min(bound).clamp(1, LOOP_ROUNDS)) {
            let groups = (rows.len() * quads).div_ceil(QUADS_PER_GROUP * visits);
            let block = launch(&rows)
                .constant("visits", visits)
                .uint("rows", rows.len())
                .uint("quads", quads)
                .uint("rows_on", NEIGHBOURS / quads)
                .uint("quads_on", NEIGHBOURS % quads);
            self.stream.run(block.groups([groups, 1, 1]));
        }
    }
}

/// `0..total` in runs of at most `step`.
fn blocks(total: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..total).step_by(step).map(move |start| start..total.min(start.saturating_add(step)))
}
