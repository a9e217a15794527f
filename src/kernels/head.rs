//! Losses: the output head with cross-entropy, and a plain sum for a model's own.

use std::ops::Range;

use super::matmul::{Addend, Order};
use super::{Axis, Kernels, NEIGHBOURS, Tokens, blocks, shader};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

pub(super) const CROSS_ENTROPY: Shader = shader!("cross_entropy" after "rows_common");
const CROSS_ENTROPY_BACKWARD: Shader = shader!("cross_entropy" after "quads_common");
const SUM_LOSS: Shader = shader!("sum_loss");
const SUM_LOSS_BACKWARD: Shader = shader!("sum_loss" after "quads_common");

/// The logits that exist at one time: 64 MiB, large enough for the products to run at full speed.
pub(super) const CHUNK_TOKENS: usize = 2048;
const CHUNK_IDS: usize = 8192;
/// Logits of at most this many widths take less memory than one layer keeps for a token anyway, so
/// they are kept instead of made twice.
const KEPT_WIDTHS: usize = 16;
/// Of the logits' gradient, to share one load of their token's statistics.
const QUADS_PER_INVOCATION: usize = 8;

/// One use of the output head.
#[derive(Clone)]
pub struct Head {
    pub x: Tensor,
    pub weight: Tensor,
    /// The rows of `weight` without its padding.
    pub vocabulary: usize,
}

impl Head {
    fn chunks(&self) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        let ids = blocks(self.weight.rows(), CHUNK_IDS);
        blocks(self.x.rows(), CHUNK_TOKENS)
            .flat_map(move |rows| ids.clone().map(move |ids| [rows.clone(), ids]))
    }
}

/// What the head leaves for its backward pass. Only tokens with a target have a row in it.
pub struct Scored {
    /// A quad for each, for [`total_loss`].
    pub stats: Tensor,
    head: Head,
    /// The logits for each chunk of ids, or none.
    kept: Vec<Tensor>,
}

/// One chunk of the logits, with the records and the statistics of its tokens.
pub(super) struct Logits {
    pub values: Tensor,
    /// Without the padding.
    pub ids: Range<usize>,
    pub records: Tensor,
    pub stats: Tensor,
}

impl Logits {
    fn launch(&self, shader: Shader, pass: &'static str, rows: &Range<usize>) -> Launch {
        Launch::new(shader)
            .choice("pass", pass)
            .uint("first_id", self.ids.start)
            .uint("ids", self.ids.len())
            .read("logits", self.values.slice_rows(rows))
            .read("tokens", self.records.slice_rows(rows))
    }
}

/// Adds up the tokens' losses in downloaded statistics.
pub fn total_loss(stats: &[u8]) -> f64 {
    Dtype::F32.decode(stats).chunks(QUAD).map(|token| f64::from(token[3])).sum()
}

impl Kernels {
    /// Leaves out tokens without a target, which in a chat are often most.
    pub fn cross_entropy(&mut self, head: &Head, tokens: &Tokens) -> Scored {
        let trained = tokens.trained.rows();
        let x = self.per_token(self.operands, trained, head.x.cols());
        self.pick_rows(&tokens.trained, &head.x, &x);
        let stats = self.per_token(Dtype::F32, trained, QUAD);
        let keeps = head.weight.rows() <= KEPT_WIDTHS * x.cols();
        let room = |ids: Range<usize>| self.per_token(Dtype::F32, trained, ids.len());
        let kept = blocks(head.weight.rows(), CHUNK_IDS).filter(|_| keeps).map(room).collect();
        let scored = Scored { stats, kept, head: Head { x, ..head.clone() } };
        for chunk in scored.head.chunks() {
            let logits = self.room_for_logits(&scored, tokens, &chunk);
            self.make_logits(&scored.head, &chunk, &logits);
            self.score(&logits);
        }
        scored
    }

    /// For `seed` times the summed loss: the gradient of `x` in f32, and the weight's added to
    /// `d_weight`. Unless the logits were kept, one recomputation of them serves both.
    pub fn cross_entropy_backward(
        &mut self,
        scored: &Scored,
        tokens: &Tokens,
        seed: f32,
        d_weight: Option<&Tensor>,
    ) -> Tensor {
        let head = &scored.head;
        let dx = self.per_token(Dtype::F32, head.x.rows(), head.x.cols());
        for chunk @ [rows, ids] in &head.chunks().collect::<Vec<_>>() {
            let logits = self.room_for_logits(scored, tokens, chunk);
            if scored.kept.is_empty() {
                self.make_logits(head, chunk, &logits);
            }
            let d_logits = self.chunk(self.operands, head, chunk);
            self.score_backward(&logits, seed, &d_logits);
            let (x, weight) = (head.x.slice_rows(rows), head.weight.slice_rows(ids));
            let earlier = if ids.start == 0 { Addend::Nothing } else { Addend::Output };
            self.matmul(Order::Nn, &d_logits, &weight, earlier, &dx.slice_rows(rows));
            if let Some(d_weight) = d_weight {
                self.matmul(Order::Tn, &d_logits, &x, Addend::Output, &d_weight.slice_rows(ids));
            }
        }
        let of_all_tokens = self.zeros_per_token(tokens.count(), dx.cols());
        self.pick_rows(&tokens.ranks, &dx, &of_all_tokens);
        of_all_tokens
    }

