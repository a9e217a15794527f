//! Attention's forward pass, for training and for generation.

use std::ops::Range;

use super::AttentionBlock;
use crate::gpu::{Dtype, Launch, QUAD, Tensor};
use crate::kernels::sizes::blocks;
use crate::kernels::variants::{AttentionForm, AttentionPass, AttentionVariant};
use crate::kernels::{Heads, Kernels, Tokens};

/// The most rounds that one invocation may loop, because Mesa 22 would cut a longer loop short.
const MOST_ROUNDS: usize = 60_000;

/// The keys and values of a text's earlier tokens in one layer, for generation.
pub struct KvCache(Tensor);

/// The output of attention, and what its backward pass needs.
pub struct AttentionState {
    pub out: Tensor,
    pub(super) heads: Heads,
    /// The queries, with a row for each of `tokens`, as in `out` and `stats`.
    q: Tensor,
    /// The keys and values, including those of a text's earlier tokens.
    kv: Tensor,
    pub stats: Tensor,
    pub(super) tokens: Tokens,
    blocks: Vec<AttentionBlock>,
    /// The length of the longest example.
    pub(super) longest: usize,
}

impl AttentionState {
    /// The rows of a block's queries.
    fn rows_of(&self, block: &AttentionBlock) -> Range<usize> {
        let past = self.tokens.packed.past();
        block.queries.start - past..block.queries.end - past
    }

    pub fn forward_launch(&self, variant: AttentionVariant, block: &AttentionBlock) -> Launch {
        let rows = self.rows_of(block);
        self.launch(variant, AttentionPass::Forward, block)
            .write("out", self.out.slice_rows(&rows))
            .write("stats", self.stats.slice_rows(&rows))
    }

    /// A launch with its sizes, and with what the pass reads of the forward pass's input.
    pub(super) fn launch(
        &self,
        variant: AttentionVariant,
        pass: AttentionPass,
        block: &AttentionBlock,
    ) -> Launch {
        let AttentionBlock { queries, keys, resume } = block;
        let heads = self.heads;
        let rows = self.rows_of(block);
        let owned = if pass == AttentionPass::Keys { keys } else { &rows };
        let kv = self.kv.slice_rows(keys);
        let width = heads.key_axis().stored();

        let mut launch = variant.launch(pass, heads.head_cols());
        launch = variant.read(launch, "k", kv.slice_cols(&(0..width)));
        if pass != AttentionPass::Queries {
            launch = variant.read(launch, "v", kv.slice_cols(&(width..2 * width)));
            launch = variant.read(launch, "q", self.q.slice_rows(&rows));
        }
        launch
            .constant("head_quads", heads.head_cols() / QUAD)
            .constant("resume", usize::from(*resume))
            .read("spans", self.tokens.spans.slice_rows(owned))
            .uint("first_query", queries.start)
            .uint("queries", queries.len())
            .uint("first_key", keys.start)
            .uint("keys", keys.len())
            .uint("sharing", heads.sharing())
            .float("scale", (heads.dim as f32).sqrt().recip())
            .groups([owned.len().div_ceil(variant.owned_tokens()), heads.queries, 1])
            .flops(block.scores(self.longest) * pass.flops_per_score(heads))
    }
}

impl Kernels {
    /// `qkv` is `[T, queries | keys | values]`. A token sees its own example, up to itself.
    pub fn attend(&mut self, qkv: &Tensor, tokens: &Tokens, heads: Heads) -> AttentionState {
        self.tuning.note_attention(&tokens.packed, heads);
        let attended = self.lay_out_attention(qkv, tokens, heads, usize::MAX);
        self.attend_forward(attended)
    }

    /// Allocates the results, and cuts the work into blocks of at most `most_tokens` a side. No
    /// pass runs yet.
    pub(in crate::kernels) fn lay_out_attention(
        &mut self,
        qkv: &Tensor,
        tokens: &Tokens,
        heads: Heads,
        most_tokens: usize,
    ) -> AttentionState {
        let longest = tokens.packed.examples().iter().map(Range::len).max().unwrap_or(0).max(1);
        let side = self.attention_block(heads, longest).min(most_tokens);
        let kv = qkv.slice_cols(&heads.kv_columns());
        self.room_for(
            AttentionBlock::covering(&tokens.packed, side),
            qkv,
            &kv,
            tokens,
            heads,
            longest,
        )
    }

