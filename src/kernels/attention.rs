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

    /// The columns of the queries, the keys and the values.
    fn columns(self) -> [Range<usize>; 3] {
        let (keys, width) = (self.query_axis().stored(), self.key_axis().stored());
        [0..keys, keys..keys + width, keys + width..keys + 2 * width]
    }
}

/// What attention leaves for its backward pass.
pub struct Attended {
    pub out: Tensor,
    heads: Heads,
    qkv: Tensor,
    stats: Tensor,
    spans: Tensor,
    /// Blocks of queries and keys, those on the diagonal first.
    pairs: Vec<[Range<usize>; 2]>,
    longest: usize,
}

impl Attended {
    fn launch(&self, pass: &'static str, [queries, keys]: &[Range<usize>; 2]) -> Launch {
        let heads = self.heads;
        let [q, k, v] = heads.columns().map(|columns| self.qkv.slice_cols(&columns));
        let (own, own_heads) =
            if pass == "keys" { (keys, heads.keys) } else { (queries, heads.queries) };
        Launch::new(ATTENTION)
            .choice("pass", pass)
            .constant("head_quads", heads.head_cols() / QUAD)
            .read("q", q.slice_rows(queries))
            .read("k", k.slice_rows(keys))
            .read("v", v.slice_rows(keys))
            .read("spans", self.spans.slice_rows(own))
            .uint("first_query", queries.start)
            .uint("queries", queries.len())
            .uint("first_key", keys.start)
            .uint("keys", keys.len())
            .uint("kv_heads", heads.keys)
            .uint("sharing", heads.queries / heads.keys)
            .uint("resume", usize::from(queries != keys))
            .float("scale", (heads.dim as f32).sqrt().recip())
            .groups([own.len().div_ceil(LANES), own_heads, 1])
            .flops(queries.len() * keys.len().min(self.longest) * flops_per_score(heads))
    }
}

fn flops_per_score(heads: Heads) -> usize {
    8 * heads.query_axis().stored()
}

impl Kernels {
    /// `qkv` is `[T, queries | keys | values]`. A token sees its own example, up to itself.
    pub fn attend(&mut self, qkv: &Tensor, tokens: &Tokens, heads: Heads) -> Attended {
        assert_eq!(qkv.shape(), [tokens.count(), heads.qkv_cols()]);
        let longest = tokens.packed.examples().iter().map(Range::len).max().unwrap_or(0).max(1);
        let block = self.attention_block(heads, longest);
        let starts: Vec<_> = tokens.packed.spans().map(|span| span.start).collect();
        let all = blocks(tokens.count(), block);
        let mut pairs: Vec<_> = all.clone().map(|block| [block.clone(), block]).collect();
        let on_diagonal = pairs.len();
        for queries in all.clone() {
            let seen =
                |keys: &Range<usize>| keys.end <= queries.start && keys.end > starts[queries.start];
            pairs.extend(all.clone().filter(seen).map(|keys| [queries.clone(), keys]));
        }

        // An output that later blocks go on from is rounded only at the end.
        let dtype = if pairs.len() > on_diagonal { Dtype::F32 } else { self.operands };
        let mut attended = Attended {
            out: self.per_token(dtype, tokens.count(), heads.query_axis().stored()),
            stats: self.per_token(Dtype::F32, tokens.count(), heads.queries * QUAD),
            spans: tokens.spans.clone(),
            qkv: qkv.clone(),
            heads,
            pairs,
            longest,
        };
        for pair @ [queries, _] in &attended.pairs {
            let launch =
                attended.launch("forward", pair).write("out", attended.out.slice_rows(queries));
            self.stream.run(launch.write("stats", attended.stats.slice_rows(queries)));
        }
        attended.out = self.convert(&attended.out, self.operands);
        attended
    }

    /// The gradient of `qkv`, in f32.
    pub fn attend_backward(&mut self, attended: &Attended, d_out: &Tensor) -> Tensor {
        let Attended { out, heads, stats, pairs, .. } = attended;
        assert_eq!(d_out.shape(), out.shape());
        let d_qkv = self.per_token(Dtype::F32, out.rows(), heads.qkv_cols());
        let [q, k, v] = heads.columns();
        for pair @ [queries, _] in pairs {
            let launch = attended
                .launch("queries", pair)
                .read("out", out.slice_rows(queries))
                .read("d_out", d_out.slice_rows(queries))
                .write("stats", stats.slice_rows(queries))
                .write("dq", d_qkv.slice_cols(&q).slice_rows(queries));
            self.stream.run(launch);
        }
        for pair @ [queries, keys] in pairs {
            let launch = attended
                .launch("keys", pair)
                .read("d_out", d_out.slice_rows(queries))
                .read("stats", stats.slice_rows(queries))
                .write("dkv", d_qkv.slice_cols(&(k.start..v.end)).slice_rows(keys));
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
    fn attention_is_right_at_4096_tokens() {
        check(&mut plain_kernels(Dtype::F32), &[4096], Heads::new(2, 1, 2));
    }

    #[test]
    fn many_heads_on_one_key_stay_under_the_loop_limit_of_mesa_22() {
        check(&mut plain_kernels(Dtype::F32), &[270], Heads::new(256, 1, 2));
    }
}
