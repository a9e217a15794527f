//! Causal grouped-query attention.

mod backward;
mod heads;
mod variant;

use std::ops::Range;

pub(super) use backward::SCORE_RUN;
pub use heads::Heads;
use serde::{Deserialize, Serialize};
pub use variant::{SHADERS, Variant};

use super::{Kernels, Packed, Tokens, blocks};
use crate::gpu::{Dtype, Launch, QUAD, Tensor};

/// Of one invocation, which Mesa 22 would cut short.
const MOST_ROUNDS: usize = 60_000;

/// The three launches of attention, as `shaders/attention_common.wgsl` describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    Forward,
    Keys,
    Queries,
}

impl Pass {
    pub const ALL: [Self; 3] = [Self::Forward, Self::Keys, Self::Queries];

    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Queries => "queries",
            Self::Keys => "keys",
        }
    }

    /// For a query and a key, over all heads: two for each number in each of its products.
    fn flops_per_score(self, heads: Heads) -> usize {
        let products = match self {
            Self::Forward => 2,
            Self::Keys => 4,
            Self::Queries => 1,
        };
        2 * products * heads.query_axis().stored()
    }
}

/// All that makes attention compile to different shaders, besides the variant and the precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub pass: Pass,
    pub head_cols: usize,
    /// Whether some launches go on from others.
    pub in_blocks: bool,
}

/// The keys and values of a text's earlier tokens in one layer, for generation.
pub struct Past(Tensor);

/// One launch: places of queries and of keys, and whether others came before it.
pub struct Block {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    resume: bool,
}

impl Block {
    /// Those of at most `side` tokens a side in which some query of `packed` sees a key.
    fn covering(packed: &Packed, side: usize) -> Vec<Self> {
        let starts: Vec<_> = packed.spans().map(|span| span.start).collect();
        let all = blocks(starts.len(), side);
        // The diagonal comes first, for there every query sees a key and every key a query.
        let diagonal =
            all.clone().map(|own| Self { queries: own.clone(), keys: own, resume: false });
        let mut covering: Vec<_> = diagonal.collect();
        for queries in all.clone() {
            let seen =
                |keys: &Range<usize>| keys.end <= queries.start && keys.end > starts[queries.start];
            let block = |keys| Self { queries: queries.clone(), keys, resume: true };
            covering.extend(all.clone().filter(seen).map(block));
        }
        covering
    }

    fn any_resumes(blocks: &[Self]) -> bool {
        blocks.iter().rev().any(|block| block.resume)
    }

    /// At most, where no example is longer than `longest`.
    fn scores(&self, longest: usize) -> usize {
        let Self { queries, keys, .. } = self;
        let seen = queries.len() * keys.len().min(longest);
        match keys.end <= queries.start {
            // Only one example can span two blocks.
            true => seen.min(longest.pow(2) / 4),
            false => seen / if queries == keys { 2 } else { 1 },
        }
    }
}

/// What attention leaves for its backward pass.
pub struct Attended {
    pub out: Tensor,
    heads: Heads,
    /// A row for each of `tokens`, as in `out` and `stats`.
    q: Tensor,
    /// Also of the text's earlier tokens.
    kv: Tensor,
    pub(super) stats: Tensor,
    tokens: Tokens,
    blocks: Vec<Block>,
    longest: usize,
}

impl Attended {
    /// The rows of a block's queries.
    fn rows_of(&self, block: &Block) -> Range<usize> {
        let past = self.tokens.packed.past();
        block.queries.start - past..block.queries.end - past
    }

    pub(super) fn forward_launch(&self, variant: Variant, block: &Block) -> Launch {
        let rows = self.rows_of(block);
        self.launch(variant, Pass::Forward, block)
            .write("out", self.out.slice_rows(&rows))
            .write("stats", self.stats.slice_rows(&rows))
    }

