//! Causal grouped-query attention.

mod variant;

use std::ops::Range;

use serde::{Deserialize, Serialize};
pub use variant::{SHADERS, Variant};

use super::{Axis, Kernels, Tokens, blocks};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Launch, QUAD, Tensor};

/// One invocation's rounds in the pass over keys, which has the longest loops.
const MOST_ROUNDS: usize = 60_000;

/// The shape of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) dim: usize,
}

impl Heads {
    /// `queries` heads of an even size `dim`, which share `keys` key and value heads equally.
    pub fn new(queries: usize, keys: usize, dim: usize) -> Self {
        Self { queries, keys, dim }
    }

    /// The axis of the queries, and of attention's output.
    pub fn query_axis(self) -> Axis {
        Axis::heads(self.queries, self.dim)
    }

    /// The axis of the keys, and of the values.
    pub fn key_axis(self) -> Axis {
        Axis::heads(self.keys, self.dim)
    }

    pub(crate) fn head_cols(self) -> usize {
        Axis::heads(1, self.dim).stored()
    }

    pub(crate) fn qkv_axis(self) -> Axis {
        Axis::heads(self.queries + 2 * self.keys, self.dim)
    }

    pub(crate) fn qkv_cols(self) -> usize {
        self.qkv_axis().stored()
    }

    pub(crate) fn check(self) -> Result<()> {
        let Self { queries, keys, dim } = self;
        match queries * dim > 0 && queries.is_multiple_of(keys) && dim.is_multiple_of(2) {
            true => Ok(()),
            false => Err(Error::input(format!(
                "attention needs an even head size, and query heads that share the key heads \
                 equally, not {self:?}"
            ))),
        }
    }

    /// Where the keys and then the values lie, after the queries.
    pub(super) fn kv_columns(self) -> Range<usize> {
        self.query_axis().stored()..self.qkv_cols()
    }
}

/// The three launches of attention, as `shaders/attention_common.wgsl` describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    Forward,
    Queries,
    Keys,
}

impl Pass {
    pub const ALL: [Self; 3] = [Self::Forward, Self::Queries, Self::Keys];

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
            Self::Queries => 3,
            Self::Keys => 4,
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

/// The gradients of attention's output and of its input.
pub(super) struct Gradients {
    pub d_out: Tensor,
    pub d_qkv: Tensor,
}

/// The keys and values of a text's earlier tokens in one layer, for generation.
pub struct Past(Tensor);

/// One launch: places of queries and of keys, and whether others came before it.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    resume: bool,
}

/// What attention leaves for its backward pass.
pub struct Attended {
    pub out: Tensor,
    heads: Heads,
    /// From the place `past` on, as are `out`, `stats` and `spans`.
    q: Tensor,
    /// From the place 0 on.
    kv: Tensor,
    pub(super) stats: Tensor,
    spans: Tensor,
    past: usize,
    blocks: Vec<Block>,
    longest: usize,
}

impl Attended {
    fn in_blocks(&self) -> bool {
        self.blocks.iter().any(|block| block.resume)
    }

    /// The launches of a pass. Only the forward one goes without `gradients`.
    pub(super) fn launches(
        &self,
        variant: Variant,
        pass: Pass,
        gradients: Option<&Gradients>,
    ) -> impl Iterator<Item = Launch> {
        self.blocks.iter().map(move |block| {
            let rows = block.queries.start - self.past..block.queries.end - self.past;
            let (out, stats) = (self.out.slice_rows(&rows), self.stats.slice_rows(&rows));
            let launch = self.reading(variant, pass, block, &rows);
            let Some(Gradients { d_out, d_qkv }) = gradients.filter(|_| pass != Pass::Forward)
            else {
                return launch.write("out", out).write("stats", stats);
            };
            let launch = variant.read(launch, "d_out", d_out.slice_rows(&rows));
            if pass == Pass::Queries {
                let dq = d_qkv.slice_cols(&(0..out.cols())).slice_rows(&rows);
                return launch.read("out", out).write("stats", stats).write("dq", dq);
            }
            let dkv = d_qkv.slice_cols(&self.heads.kv_columns()).slice_rows(&block.keys);
            launch.read("stats", stats).write("dkv", dkv)
        })
    }

