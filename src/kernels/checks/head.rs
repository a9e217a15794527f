//! Losses against the CPU.

use super::matrix::{Matrix, packed, require};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD, Tensor};
use crate::kernels::head::Logits;
use crate::kernels::{Head, Kernels, Packed, total_loss};

fn compare_loss(kernels: &mut Kernels, stats: &Tensor, right: f64) -> Result<()> {
    let loss = total_loss(&kernels.stream.download(std::slice::from_ref(stats)).wait()?);
    require((loss - right).abs() <= 1e-5 * right.abs(), || {
        format!("the loss is {loss}, not {right}")
    })
}

/// The statistics of logits that come in two chunks, which need both of a team's reductions.
pub fn softmax(kernels: &mut Kernels) -> Result<()> {
    const IDS: usize = 601;
    let batch = packed(&[61], IDS as u32, 1);
    let (tokens, targets) = (kernels.upload_tokens(&batch), batch.targets().iter().flatten());
    let logits = Matrix::padded(tokens.trained.rows(), IDS, 1).times(8.0);
    let (values, stats) =
        (logits.wide(kernels), kernels.stream.allocate(Dtype::F32, logits.rows, QUAD));
    for cols in [0..588, 588..logits.cols] {
        let (values, ids) = (values.slice_cols(&cols), cols.start..cols.end.min(IDS));
        kernels.score(&Logits {
            values,
            ids,
            records: tokens.trained.clone(),
            stats: stats.clone(),
        });
    }
    let of_token = |(t, &target): (usize, &u32)| {
        let row = &logits.row(t)[..IDS];
        let (top, right) = (row.iter().copied().fold(f64::MIN, f64::max), row[target as usize]);
        let sum: f64 = row.iter().map(|logit| (logit - top).exp()).sum();
        [top, sum, right, top - right + sum.ln()]
    };
    let values = targets.enumerate().flat_map(of_token).collect();
    Matrix { rows: logits.rows, cols: QUAD, values }.compare(kernels, "the statistics", &stats)
}

/// The loss and both gradients, on `count` tokens of which some have no target.
pub fn cross_entropy(
    kernels: &mut Kernels,
    count: usize,
    width: usize,
    vocabulary: usize,
) -> Result<()> {
    cross_entropy_of(kernels, &packed(&[count], vocabulary as u32, 1), width, vocabulary)
}

fn cross_entropy_of(
    kernels: &mut Kernels,
    batch: &Packed,
    width: usize,
    vocabulary: usize,
) -> Result<()> {
    const SEED: f64 = 384.0;
    let count = batch.ids().len();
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

    let tokens = kernels.upload_tokens(batch);
    let head = Head { x: x.operand(kernels), weight: weight.operand(kernels), vocabulary };
    let scored = kernels.cross_entropy(&head, &tokens);
    compare_loss(kernels, &scored.stats, loss)?;
    let earlier = Matrix::random(weight.rows, weight.cols, 3);
    let d_weight = earlier.wide(kernels);
    let dx = kernels.cross_entropy_backward(&scored, &tokens, SEED as f32, Some(&d_weight));
    d_logits.product(&weight).compare(kernels, "the input's gradient", &dx)?;
    let sum = d_logits.transposed().product(&x).plus(&earlier);
    sum.compare(kernels, "the weight's gradient", &d_weight)?;
    let last = kernels.last_logits(&head);
    Matrix::from_fn(1, logits.cols, |_, id| logits[(count - 1, id)]).compare(
        kernels,
        "the last logits",
        &last,
    )
}

/// A summed loss must count trained tokens only.
pub fn sum_loss(kernels: &mut Kernels) -> Result<()> {
    let (batch, x) = (packed(&[700], 9, 1), Matrix::padded(700, 30, 1));
    let trained = |t: usize| f64::from(batch.targets()[t].is_some());
    let (tokens, on_device) = (kernels.upload_tokens(&batch), x.operand(kernels));
    let stats = kernels.sum_loss(&on_device, &tokens, 0.5);
    let loss = (0..700).map(|t| 0.5 * trained(t) * x.row(t).iter().sum::<f64>()).sum();
    compare_loss(kernels, &stats, loss)?;
    let dx = kernels.sum_loss_backward(30.into(), &tokens, 1.5);
    Matrix::from_fn(700, 32, |t, c| 1.5 * trained(t) * f64::from(c < 30)).compare(
        kernels,
        "the gradient",
        &dx,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::head::CHUNK_TOKENS;
    use crate::kernels::testing::{PRECISIONS, each_setup, each_variant, plain_kernels};
    use crate::kernels::tuning::Job;

    fn with_targets(count: usize, target: impl Fn(usize) -> Option<u32>) -> Packed {
        let mut batch = Packed::default();
        batch.push(&vec![0; count], &(0..count).map(target).collect::<Vec<_>>());
        batch
    }

    #[test]
    fn the_loss_and_both_gradients_match_the_cpu() {
        each_setup(|kernels| {
            cross_entropy(kernels, 37, 22, 211)?;
            let past_a_chunk =
                with_targets(CHUNK_TOKENS + 9, |t| (t % 1000 > 0).then_some(t as u32 % 3));
            // The logits of the first are kept, and those of the second made again.
            cross_entropy_of(kernels, &past_a_chunk, 5, 3)?;
            cross_entropy_of(kernels, &past_a_chunk, 3, 67)
        });
    }

    #[test]
    fn kept_logits_of_several_chunks_of_ids_give_the_same_gradients() {
        cross_entropy(&mut plain_kernels(Dtype::F32), 3, 516, 8201).unwrap();
    }

    #[test]
    fn a_microbatch_without_targets_has_no_loss_and_no_gradient() {
        each_setup(|kernels| cross_entropy_of(kernels, &with_targets(9, |_| None), 22, 211));
    }

    #[test]
    fn the_head_multiplies_only_trained_tokens_and_remakes_only_large_vocabularies() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let tokens = kernels.upload_tokens(&with_targets(40, |t| (t % 8 == 3).then_some(1)));
        for (vocabulary, products) in [(192, 2), (196, 3)] {
            let [x, weight] =
                [40, vocabulary].map(|rows| Matrix::random(rows, 12, 1).wide(kernels));
            let scored = kernels.cross_entropy(&Head { x, weight, vocabulary }, &tokens);
            kernels.cross_entropy_backward(&scored, &tokens, 1.0, None);
            assert_eq!(
                kernels.stream.take_work().flops as usize,
                products * 2 * 5 * vocabulary * 12
            );
        }
    }

    #[test]
    fn every_team_is_right_at_a_vocabulary_of_151_936() {
        each_variant(&[Job::Rows], |kernels, _| cross_entropy(kernels, 7, 6, 151_936));
    }

    #[test]
    fn the_check_of_a_team_accepts_the_plain_one() {
        PRECISIONS.into_iter().for_each(|operands| softmax(&mut plain_kernels(operands)).unwrap());
    }

    #[test]
    fn a_summed_loss_counts_trained_tokens_only() {
        each_setup(sum_loss);
    }
}
