//! What all launchers of one worker share.

use std::ops::Range;
use std::sync::Arc;

use super::sizes::{LOOP_ROUNDS, NEIGHBOURS, QUADS_PER_GROUP, row_blocks};
use super::{Sites, Tuning};
use crate::gpu::{Dtype, ElementType, Launch, Stream, Tensor, power_of_two_within};

/// A worker's stream, and what its launchers share.
pub struct Kernels {
    pub stream: Stream,
    /// The precision of matrix operands and their gradients.
    pub operands: Dtype,
    pub sites: Sites,
    pub(super) tuning: Arc<Tuning>,
    /// The tokens that every per-token buffer has room for.
    pub(super) token_capacity: usize,
}

impl Kernels {
    pub fn new(tuning: &Arc<Tuning>) -> Self {
        Self::on(Stream::new(tuning.gpu()), tuning.clone())
    }

    /// Kernels for variants that are not trusted yet. Whatever those do, they cannot spoil a
    /// worker's tensors, flags or device.
    pub(super) fn isolated(tuning: Tuning) -> Self {
        Self::on(Stream::isolated(tuning.gpu()), Arc::new(tuning))
    }

    /// Kernels that run nothing, for finding out what some work would launch.
    pub(super) fn dry(tuning: Tuning) -> Self {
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

    /// A tensor with a row for each token, whose contents are arbitrary. In f16 it has a scale of
    /// its own, so an operation must allocate the same f16 tensors in the same order on every
    /// device and microbatch.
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
    /// It is a power of two, so that blocks end where buffers do, and buffers change no sum.
    pub(super) fn rows_per_launch<'a>(
        &self,
        rows_per_group: usize,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> usize {
        let limits = &self.stream.gpu().limits;
        let bound = tensors.into_iter().map(|tensor| tensor.rows_within(limits.binding_bytes));
        let covered = power_of_two_within(limits.groups.saturating_mul(rows_per_group));
        bound.fold(covered, usize::min).max(1)
    }

    /// Runs a shader that follows `shaders/quads_common.wgsl` on `quads` of every row, in blocks of
    /// rows. `launch` binds a block of `tensors`.
    pub(super) fn for_each_quad(
        &mut self,
        quads: usize,
        tensors: &[&Tensor],
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        self.visit_quads(self.stream.gpu().limits.quads_per_invocation, quads, tensors, launch);
    }

    /// Like [`for_each_quad`](Self::for_each_quad), with `visits` quads for each invocation.
    pub(super) fn visit_quads(
        &mut self,
        visits: usize,
        quads: usize,
        tensors: &[&Tensor],
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        let gpu = self.stream.gpu();
        let covered = gpu.limits.groups.saturating_mul(QUADS_PER_GROUP * visits) / quads;
        let bound = self.rows_per_launch(usize::MAX, tensors.iter().copied());
        let step = power_of_two_within(covered).min(bound).clamp(1, LOOP_ROUNDS);
        for rows in row_blocks(tensors, step) {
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
