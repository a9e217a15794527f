//! What all launchers of one worker share.

use std::ops::Range;
use std::sync::Arc;

use super::sizes::{LOOP_ROUNDS, NEIGHBOURS, QUADS_PER_GROUP, row_blocks};
use super::tuning::{Operation, Variant};
use super::{Sites, Tuning};
use crate::gpu::{Dtype, ElementType, Gpu, Launch, Residence, Stream, Tensor, power_of_two_within};

/// The most tokens of a text that is sampled.
#[derive(Clone, Copy, Debug)]
pub struct TextLimits {
    /// All that the model sees, which caches have room for.
    pub context: usize,
    /// Those of one forward pass.
    pub piece: usize,
}

/// A worker's stream, and what its launchers share.
pub struct Kernels {
    pub stream: Stream,
    /// The precision of matrix operands and their gradients.
    pub operands: Dtype,
    pub sites: Sites,
    pub(super) tuning: Arc<Tuning>,
    /// The tokens that every per-token buffer has room for.
    pub(super) token_capacity: usize,
    /// The numbers that the buffer for decoded matrices has room for.
    pub(super) decoding_capacity: usize,
    /// This is None in training, which never takes the kernels for single tokens.
    pub(super) sampling: Option<TextLimits>,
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

    /// Kernels that only count the memory which some work would take, on a device that splits long
    /// sums towards `split_groups` workgroups. They need no GPU.
    pub fn counting(operands: Dtype, split_groups: usize) -> Self {
        let gpu = Gpu::imaginary();
        let plain = Tuning::plain(gpu, operands);
        let tuning = plain.with_only(Operation::Split, Variant::Split(split_groups));
        Self::on(Stream::counting(gpu), Arc::new(tuning))
    }

    fn on(stream: Stream, tuning: Arc<Tuning>) -> Self {
        Self {
            stream,
            operands: tuning.operands(),
            sites: Sites::default(),
            tuning,
            token_capacity: 0,
            decoding_capacity: 0,
            sampling: None,
        }
    }

    /// The same kernels, for sampling. They compute in f32, whatever the formats of the weights.
    pub fn for_sampling(self, limits: TextLimits) -> Self {
        assert_eq!(self.operands, Dtype::F32);
        Self { sampling: Some(limits), ..self }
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
        self.per_token_in(Residence::Device, element.into(), tokens, cols)
    }

    fn per_token_in(
        &mut self,
        residence: Residence,
        element: ElementType,
        tokens: usize,
        cols: usize,
    ) -> Tensor {
        let rows = tokens.max(self.token_capacity);
        let room = self.stream.allocate_exactly(residence, element, rows, cols);
        let tensor = room.slice_rows(&(0..tokens));
        if element.is_scaled() { tensor.with_scale(self.sites.next_tensor()) } else { tensor }
    }

    /// A copy in `residence` of an f32 tensor with a row for each token.
    pub fn move_rows(&mut self, rows: &Tensor, residence: Residence) -> Tensor {
        let copy = self.per_token_in(residence, Dtype::F32.into(), rows.rows(), rows.cols());
        self.stream.copy(rows, &copy);
        copy
    }

    /// Runs `work` on a piece of a microbatch. Its per-token buffers have room for only `tokens`.
    pub fn on_piece<T>(&mut self, tokens: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let whole = self.token_capacity;
        self.token_capacity = whole.min(tokens.next_multiple_of(16));
        let result = work(self);
        self.token_capacity = whole;
        result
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
