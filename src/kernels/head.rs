//! Losses: the output head with cross-entropy, and a plain sum for a model's own.

use std::ops::Range;

use super::matmul::{Addend, Order};
use super::{Axis, Kernels, Tokens, blocks, shader};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

const CROSS_ENTROPY: Shader = shader!("cross_entropy");
const SUM_LOSS: Shader = shader!("sum_loss");

/// The logits that exist at one time: 64 MiB, large enough for the products to run at full speed.
const CHUNK_TOKENS: usize = 2048;
const CHUNK_IDS: usize = 8192;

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

    fn launch(&self, pass: &'static str, ids: &Range<usize>) -> Launch {
        let launch = Launch::new(CROSS_ENTROPY).choice("pass", pass).uint("first_id", ids.start);
        launch.uint("ids", ids.end.min(self.vocabulary) - ids.start)
    }
}

/// Adds up the tokens' losses in downloaded statistics.
pub fn total_loss(stats: &[u8]) -> f64 {
    Dtype::F32.decode(stats).chunks(QUAD).map(|token| f64::from(token[3])).sum()
}

impl Kernels {
    /// A quad of statistics for each token, for [`total_loss`] and the backward pass.
    pub fn cross_entropy(&mut self, head: &Head, tokens: &Tokens) -> Tensor {
        let all_stats = self.per_token(Dtype::F32, tokens.count(), QUAD);
        for chunk @ [rows, ids] in &head.chunks().collect::<Vec<_>>() {
            let logits = self.logits(head, chunk);
            let (records, stats) = (tokens.records.slice_rows(rows), all_stats.slice_rows(rows));
            self.for_each_row(1, &[&logits, &records, &stats], |rows| {
                head.launch("forward", ids)
                    .read("logits", logits.slice_rows(rows))
                    .read("tokens", records.slice_rows(rows))
                    .write("stats", stats.slice_rows(rows))
            });
        }
        all_stats
    }

    /// For `seed` times the summed loss: the gradient of `x` in f32, and the weight's added to
    /// `d_weight`. One recomputation of the logits serves both.
    pub fn cross_entropy_backward(
        &mut self,
        head: &Head,
        tokens: &Tokens,
        all_stats: &Tensor,
        seed: f32,
        d_weight: Option<&Tensor>,
    ) -> Tensor {
        let dx = self.per_token(Dtype::F32, head.x.rows(), head.x.cols());
        for chunk @ [rows, ids] in &head.chunks().collect::<Vec<_>>() {
            let logits = self.logits(head, chunk);
            let d_logits = self.chunk(self.operands, head, chunk);
            let (records, stats) = (tokens.records.slice_rows(rows), all_stats.slice_rows(rows));
            self.for_each_quad(logits.quads(), &[&logits, &records, &stats], |rows| {
                head.launch("backward", ids)
                    .float("seed", seed)
                    .read("logits", logits.slice_rows(rows))
                    .read("tokens", records.slice_rows(rows))
                    .read("stats", stats.slice_rows(rows))
                    .write("d_logits", d_logits.slice_rows(rows))
            });
            let (x, weight) = (head.x.slice_rows(rows), head.weight.slice_rows(ids));
            let earlier = if ids.start == 0 { Addend::Nothing } else { Addend::Output };
            self.matmul(Order::Nn, &d_logits, &weight, earlier, &dx.slice_rows(rows));
            if let Some(d_weight) = d_weight {
                self.matmul(Order::Tn, &d_logits, &x, Addend::Output, &d_weight.slice_rows(ids));
            }
        }
        dx
    }

    /// All logits of the last token, and their padding.
    pub fn last_logits(&mut self, head: &Head) -> Tensor {
        let logits = self.stream.allocate(Dtype::F32, 1, head.weight.rows());
        let last = head.x.slice_rows(&(head.x.rows() - 1..head.x.rows()));
        self.matmul(Order::Nt, &last, &head.weight, Addend::Nothing, &logits);
        logits
    }

