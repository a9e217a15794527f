//! Attention's backward pass, in five products. `shaders/attention_common.wgsl` describes them.

use super::{AttentionBlock, AttentionState};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};
use crate::kernels::Kernels;
use crate::kernels::shader_files::shader;
use crate::kernels::variants::{AttentionPass, AttentionVariant};

const DELTA: Shader = shader!("attention_delta" after "rows_common");
const SUM_HEADS: Shader = shader!("attention_heads" after "quads_common");

/// How many gradients of scores exist at one time, for each token and head. Blocks are as large as
/// fits into that, so memory grows linearly with the tokens.
const SCORES_PER_TOKEN: usize = 512;
/// Beyond this many tokens the room stops growing. It then holds blocks of 4,096 tokens a side,
/// which fill any GPU.
const MOST_ROOM_TOKENS: usize = 32_768;
/// A row of those gradients is written in whole runs of this many queries.
pub const SCORE_RUN: usize = 8;

/// The tensors and the launches of one backward pass.
pub struct AttentionBackward {
    d_out: Tensor,
    pub d_qkv: Tensor,
    /// What each query head adds to the gradients of the keys, and then of the values. It is part
    /// of `d_qkv` where no heads share a key.
    pub dkv_by_head: Tensor,
    /// Room for the gradients of one block's scores.
    pub score_room: Tensor,
    pub blocks: Vec<AttentionBlock>,
}

impl AttentionBackward {
    /// The gradients of a block's scores. There is a row for each of its keys, and in it for each
    /// head a column for each query.
    pub fn d_scores(&self, attended: &AttentionState, block: &AttentionBlock) -> Tensor {
        let cols =
            attended.attention.heads.queries * block.queries.len().next_multiple_of(SCORE_RUN);
        self.score_room.flat(&(0..block.keys.len() * cols)).reshaped(block.keys.len())
    }

    pub fn launch(
        &self,
        attended: &AttentionState,
        variant: AttentionVariant,
        pass: AttentionPass,
        block: &AttentionBlock,
    ) -> Launch {
        let heads = attended.attention.heads.queries;
        let d_scores = self.d_scores(attended, block);
        let launch =
            attended.launch(variant, pass, block).uint("score_quads", d_scores.quads() / heads);
        if pass == AttentionPass::Queries {
            let dq = self.d_qkv.slice_cols(&(0..self.d_out.cols())).slice_rows(&block.queries);
            return variant.read(launch, "d_scores", d_scores).write("dq", dq);
        }
        variant
            .read(launch, "d_out", self.d_out.slice_rows(&block.queries))
            .read("stats", attended.stats.slice_rows(&block.queries))
            .write("d_scores", d_scores)
            .write("dkv", self.dkv_by_head.slice_rows(&block.keys))
            .uint("heads", heads)
    }
}

impl Kernels {
    /// The gradient of `qkv`, in f32.
    pub fn attend_backward(&mut self, attended: &AttentionState, d_out: &Tensor) -> Tensor {
        let backward = self.lay_out_backward(attended, d_out, usize::MAX);
        self.add_delta_to_stats(attended, &backward.d_out);
        for block in &backward.blocks {
            self.backward_pass(attended, &backward, AttentionPass::Keys, block);
            self.backward_pass(attended, &backward, AttentionPass::Queries, block);
        }
        self.sum_shared_heads(attended, &backward);
        backward.d_qkv
    }

    /// Allocates the results, and cuts the work into blocks of at most `most_tokens` a side. No
    /// pass runs yet.
    pub(in crate::kernels) fn lay_out_backward(
        &mut self,
        attended: &AttentionState,
        d_out: &Tensor,
        most_tokens: usize,
    ) -> AttentionBackward {
        assert_eq!(d_out.shape(), attended.out.shape());
        let heads = attended.attention.heads;
        let tokens = d_out.rows();
        let d_qkv = self.per_token(Dtype::F32, tokens, heads.qkv_cols());
        let dkv_by_head = match heads.sharing() {
            1 => d_qkv.slice_cols(&heads.kv_columns()),
            _ => self.per_token(Dtype::F32, tokens, 2 * d_out.cols()),
        };
        let side = self.backward_block(attended).min(most_tokens);
        let d_out = self.convert(d_out, self.operands);
        let score_room = self.on_piece(MOST_ROOM_TOKENS, |kernels| {
            let cols = heads.queries * SCORES_PER_TOKEN;
            kernels.per_token(kernels.operands, tokens.min(MOST_ROOM_TOKENS), cols)
        });
        AttentionBackward {
            d_out,
            d_qkv,
            dkv_by_head,
            score_room,
            blocks: AttentionBlock::covering(&attended.tokens.packed, attended.attention, side),
        }
    }

    pub(in crate::kernels) fn backward_pass(
        &mut self,
        attended: &AttentionState,
        backward: &AttentionBackward,
        pass: AttentionPass,
        block: &AttentionBlock,
    ) {
        if let Some(variant) = self.attention_variant(pass, attended, &backward.blocks) {
            self.stream.run(backward.launch(attended, variant, pass, block));
        }
    }

    fn add_delta_to_stats(&mut self, attended: &AttentionState, d_out: &Tensor) {
        let AttentionState { out, stats, attention, .. } = attended;
        self.for_each_row(attention.heads.queries, &[out, d_out, stats], |rows| {
            Launch::new(DELTA)
                .read("out", out.slice_rows(rows))
                .read("d_out", d_out.slice_rows(rows))
                .change("stats", stats.slice_rows(rows))
        });
    }

    pub(in crate::kernels) fn sum_shared_heads(
        &mut self,
        attended: &AttentionState,
        backward: &AttentionBackward,
    ) {
        let heads = attended.attention.heads;
        if heads.sharing() == 1 {
            return;
        }
        let parts = &backward.dkv_by_head;
        let dkv = backward.d_qkv.slice_cols(&heads.kv_columns());
        self.for_each_quad(dkv.quads(), &[&dkv, parts], |rows| {
            Launch::new(SUM_HEADS)
                .read("parts", parts.slice_rows(rows))
                .write("dkv", dkv.slice_rows(rows))
                .uint("head_quads", heads.head_cols() / QUAD)
                .uint("sharing", heads.sharing())
        });
    }

    /// The most tokens on each side of a block whose scores fit their room, and one binding.
    fn backward_block(&self, attended: &AttentionState) -> usize {
        let heads = attended.attention.heads;
        let tokens = attended.tokens.count();
        let bound_scores =
            self.stream.gpu().limits.binding_bytes / (heads.queries * self.operands.bytes());
        let bounds = [
            self.attention_block(attended.attention, attended.longest),
            (tokens.clamp(SCORES_PER_TOKEN, MOST_ROOM_TOKENS) * SCORES_PER_TOKEN).isqrt(),
            bound_scores.isqrt().min(bound_scores / SCORE_RUN),
        ];
        1 << bounds.into_iter().min().unwrap_or(1).max(1).ilog2()
    }
}