    /// Attention for more tokens of one text. Their keys and values are added to `past`.
    pub fn attend_on(
        &mut self,
        qkv: &Tensor,
        tokens: &Tokens,
        heads: Heads,
        past: &mut Option<KvCache>,
    ) -> Tensor {
        let first = tokens.packed.past();
        let end = tokens.packed.past() + tokens.count();
        let new = qkv.slice_cols(&heads.kv_columns());
        let kv = match past.take() {
            Some(KvCache(kv)) if kv.rows() >= end => kv,
            smaller => {
                let kv = self.stream.allocate(new.dtype(), end.next_power_of_two(), new.cols());
                if let Some(KvCache(old)) = smaller {
                    self.combine(&old.slice_rows(&(0..first)), None, &kv.slice_rows(&(0..first)));
                }
                kv
            }
        };
        self.combine(&new, None, &kv.slice_rows(&(first..end)));

        let step = self.attention_block(heads, end);
        let mut launches = Vec::new();
        for rows in blocks(tokens.count(), step) {
            let queries = first + rows.start..first + rows.end;
            // Every query sees the first key, so its block comes first.
            let block = |keys: Range<usize>| AttentionBlock {
                queries: queries.clone(),
                resume: keys.start > 0,
                keys,
            };
            launches.extend(blocks(queries.end, step).map(block));
        }
        let attended = self.room_for(launches, qkv, &kv, tokens, heads, end);
        *past = Some(KvCache(kv));
        self.attend_forward(attended).out
    }

    fn room_for(
        &mut self,
        blocks: Vec<AttentionBlock>,
        qkv: &Tensor,
        kv: &Tensor,
        tokens: &Tokens,
        heads: Heads,
        longest: usize,
    ) -> AttentionState {
        assert_eq!(qkv.shape(), [tokens.count(), heads.qkv_cols()]);
        // An output that later blocks continue from stays f32, and is rounded only at the end.
        let dtype = if AttentionBlock::any_resumes(&blocks) { Dtype::F32 } else { self.operands };
        AttentionState {
            out: self.per_token(dtype, tokens.count(), heads.query_axis().stored()),
            stats: self.per_token(Dtype::F32, tokens.count(), heads.queries * QUAD),
            q: qkv.slice_cols(&(0..heads.kv_columns().start)),
            kv: kv.clone(),
            tokens: tokens.clone(),
            heads,
            blocks,
            longest,
        }
    }

    fn attend_forward(&mut self, mut attended: AttentionState) -> AttentionState {
        self.forward_pass(&attended);
        attended.out = self.convert(&attended.out, self.operands);
        attended
    }

    pub(in crate::kernels) fn forward_pass(&mut self, attended: &AttentionState) {
        if let Some(variant) =
            self.attention_variant(AttentionPass::Forward, attended, &attended.blocks)
        {
            for block in &attended.blocks {
                self.stream.run(attended.forward_launch(variant, block));
            }
        }
    }

    /// The variant for a pass. If the device has none that works, this stops the stream and returns
    /// None.
    pub(super) fn attention_variant(
        &self,
        pass: AttentionPass,
        attended: &AttentionState,
        blocks: &[AttentionBlock],
    ) -> Option<AttentionVariant> {
        let head_cols = attended.heads.head_cols();
        let form =
            AttentionForm { pass, head_cols, in_blocks: AttentionBlock::any_resumes(blocks) };
        self.tuning.attention(form).map_err(|error| self.stream.fail(error)).ok()
    }

    /// The most tokens that one launch may take on each side.
    pub(super) fn attention_block(&self, heads: Heads, longest: usize) -> usize {
        let limits = &self.stream.gpu().limits;
        let scores = limits.flops / AttentionPass::Keys.flops_per_score(heads);
        let bounds = [
            limits.binding_bytes / (3 * heads.query_axis().stored() * Dtype::F32.bytes()),
            limits.groups * AttentionVariant::FEWEST_OWNED_TOKENS,
            MOST_ROUNDS,
            scores.isqrt().max(scores / longest),
        ];
        let most = bounds.into_iter().min().unwrap_or(1).max(1);
        // Round sizes keep examples of a round length inside one block, and blocks inside one buffer.
        1 << most.ilog2()
    }
}