    fn logits(&mut self, head: &Head, chunk @ [rows, ids]: &[Range<usize>; 2]) -> Tensor {
        let logits = self.chunk(Dtype::F32, head, chunk);
        let (x, weight) = (head.x.slice_rows(rows), head.weight.slice_rows(ids));
        self.matmul(Order::Nt, &x, &weight, Addend::Nothing, &logits);
        logits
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
            Launch::new(SUM_LOSS)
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

#[cfg(test)]
mod tests {
    use super::super::testing::{Matrix, each_setup, packed, plain_kernels};
    use super::*;

    fn assert_loss(kernels: &mut Kernels, stats: &Tensor, expected: f64) {
        let loss =
            total_loss(&kernels.stream.download(std::slice::from_ref(stats)).wait().unwrap());
        assert!((loss / expected - 1.0).abs() < 1e-5, "a loss of {loss}, not {expected}");
    }

    fn check(kernels: &mut Kernels, count: usize, width: usize, vocabulary: usize) {
        const SEED: f64 = 384.0;
        let batch = packed(&[count], vocabulary as u32, 1);
        let x = Matrix::padded(count, width, 1).times(4.0);
        let weight = Matrix::padded(width, vocabulary, 2).transposed().widened_to(x.cols);
        let logits = x.product(&weight.transposed());
        let (mut loss, mut d_logits) = (0.0, Matrix::zeros(count, weight.rows));
        for (t, target) in batch.targets().iter().enumerate() {
            let Some(target) = target.map(|id| id as usize) else { continue };
            let sum: f64 = logits.row(t)[..vocabulary].iter().map(|logit| logit.exp()).sum();
            loss += sum.ln() - logits[(t, target)];
            for id in 0..vocabulary {
                d_logits[(t, id)] = SEED * (logits[(t, id)].exp() / sum - f64::from(id == target));
            }
        }

        let tokens = kernels.upload_tokens(&batch);
        let head = Head { x: x.operand(kernels), weight: weight.operand(kernels), vocabulary };
        let stats = kernels.cross_entropy(&head, &tokens);
        assert_loss(kernels, &stats, loss);
        let earlier = Matrix::random(weight.rows, weight.cols, 3);
        let d_weight = earlier.wide(kernels);
        let dx =
            kernels.cross_entropy_backward(&head, &tokens, &stats, SEED as f32, Some(&d_weight));
        d_logits.product(&weight).assert_matches(kernels, &dx);
        d_logits.transposed().product(&x).plus(&earlier).assert_matches(kernels, &d_weight);
        let last = kernels.last_logits(&head);
        Matrix::from_fn(1, logits.cols, |_, id| logits[(count - 1, id)])
            .assert_matches(kernels, &last);
    }

    #[test]
    fn the_loss_and_both_gradients_match_the_cpu() {
        each_setup(|kernels| {
            check(kernels, 37, 22, 211);
            check(kernels, CHUNK_TOKENS + 3, 5, 3);
        });
    }

    #[test]
    fn the_head_is_right_at_a_vocabulary_of_151_936() {
        for operands in [Dtype::F32, Dtype::F16] {
            check(&mut plain_kernels(operands), 7, 6, 151_936);
        }
    }

    #[test]
    fn a_summed_loss_counts_trained_tokens_only() {
        each_setup(|kernels| {
            let (batch, x) = (packed(&[700], 9, 1), Matrix::padded(700, 30, 1));
            let trained = |t: usize| f64::from(batch.targets()[t].is_some());
            let (tokens, on_device) = (kernels.upload_tokens(&batch), x.operand(kernels));
            let stats = kernels.sum_loss(&on_device, &tokens, 0.5);
            assert_loss(
                kernels,
                &stats,
                (0..700).map(|t| 0.5 * trained(t) * x.row(t).iter().sum::<f64>()).sum(),
            );
            let dx = kernels.sum_loss_backward(30.into(), &tokens, 1.5);
            Matrix::from_fn(700, 32, |t, c| 1.5 * trained(t) * f64::from(c < 30))
                .assert_matches(kernels, &dx);
        });
    }
}