    /// A launch with its sizes, and with what the pass reads of the forward pass's input.
    fn launch(&self, variant: Variant, pass: Pass, block: &Block) -> Launch {
        let Block { queries, keys, resume } = block;
        let heads = self.heads;
        let rows = self.rows_of(block);
        let owned = if pass == Pass::Keys { keys } else { &rows };
        let kv = self.kv.slice_rows(keys);
        let width = heads.key_axis().stored();

        let mut launch = variant.launch(pass, heads.head_cols());
        launch = variant.read(launch, "k", kv.slice_cols(&(0..width)));
        if pass != Pass::Queries {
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
    pub fn attend(&mut self, qkv: &Tensor, tokens: &Tokens, heads: Heads) -> Attended {
        self.tuning.note_attention(tokens, heads);
        let attended = self.lay_out_attention(qkv, tokens, heads, usize::MAX);
        self.attend_forward(attended)
    }

    /// Room for the results, and blocks of at most `most_tokens` a side. Nothing runs yet.
    pub(super) fn lay_out_attention(
        &mut self,
        qkv: &Tensor,
        tokens: &Tokens,
        heads: Heads,
        most_tokens: usize,
    ) -> Attended {
        let longest = tokens.packed.examples().iter().map(Range::len).max().unwrap_or(0).max(1);
        let side = self.attention_block(heads, longest).min(most_tokens);
        let kv = qkv.slice_cols(&heads.kv_columns());
        self.room_for(Block::covering(&tokens.packed, side), qkv, &kv, tokens, heads, longest)
    }

    /// Attention for more tokens of one text. Their keys and values are added to `past`.
    pub fn attend_on(
        &mut self,
        qkv: &Tensor,
        tokens: &Tokens,
        heads: Heads,
        past: &mut Option<Past>,
    ) -> Tensor {
        let (first, end) = (tokens.packed.past(), tokens.packed.past() + tokens.count());
        let new = qkv.slice_cols(&heads.kv_columns());
        let kv = match past.take() {
            Some(Past(kv)) if kv.rows() >= end => kv,
            smaller => {
                let kv = self.stream.allocate(new.dtype(), end.next_power_of_two(), new.cols());
                if let Some(Past(old)) = smaller {
                    self.combine(&old.slice_rows(&(0..first)), None, &kv.slice_rows(&(0..first)));
                }
                kv
            }
        };
        self.combine(&new, None, &kv.slice_rows(&(first..end)));

        let (step, mut launches) = (self.attention_block(heads, end), Vec::new());
        for rows in blocks(tokens.count(), step) {
            let queries = first + rows.start..first + rows.end;
            // Every query sees the first key, so its block comes first.
            let block = |keys: Range<usize>| Block {
                queries: queries.clone(),
                resume: keys.start > 0,
                keys,
            };
            launches.extend(blocks(queries.end, step).map(block));
        }
        let attended = self.room_for(launches, qkv, &kv, tokens, heads, end);
        *past = Some(Past(kv));
        self.attend_forward(attended).out
    }

    fn room_for(
        &mut self,
        blocks: Vec<Block>,
        qkv: &Tensor,
        kv: &Tensor,
        tokens: &Tokens,
        heads: Heads,
        longest: usize,
    ) -> Attended {
        assert_eq!(qkv.shape(), [tokens.count(), heads.qkv_cols()]);
        // An output that later blocks go on from is rounded only at the end.
        let dtype = if Block::any_resumes(&blocks) { Dtype::F32 } else { self.operands };
        Attended {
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

    fn attend_forward(&mut self, mut attended: Attended) -> Attended {
        self.forward_pass(&attended);
        attended.out = self.convert(&attended.out, self.operands);
        attended
    }

    pub(super) fn forward_pass(&mut self, attended: &Attended) {
        if let Some(variant) = self.attention_variant(Pass::Forward, attended, &attended.blocks) {
            for block in &attended.blocks {
                self.stream.run(attended.forward_launch(variant, block));
            }
        }
    }

    /// None if the device has no variant that works, which stops the stream.
    fn attention_variant(
        &self,
        pass: Pass,
        attended: &Attended,
        blocks: &[Block],
    ) -> Option<Variant> {
        let head_cols = attended.heads.head_cols();
        let form = Form { pass, head_cols, in_blocks: Block::any_resumes(blocks) };
        self.tuning.attention(form).map_err(|error| self.stream.fail(error)).ok()
    }

    /// The most tokens that one launch may take on each side.
    fn attention_block(&self, heads: Heads, longest: usize) -> usize {
        let limits = &self.stream.gpu().limits;
        let scores = limits.flops / Pass::Keys.flops_per_score(heads);
        let bounds = [
            limits.binding_bytes / (3 * heads.query_axis().stored() * Dtype::F32.bytes()),
            limits.groups * Variant::FEWEST_OWNED_TOKENS,
            MOST_ROUNDS,
            scores.isqrt().max(scores / longest),
        ];
        let most = bounds.into_iter().min().unwrap_or(1).max(1);
        // Round sizes keep examples of a round length inside one block.
        1 << most.ilog2()
    }
}
