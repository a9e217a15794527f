//! Attention's forward pass, for training and for generation.

use std::ops::Range;

use super::{AttentionBlock, KvCache};
use crate::gpu::{Dtype, Launch, QUAD, Tensor};
use crate::kernels::variants::{AttentionForm, AttentionPass, AttentionVariant};
use crate::kernels::{Angles, Attention, Kernels, Tokens};

/// The most rounds that one invocation may loop, because Mesa 22 would cut a longer loop short.
const MOST_ROUNDS: usize = 60_000;

/// The output of attention, and what its backward pass needs.
pub struct AttentionState {
    pub out: Tensor,
    pub(super) attention: Attention,
    /// The queries, with a row for each of `tokens`, as in `out` and `stats`.
    q: Tensor,
    /// The keys and values, including those of a text's earlier tokens.
    kv: KvCache,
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
        let heads = self.attention.heads;
        let rows = self.rows_of(block);
        let owned = if pass == AttentionPass::Keys { keys } else { &rows };
        let kv = self.kv.rows(keys);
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
            .uint("reach", self.attention.reach(self.longest))
            .float("scale", self.attention.scale)
            .groups([owned.len().div_ceil(variant.owned_tokens()), heads.queries, 1])
            .flops(block.scores(self.attention, self.longest) * pass.flops_per_score(heads))
    }
}

impl Kernels {
    /// `qkv` is `[T, queries | keys | values]`. A token sees its own example, up to itself and
    /// within the window.
    pub fn attend(
        &mut self,
        qkv: &Tensor,
        tokens: &Tokens,
        attention: Attention,
    ) -> AttentionState {
        self.tuning.note_attention(&tokens.packed, attention);
        let attended = self.lay_out_attention(qkv, tokens, attention, usize::MAX);
        self.attend_forward(attended)
    }

    /// Allocates the results, and cuts the work into blocks of at most `most_tokens` a side. No
    /// pass runs yet.
    pub(in crate::kernels) fn lay_out_attention(
        &mut self,
        qkv: &Tensor,
        tokens: &Tokens,
        attention: Attention,
        most_tokens: usize,
    ) -> AttentionState {
        assert_eq!(qkv.shape(), [tokens.count(), attention.heads.qkv_cols()]);
        let longest = tokens.packed.examples().iter().map(Range::len).max().unwrap_or(0).max(1);
        let attention = attention.within(longest);
        let side = self.attention_block(attention, longest).min(most_tokens);
        let kv = KvCache::whole(qkv.slice_cols(&attention.heads.kv_columns()));
        let blocks = AttentionBlock::covering(&tokens.packed, attention, side);
        let q = qkv.slice_cols(&(0..attention.heads.kv_columns().start));
        self.room_for(blocks, q, kv, tokens, attention, longest)
    }

    /// Attention for more tokens of one text, which are first rotated if there are `angles`. Their
    /// keys and values are added to `past`, and those that have left a sliding window are dropped.
    pub fn attend_on(
        &mut self,
        qkv: &Tensor,
        angles: Option<&Angles>,
        tokens: &Tokens,
        attention: Attention,
        past: &mut Option<KvCache>,
    ) -> Tensor {
        let places = tokens.packed.past()..tokens.packed.past() + tokens.count();
        let heads = attention.heads;
        assert_eq!(qkv.shape(), [tokens.count(), heads.qkv_cols()]);
        let new = qkv.slice_cols(&heads.kv_columns());
        let keys = attention.keys_of(&places);
        let kv = self.extend_cache(past.take(), new.shape(), &keys, attention.window);
        *past = Some(kv.clone());
        let q = match angles {
            Some(angles) => self.rotate_into_cache(qkv, angles, heads, &kv.rows(&places)),
            None => {
                self.combine(&new, None, &kv.rows(&places));
                self.convert(&qkv.slice_cols(&(0..heads.kv_columns().start)), self.operands)
            }
        };
        if self.sampling.is_some() && places.len() == 1 {
            return self.attend_one_query(&q, &kv.rows(&keys), attention);
        }

        let attention = attention.within(places.end);
        let side = self.attention_block(attention, places.end);
        let blocks = AttentionBlock::continuing(&places, attention, side);
        let attended = self.room_for(blocks, q, kv, tokens, attention, places.end);
        self.attend_forward(attended).out
    }

    fn room_for(
        &mut self,
        blocks: Vec<AttentionBlock>,
        q: Tensor,
        kv: KvCache,
        tokens: &Tokens,
        attention: Attention,
        longest: usize,
    ) -> AttentionState {
        let heads = attention.heads;
        // An output that later blocks continue from stays f32, and is rounded only at the end.
        let dtype = if AttentionBlock::any_resumes(&blocks) { Dtype::F32 } else { self.operands };
        AttentionState {
            out: self.per_token(dtype, tokens.count(), heads.query_axis().stored()),
            stats: self.per_token(Dtype::F32, tokens.count(), heads.queries * QUAD),
            q,
            kv,
            tokens: tokens.clone(),
            attention,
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
        let head_cols = attended.attention.heads.head_cols();
        let form =
            AttentionForm { pass, head_cols, in_blocks: AttentionBlock::any_resumes(blocks) };
        self.tuning.attention(form).map_err(|error| self.stream.fail(error)).ok()
    }

    /// The most tokens that one launch may take on each side.
    pub(super) fn attention_block(&self, attention: Attention, longest: usize) -> usize {
        let heads = attention.heads;
        let limits = &self.stream.gpu().limits;
        let scores = limits.flops / AttentionPass::Keys.flops_per_score(heads);
        let bounds = [
            limits.binding_bytes / (3 * heads.query_axis().stored() * Dtype::F32.bytes()),
            limits.groups * AttentionVariant::FEWEST_OWNED_TOKENS,
            MOST_ROUNDS,
            scores.isqrt().max(scores / attention.reach(longest)),
        ];
        let most = bounds.into_iter().min().unwrap_or(1).max(1);
        // Round sizes keep examples of a round length inside one block, and blocks inside one buffer.
        1 << most.ilog2()
    }
}
