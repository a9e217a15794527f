//! Losses: the output head with cross-entropy, and a plain sum for a model's own.
//!
//! The head trains in three products. It takes a block of tokens at a time, makes their logits for
//! the whole vocabulary, and turns those into the loss and both gradients before the next block.

use std::ops::{Range, RangeInclusive};

use super::shader_files::shader;
use super::sizes::NEIGHBOURS;
use super::{Addend, Axis, Kernels, MatmulOrder, Packed, Tokens, WeightValues};
use crate::gpu::{Dtype, Launch, QUAD, Residence, Shader, Tensor};
use crate::ranges::blocks;

pub(super) const CROSS_ENTROPY: Shader = shader!("cross_entropy" after "rows_common");
const CROSS_ENTROPY_BY_QUAD: Shader = shader!("cross_entropy" after "quads_common");
const SUM_LOSS: Shader = shader!("sum_loss");
const SUM_LOSS_BACKWARD: Shader = shader!("sum_loss" after "quads_common");

/// The most ids in one product, and in one buffer of logits.
pub const BLOCK_IDS: usize = 8192;
/// The tokens in a block. Fewer would leave its products bound by reading the weight, and more gain
/// nothing.
const BLOCK_TOKENS: RangeInclusive<usize> = 256..=2048;
/// Blocks of tokens are whole tiles of the products.
const TILE_TOKENS: usize = 128;
/// The memory for a block's logits. Every block reads and writes the whole gradient of a trained
/// weight, so such a head needs larger blocks than a frozen one to run at full speed.
const TRAINED_LOGITS_BYTES: usize = 512 << 20;
const FROZEN_LOGITS_BYTES: usize = 256 << 20;
/// How many quads of the logits' gradient an invocation makes, so that they share one load of their
/// token's statistics.
const QUADS_PER_INVOCATION: usize = 8;

/// How a head cuts its logits into blocks. It follows from the weight's shape alone, so sums have
/// the same order on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadBlocks {
    /// The most tokens whose logits exist at one time.
    pub tokens: usize,
    /// The most ids in one product.
    pub(super) ids: usize,
    /// The rows of the weight, with its padding.
    pub(super) all_ids: usize,
}

impl HeadBlocks {
    pub fn new(weight_rows: usize, is_trained: bool) -> Self {
        let budget = if is_trained { TRAINED_LOGITS_BYTES } else { FROZEN_LOGITS_BYTES };
        let affordable = budget / (weight_rows * Dtype::F32.bytes());
        let tokens = affordable.clamp(*BLOCK_TOKENS.start(), *BLOCK_TOKENS.end());
        Self {
            tokens: tokens / TILE_TOKENS * TILE_TOKENS,
            ids: weight_rows.min(BLOCK_IDS),
            all_ids: weight_rows,
        }
    }

    /// The memory for each token of a block: all its logits, and the gradient of some.
    pub fn token_bytes(self, operands: Dtype) -> usize {
        self.all_ids * Dtype::F32.bytes() + self.ids * operands.bytes()
    }

    /// Cuts `count` tokens into blocks of nearly equal sizes, because a thin last block would leave
    /// most of a GPU idle.
    pub(super) fn of_tokens(self, count: usize) -> impl Iterator<Item = Range<usize>> {
        let even = count.div_ceil(count.div_ceil(self.tokens).max(1));
        blocks(count, even.max(1).next_multiple_of(TILE_TOKENS).min(self.tokens))
    }
}

/// One use of the output head.
pub struct Head {
    /// A row for each token with a target, from [`Kernels::trained_rows`].
    pub x: Tensor,
    pub weight: WeightValues,
    /// The rows of `weight` without its padding.
    pub vocabulary: usize,
    pub blocks: HeadBlocks,
    /// Rows that stand in for those of `weight`, in the order of their ids.
    pub replaced: Vec<WeightRows>,
    /// With a cap, a logit becomes `cap * tanh(logit / cap)`.
    pub cap: Option<f32>,
}

/// Some rows of a head's weight, in whole quads.
#[derive(Clone)]
pub struct WeightRows {
    pub ids: Range<usize>,
    pub weight: WeightValues,
    /// What their gradient is added to, if they are trained.
    pub gradient: Option<Tensor>,
}

