//! Causal grouped-query attention.

use std::ops::Range;

use super::{Axis, Kernels, Tokens, blocks, shader};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

const ATTENTION: Shader = shader!("attention");
const LANES: usize = 32;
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
    fn kv_columns(self) -> Range<usize> {
        self.query_axis().stored()..self.qkv_cols()
    }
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
    stats: Tensor,
    spans: Tensor,
    past: usize,
    blocks: Vec<Block>,
    longest: usize,
}

impl Attended {
    fn rows(&self, block: &Block) -> Range<usize> {
        block.queries.start - self.past..block.queries.end - self.past
    }

    fn launch(&self, pass: &'static str, block: &Block) -> Launch {
        let (heads, rows, Block { queries, keys, resume }) = (self.heads, self.rows(block), block);
        let (own, own_heads) =
            if pass == "keys" { (keys, heads.keys) } else { (&rows, heads.queries) };
        let (kv, width) = (self.kv.slice_rows(keys), heads.key_axis().stored());
        let scores =
            queries.len() * keys.len().min(self.longest) / if queries == keys { 2 } else { 1 };
        let products = match pass {
            "forward" => 2,
            "queries" => 3,
            _ => 4,
        };
        Launch::new(ATTENTION)
            .choice("pass", pass)
            .constant("head_quads", heads.head_cols() / QUAD)
            .read("q", self.q.slice_rows(&rows))
            .read("k", kv.slice_cols(&(0..width)))
            .read("v", kv.slice_cols(&(width..2 * width)))
            .read("spans", self.spans.slice_rows(own))
            .uint("first_query", queries.start)
            .uint("queries", queries.len())
            .uint("first_key", keys.start)
            .uint("keys", keys.len())
            .uint("kv_heads", heads.keys)
            .uint("sharing", heads.queries / heads.keys)
            .uint("resume", usize::from(*resume))
            .float("scale", (heads.dim as f32).sqrt().recip())
            .groups([own.len().div_ceil(LANES), own_heads, 1])
            .flops(scores * flops_per_score(heads) * products / 4)
    }
}

/// In the pass over keys, which has the most: four products.
fn flops_per_score(heads: Heads) -> usize {
    8 * heads.query_axis().stored()
}

impl Kernels {
    /// `qkv` is `[T, queries | keys | values]`. A token sees its own example, up to itself.
    pub fn attend(&mut self, qkv: &Tensor, tokens: &Tokens, heads: Heads) -> Attended {
        let longest = tokens.packed.examples().iter().map(Range::len).max().unwrap_or(0).max(1);
        let starts: Vec<_> = tokens.packed.spans().map(|span| span.start).collect();
        let all = blocks(tokens.count(), self.attention_block(heads, longest));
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
        self.attend_in(launches, [qkv, &kv], tokens, heads, longest)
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
        let out = self.attend_in(launches, [qkv, &kv], tokens, heads, end).out;
        *past = Some(Past(kv));
        out
    }

    fn attend_in(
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
        let mut attended = Attended {
            out: self.per_token(dtype, tokens.count(), heads.query_axis().stored()),
            stats: self.per_token(Dtype::F32, tokens.count(), heads.queries * QUAD),
            q: qkv.slice_cols(&(0..heads.kv_columns().start)),
            kv: kv.clone(),
            spans: tokens.spans.clone(),
            past: tokens.packed.past(),
            heads,
            blocks,
            longest,
        };
        for block in &attended.blocks {
            let rows = attended.rows(block);
            let launch =
                attended.launch("forward", block).write("out", attended.out.slice_rows(&rows));
            self.stream.run(launch.write("stats", attended.stats.slice_rows(&rows)));
        }
        attended.out = self.convert(&attended.out, self.operands);
        attended
    }

    /// The gradient of `qkv`, in f32.
    pub fn attend_backward(&mut self, attended: &Attended, d_out: &Tensor) -> Tensor {
        let Attended { out, heads, stats, blocks, .. } = attended;
        assert_eq!(d_out.shape(), out.shape());
        let d_qkv = self.per_token(Dtype::F32, out.rows(), heads.qkv_cols());
        for block @ Block { queries, .. } in blocks {
            let launch = attended
                .launch("queries", block)
                .read("out", out.slice_rows(queries))
                .read("d_out", d_out.slice_rows(queries))
                .write("stats", stats.slice_rows(queries))
                .write("dq", d_qkv.slice_cols(&(0..out.cols())).slice_rows(queries));
            self.stream.run(launch);
        }
        for block @ Block { queries, keys, .. } in blocks {
            let launch = attended
                .launch("keys", block)
                .read("d_out", d_out.slice_rows(queries))
                .read("stats", stats.slice_rows(queries))
                .write("dkv", d_qkv.slice_cols(&heads.kv_columns()).slice_rows(keys));
            self.stream.run(launch);
        }
        d_qkv
    }