    /// A launch with what all passes read.
    fn reading(&self, variant: Variant, pass: Pass, block: &Block, rows: &Range<usize>) -> Launch {
        let (heads, Block { queries, keys, resume }) = (self.heads, block);
        let (own, own_heads) =
            if pass == Pass::Keys { (keys, heads.keys) } else { (rows, heads.queries) };
        let (kv, width) = (self.kv.slice_rows(keys), heads.key_axis().stored());
        let operands = [
            ("q", self.q.slice_rows(rows)),
            ("k", kv.slice_cols(&(0..width))),
            ("v", kv.slice_cols(&(width..2 * width))),
        ];
        let seen = queries.len() * keys.len().min(self.longest);
        // At most: only one example can span two blocks.
        let scores = match keys.end <= queries.start {
            true => seen.min(self.longest.pow(2) / 4),
            false => seen / if queries == keys { 2 } else { 1 },
        };
        let read = |launch, (name, operand)| variant.read(launch, name, operand);
        operands
            .into_iter()
            .fold(variant.launch(pass), read)
            .constant("head_quads", heads.head_cols() / QUAD)
            .constant("resume", usize::from(*resume))
            .read("spans", self.spans.slice_rows(own))
            .uint("first_query", queries.start)
            .uint("queries", queries.len())
            .uint("first_key", keys.start)
            .uint("keys", keys.len())
            .uint("kv_heads", heads.keys)
            .uint("sharing", heads.queries / heads.keys)
            .float("scale", (heads.dim as f32).sqrt().recip())
            .groups([own.len().div_ceil(variant.owned_tokens()), own_heads, 1])
            .flops(scores * pass.flops_per_score(heads))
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
        let starts: Vec<_> = tokens.packed.spans().map(|span| span.start).collect();
        let all = blocks(tokens.count(), self.attention_block(heads, longest).min(most_tokens));
        // The diagonal comes first, for there every query sees a key and every key a query.
        let diagonal =
            all.clone().map(|own| Block { queries: own.clone(), keys: own, resume: false });
        let mut launches: Vec<_> = diagonal.collect();
        for queries in all.clone() {
            let seen =
                |keys: &Range<usize>| keys.end <= queries.start && keys.end > starts[queries.start];
            launches.extend(all.clone().filter(seen).map(|keys| Block {
                queries: queries.clone(),
                keys,
                resume: true,
            }));
        }
        let kv = qkv.slice_cols(&heads.kv_columns());
        self.room_for(launches, [qkv, &kv], tokens, heads, longest)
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
        let attended = self.room_for(launches, [qkv, &kv], tokens, heads, end);
        *past = Some(Past(kv));
        self.attend_forward(attended).out
    }

    fn room_for(
        &mut self,
        blocks: Vec<Block>,
        [qkv, kv]: [&Tensor; 2],
        tokens: &Tokens,
        heads: Heads,
        longest: usize,
    ) -> Attended {
        assert_eq!(qkv.shape(), [tokens.count(), heads.qkv_cols()]);
        // An output that later blocks go on from is rounded only at the end.
        let dtype =
            if blocks.iter().any(|block| block.resume) { Dtype::F32 } else { self.operands };
        Attended {
            out: self.per_token(dtype, tokens.count(), heads.query_axis().stored()),
            stats: self.per_token(Dtype::F32, tokens.count(), heads.queries * QUAD),
            q: qkv.slice_cols(&(0..heads.kv_columns().start)),
            kv: kv.clone(),
            spans: tokens.spans.clone(),
            past: tokens.packed.past(),
            heads,
            blocks,
            longest,
        }
    }

    fn attend_forward(&mut self, mut attended: Attended) -> Attended {
        self.attention_pass(&attended, Pass::Forward, None);
        attended.out = self.convert(&attended.out, self.operands);
        attended
    }

    /// The gradient of `qkv`, in f32.
    pub fn attend_backward(&mut self, attended: &Attended, d_out: &Tensor) -> Tensor {
        assert_eq!(d_out.shape(), attended.out.shape());
        let d_qkv = self.per_token(Dtype::F32, d_out.rows(), attended.heads.qkv_cols());
        let gradients = Gradients { d_out: self.convert(d_out, self.operands), d_qkv };
        self.attention_pass(attended, Pass::Queries, Some(&gradients));
        self.attention_pass(attended, Pass::Keys, Some(&gradients));
        gradients.d_qkv
    }

    pub(super) fn attention_pass(
        &mut self,
        attended: &Attended,
        pass: Pass,
        gradients: Option<&Gradients>,
    ) {
        let (head_cols, in_blocks) = (attended.heads.head_cols(), attended.in_blocks());
        match self.tuning.attention(Form { pass, head_cols, in_blocks }) {
            Ok(variant) => attended
                .launches(variant, pass, gradients)
                .for_each(|launch| self.stream.run(launch)),
            Err(error) => self.stream.fail(error),
        }
    }

    /// The most tokens that one launch may take on each side.
    fn attention_block(&self, heads: Heads, longest: usize) -> usize {
        let limits = &self.stream.gpu().limits;
        let scores = limits.flops / Pass::Keys.flops_per_score(heads);
        let bounds = [
            limits.binding_bytes / (heads.qkv_cols() * Dtype::F32.bytes()),
            limits.groups * Variant::FEWEST_OWNED_TOKENS,
            MOST_ROUNDS / (heads.queries / heads.keys),
            scores.isqrt().max(scores / longest),
        ];
        let most = bounds.into_iter().min().unwrap_or(1).max(1);
        // Round sizes keep examples of a round length inside one block.
        1 << most.ilog2()
    }
}