impl Head {
    /// All of the weight, with its replaced rows in their places, in the blocks of one product each.
    fn blocks_of_ids(&self, d_weight: Option<&Tensor>) -> Vec<WeightRows> {
        let all_ids = self.blocks.all_ids;
        let whole = WeightRows {
            ids: 0..all_ids,
            weight: self.weight.clone(),
            gradient: d_weight.cloned(),
        };
        let mut runs = Vec::new();
        let mut done = 0;
        for replaced in &self.replaced {
            runs.extend([whole.part(done..replaced.ids.start), replaced.clone()]);
            done = replaced.ids.end;
        }
        runs.push(whole.part(done..all_ids));
        let cut = |run: WeightRows| {
            blocks(run.ids.len(), self.blocks.ids).map(move |rows| run.part(rows))
        };
        runs.into_iter().flat_map(cut).collect()
    }
}

impl WeightRows {
    /// Some of these rows. `rows` are counted from the first of them, and are not ids.
    fn part(&self, rows: Range<usize>) -> Self {
        Self {
            ids: self.ids.start + rows.start..self.ids.start + rows.end,
            weight: self.weight.slice_rows(&rows),
            gradient: self.gradient.as_ref().map(|gradient| gradient.slice_rows(&rows)),
        }
    }
}

/// What training gets from the head.
pub struct HeadResult {
    /// A quad for each token with a target, for [`total_loss`].
    pub stats: Tensor,
    /// The gradient of the input in f32, with a row for every token.
    pub dx: Tensor,
}

/// One block of the logits, with the records and the statistics of its tokens.
pub(super) struct Logits {
    pub values: Tensor,
    /// The ids of the block, without the padding.
    pub ids: Range<usize>,
    pub records: Tensor,
    pub stats: Tensor,
    /// The cap that `values` have yet to pass through.
    pub cap: Option<f32>,
}

fn launch_with_cap(shader: Shader, pass: &'static str, cap: Option<f32>) -> Launch {
    Launch::new(shader)
        .choice("pass", pass)
        .constant("capped", usize::from(cap.is_some()))
        .float("cap", cap.unwrap_or_default())
}

impl Logits {
    fn launch(&self, shader: Shader, pass: &'static str, rows: &Range<usize>) -> Launch {
        launch_with_cap(shader, pass, self.cap)
            .uint("first_id", self.ids.start)
            .uint("ids", self.ids.len())
            .read("logits", self.values.slice_rows(rows))
            .read("tokens", self.records.slice_rows(rows))
    }
}

fn token_losses(stats: &[u8]) -> impl Iterator<Item = f64> {
    Dtype::F32.decode(stats).into_iter().skip(3).step_by(QUAD).map(f64::from)
}

/// Adds up the tokens' losses in downloaded statistics.
pub fn total_loss(stats: &[u8]) -> f64 {
    token_losses(stats).sum()
}

/// Adds up a head's losses for each example of `packed`.
pub fn losses_of_examples(stats: &[u8], packed: &Packed) -> Vec<f64> {
    let mut losses = token_losses(stats);
    let counts = (0..packed.examples().len()).map(|index| packed.trained_tokens_of(index));
    counts.map(|count| losses.by_ref().take(count).sum()).collect()
}

impl Kernels {
    /// The rows of `x` whose tokens have a target. In a chat, most tokens usually have none.
    pub fn trained_rows(&mut self, x: &Tensor, tokens: &Tokens) -> Tensor {
        let picked = self.per_token(self.operands, tokens.trained.rows(), x.cols());
        self.pick_rows(&tokens.trained, x, &picked);
        picked
    }

    /// The loss alone, as statistics for [`total_loss`].
    pub fn cross_entropy(&mut self, head: &Head, tokens: &Tokens) -> Tensor {
        let stats = self.per_token(Dtype::F32, head.x.rows(), QUAD);
        for rows in head.blocks.of_tokens(head.x.rows()) {
            for block in head.blocks_of_ids(None) {
                self.scored_logits(head, tokens, &stats, &rows, &block);
            }
        }
        stats
    }