    /// Adds a chunk to the statistics of those before it.
    pub(super) fn score(&mut self, logits: &Logits) {
        let Logits { values, records, stats, .. } = logits;
        self.for_each_row(1, &[values, records, stats], |rows| {
            logits.launch(CROSS_ENTROPY, "forward", rows).write("stats", stats.slice_rows(rows))
        });
    }

    pub(super) fn score_backward(&mut self, logits: &Logits, seed: f32, d_logits: &Tensor) {
        let Logits { values, records, stats, .. } = logits;
        let places = values.quads().div_ceil(NEIGHBOURS * QUADS_PER_INVOCATION) * NEIGHBOURS;
        self.for_each_quad(places, &[values, records, stats], |rows| {
            logits
                .launch(CROSS_ENTROPY_BACKWARD, "backward", rows)
                .float("seed", seed)
                .uint("row_quads", values.quads())
                .read("stats", stats.slice_rows(rows))
                .write("d_logits", d_logits.slice_rows(rows))
        });
    }

    /// All logits of the last token, and their padding.
    pub fn last_logits(&mut self, head: &Head) -> Tensor {
        let logits = self.stream.allocate(Dtype::F32, 1, head.weight.rows());
        let last = head.x.slice_rows(&(head.x.rows() - 1..head.x.rows()));
        self.matmul(Order::Nt, &last, &head.weight, Addend::Nothing, &logits);
        logits
    }

    fn room_for_logits(
        &mut self,
        Scored { head, stats, kept }: &Scored,
        tokens: &Tokens,
        chunk @ [rows, ids]: &[Range<usize>; 2],
    ) -> Logits {
        let values = match kept.get(ids.start / CHUNK_IDS) {
            Some(kept) => kept.slice_rows(rows),
            None => self.chunk(Dtype::F32, head, chunk),
        };
        Logits {
            values,
            ids: ids.start..ids.end.min(head.vocabulary),
            records: tokens.trained.slice_rows(rows),
            stats: stats.slice_rows(rows),
        }
    }

    fn make_logits(&mut self, head: &Head, [rows, ids]: &[Range<usize>; 2], logits: &Logits) {
        let (x, weight) = (head.x.slice_rows(rows), head.weight.slice_rows(ids));
        self.matmul(Order::Nt, &x, &weight, Addend::Nothing, &logits.values);
    }

    /// Every chunk is cut from a buffer of the same size.
    fn chunk(&mut self, dtype: Dtype, head: &Head, [rows, ids]: &[Range<usize>; 2]) -> Tensor {
        let room = self.token_capacity.max(head.x.rows()).min(CHUNK_TOKENS);
        let whole = self.stream.allocate(dtype, room, head.weight.rows().min(CHUNK_IDS));
        whole.slice_rows(&(0..rows.len())).slice_cols(&(0..ids.len()))
    }

    /// Statistics in which a trained token's loss is `weight` times the sum of its row of `x`.
    pub fn sum_loss(&mut self, x: &Tensor, tokens: &Tokens, weight: f32) -> Tensor {
        let stats = self.per_token(Dtype::F32, tokens.count(), QUAD);
        for rows in blocks(x.rows(), self.rows_per_launch(64, [x, &stats, &tokens.records])) {
            let launch = Launch::new(SUM_LOSS)
                .choice("pass", "forward")
                .read("x", x.slice_rows(&rows))
                .read("tokens", tokens.records.slice_rows(&rows))
                .write("stats", stats.slice_rows(&rows))
                .float("weight", weight)
                .uint("rows", rows.len())
                .uint("quads", x.quads());
            self.stream.run(launch.groups([1, rows.len().div_ceil(64), 1]));
        }
        stats
    }

    pub fn sum_loss_backward(&mut self, axis: Axis, tokens: &Tokens, weight: f32) -> Tensor {
        let dx = self.per_token(Dtype::F32, tokens.count(), axis.stored());
        self.for_each_quad(dx.quads(), &[&dx, &tokens.records], |rows| {
            Launch::new(SUM_LOSS_BACKWARD)
                .choice("pass", "backward")
                .read("tokens", tokens.records.slice_rows(rows))
                .write("dx", dx.slice_rows(rows))
                .float("weight", weight)
                .uint("run", axis.run())
                .uint("used", axis.used())
        });
        dx
    }
}