    /// The most tokens that one launch may take on each side.
    fn attention_block(&self, heads: Heads, longest: usize) -> usize {
        let limits = &self.stream.gpu().limits;
        let scores = limits.flops / flops_per_score(heads);
        let bounds = [
            limits.binding_bytes / (heads.qkv_cols() * Dtype::F32.bytes()),
            limits.groups * LANES,
            MOST_ROUNDS / (heads.queries / heads.keys),
            scores.isqrt().max(scores / longest),
        ];
        let most = bounds.into_iter().min().unwrap_or(1).max(1);
        // Round sizes keep examples of a round length inside one block.
        1 << most.ilog2()
    }
}

#[cfg(test)]
mod tests {
    use super::super::Packed;
    use super::super::testing::{Matrix, each_setup, packed, plain_kernels};
    use super::*;

    /// The output and the gradient of `qkv`, with every row of scores written out.
    fn attention(qkv: &Matrix, d_out: &Matrix, batch: &Packed, heads: Heads) -> (Matrix, Matrix) {
        let (mut out, mut d_qkv) =
            (Matrix::zeros(d_out.rows, d_out.cols), Matrix::zeros(qkv.rows, qkv.cols));
        let (width, scale) = (heads.head_cols(), (heads.dim as f64).sqrt().recip());
        let dot = |a: &[f64], b: &[f64]| (0..width).map(|d| a[d] * b[d]).sum::<f64>();
        for (t, span) in batch.spans().enumerate() {
            for head in 0..heads.queries {
                let q = head * width;
                let k = (heads.queries + head / (heads.queries / heads.keys)) * width;
                let v = k + heads.keys * width;
                let seen = span.start..t + 1;
                let score = |s| (dot(&qkv.row(t)[q..], &qkv.row(s)[k..]) * scale).exp();
                let weights: Vec<_> = seen.clone().map(score).collect();
                let sum: f64 = weights.iter().sum();
                let d_weights: Vec<_> =
                    seen.clone().map(|s| dot(&d_out.row(t)[q..], &qkv.row(s)[v..])).collect();
                let mean: f64 = weights.iter().zip(&d_weights).map(|(w, d)| w / sum * d).sum();
                for (i, s) in seen.enumerate() {
                    let weight = weights[i] / sum;
                    let d_score = weight * (d_weights[i] - mean) * scale;
                    for d in 0..width {
                        out[(t, q + d)] += weight * qkv[(s, v + d)];
                        d_qkv[(t, q + d)] += d_score * qkv[(s, k + d)];
                        d_qkv[(s, k + d)] += d_score * qkv[(t, q + d)];
                        d_qkv[(s, v + d)] += weight * d_out[(t, q + d)];
                    }
                }
            }
        }
        (out, d_qkv)
    }

    fn check(kernels: &mut Kernels, lengths: &[usize], heads: Heads) {
        let batch = packed(lengths, 9, 1);
        let tokens = kernels.upload_tokens(&batch);
        let qkv = Matrix::random(tokens.count(), heads.qkv_cols(), 1).times(2.0);
        let d_out = Matrix::random(tokens.count(), heads.query_axis().stored(), 2);
        let (out, d_qkv) = attention(&qkv, &d_out, &batch, heads);
        let (on_device, d_out_on_device) = (qkv.operand(kernels), d_out.operand(kernels));
        let attended = kernels.attend(&on_device, &tokens, heads);
        out.assert_matches(kernels, &attended.out);
        let gradient = kernels.attend_backward(&attended, &d_out_on_device);
        d_qkv.assert_matches(kernels, &gradient);
    }

    #[test]
    fn packed_examples_do_not_see_each_other() {
        each_setup(|kernels| {
            check(kernels, &[1], Heads::new(1, 1, 2));
            check(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, 10));
        });
    }

    #[test]
    fn a_text_fed_in_pieces_attends_as_if_it_were_whole() {
        let heads = Heads::new(6, 2, 10);
        let (qkv, d_out) = (
            Matrix::random(150, heads.qkv_cols(), 1),
            Matrix::zeros(150, heads.query_axis().stored()),
        );
        let whole = attention(&qkv, &d_out, &packed(&[150], 9, 1), heads).0;
        each_setup(|kernels| {
            let (on_device, mut past) = (qkv.operand(kernels), None);
            for rows in [0..7, 7..8, 8..9, 9..149, 149..150] {
                let tokens =
                    kernels.upload_tokens(&Packed::continuing(rows.start, &vec![0; rows.len()]));
                let out =
                    kernels.attend_on(&on_device.slice_rows(&rows), &tokens, heads, &mut past);
                Matrix::from_fn(rows.len(), whole.cols, |t, c| whole[(rows.start + t, c)])
                    .assert_matches(kernels, &out);
            }
        });
    }

    #[test]
    fn attention_is_right_at_4096_tokens() {
        check(&mut plain_kernels(Dtype::F32), &[4096], Heads::new(2, 1, 2));
    }

    #[test]
    fn many_heads_on_one_key_stay_under_the_loop_limit_of_mesa_22() {
        check(&mut plain_kernels(Dtype::F32), &[270], Heads::new(256, 1, 2));
    }
}