    /// The loss, and the gradients of `seed` times its [weighted](Self::weigh_examples) sum. The
    /// weight's is added to `d_weight`.
    pub fn cross_entropy_with_gradients(
        &mut self,
        head: &Head,
        tokens: &Tokens,
        seed: f32,
        d_weight: Option<&Tensor>,
    ) -> HeadResult {
        let stats = self.per_token(Dtype::F32, head.x.rows(), QUAD);
        let trained_dx = self.zeros_per_token(head.x.rows(), head.x.cols());
        let dx = self.zeros_per_token(tokens.count(), head.x.cols());
        let blocks_of_ids = head.blocks_of_ids(d_weight);
        for rows in head.blocks.of_tokens(head.x.rows()) {
            // A token's gradient needs its statistics over the whole vocabulary.
            let score = |block| self.scored_logits(head, tokens, &stats, &rows, block);
            let all_logits: Vec<_> = blocks_of_ids.iter().map(score).collect();
            let x = head.x.slice_rows(&rows);
            let block_dx = trained_dx.slice_rows(&rows);
            for (WeightRows { ids, weight, gradient }, logits) in
                blocks_of_ids.iter().zip(all_logits)
            {
                let room = self.room_for_block(self.operands, head, &rows, head.blocks.ids);
                let d_logits = room.slice_cols(&(0..ids.len()));
                self.score_backward(&logits, seed, &d_logits);
                let spent_logits = Addend::OutputUsing(&logits.values);
                self.multiply_by_weight(
                    MatmulOrder::Nn,
                    &d_logits,
                    weight,
                    spent_logits,
                    &block_dx,
                );
                if let Some(gradient) = gradient {
                    self.matmul(MatmulOrder::Tn, &d_logits, &x, Addend::Output, gradient);
                }
            }
        }
        self.pick_rows(&tokens.ranks, &trained_dx, &dx);
        HeadResult { stats, dx }
    }

    /// Makes one block of the logits, and adds it to `stats`.
    fn scored_logits(
        &mut self,
        head: &Head,
        tokens: &Tokens,
        stats: &Tensor,
        rows: &Range<usize>,
        block: &WeightRows,
    ) -> Logits {
        let ids = &block.ids;
        let logits = Logits {
            values: self.room_for_block(Dtype::F32, head, rows, ids.len()),
            ids: ids.start..ids.end.min(head.vocabulary),
            records: tokens.trained.slice_rows(rows),
            stats: stats.slice_rows(rows),
            cap: head.cap,
        };
        let x = head.x.slice_rows(rows);
        self.multiply_by_weight(
            MatmulOrder::Nt,
            &x,
            &block.weight,
            Addend::Nothing,
            &logits.values,
        );
        self.score(&logits);
        logits
    }

    /// A tensor for one block of tokens. Every block is cut from a buffer of the same size, so that
    /// the pool can reuse it.
    fn room_for_block(
        &mut self,
        dtype: Dtype,
        head: &Head,
        rows: &Range<usize>,
        cols: usize,
    ) -> Tensor {
        let room = self.token_capacity.max(head.x.rows()).min(head.blocks.tokens);
        self.stream
            .allocate_exactly(Residence::Device, dtype, room, cols)
            .slice_rows(&(0..rows.len()))
    }

    /// Adds a block to the statistics of those before it.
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
                .launch(CROSS_ENTROPY_BY_QUAD, "backward", rows)
                .float("seed", seed)
                .uint("row_quads", values.quads())
                .read("stats", stats.slice_rows(rows))
                .write("d_logits", d_logits.slice_rows(rows))
        });
    }

    /// All logits of the last row of the head's input, followed by their padding.
    pub fn last_logits(&mut self, head: &Head) -> Tensor {
        let logits = self.stream.allocate(Dtype::F32, 1, head.weight.rows());
        let last = head.x.slice_rows(&(head.x.rows() - 1..head.x.rows()));
        for WeightRows { ids, weight, .. } in head.blocks_of_ids(None) {
            let own = logits.slice_cols(&ids);
            self.multiply_by_weight(MatmulOrder::Nt, &last, &weight, Addend::Nothing, &own);
        }
        if head.cap.is_none() {
            return logits;
        }
        let capped = self.stream.allocate(Dtype::F32, 1, logits.cols());
        self.for_each_quad(logits.quads(), &[&logits, &capped], |_| {
            let launch = launch_with_cap(CROSS_ENTROPY_BY_QUAD, "cap", head.cap);
            launch.read("logits", logits.clone()).write("capped_logits", capped.clone())
        });
        capped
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
