//! Losses against the CPU.

use super::matrix::{Matrix, packed, require};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD, Tensor};
use crate::kernels::head::Logits;
use crate::kernels::{Head, HeadBlocks, Kernels, Packed, WeightValues, total_loss};

fn compare_loss(kernels: &mut Kernels, stats: &Tensor, right: f64) -> Result<()> {
    let loss = total_loss(&kernels.stream.download(std::slice::from_ref(stats)).wait()?);
    require((loss - right).abs() <= 1e-5 * right.abs(), || {
        format!("the loss is {loss}, not {right}")
    })
}

/// Checks the statistics of logits that come in two blocks, which need both of a team's reductions.
pub fn softmax(kernels: &mut Kernels) -> Result<()> {
    const IDS: usize = 601;
    let batch = packed(&[61], IDS as u32, 1);
    let tokens = kernels.upload_tokens(&batch);
    let targets = batch.targets().iter().flatten();
    let logits = Matrix::padded(tokens.trained.rows(), IDS, 1).times(8.0);
    let values = logits.wide(kernels);
    let stats = kernels.stream.allocate(Dtype::F32, logits.rows, QUAD);
    for cols in [0..588, 588..logits.cols] {
        let values = values.slice_cols(&cols);
        let ids = cols.start..cols.end.min(IDS);
        kernels.score(&Logits {
            values,
            ids,
            records: tokens.trained.clone(),
            stats: stats.clone(),
            cap: None,
        });
    }
    let of_token = |(t, &target): (usize, &u32)| {
        let row = &logits.row(t)[..IDS];
        let top = row.iter().copied().fold(f64::MIN, f64::max);
        let right = row[target as usize];
        let sum: f64 = row.iter().map(|logit| (logit - top).exp()).sum();
        [top, sum, right, top - right + sum.ln()]
    };
    let values = targets.enumerate().flat_map(of_token).collect();
    Matrix { rows: logits.rows, cols: QUAD, values }.compare(kernels, "the statistics", &stats)
}

/// Checks the loss and both gradients, on `count` tokens of which some have no target. They make
/// two examples, whose gradients have different weights.
pub fn cross_entropy(
    kernels: &mut Kernels,
    count: usize,
    width: usize,
    vocabulary: usize,
) -> Result<()> {
    let blocks = HeadBlocks::new(vocabulary.next_multiple_of(QUAD), true);
    cross_entropy_of(
        kernels,
        &packed(&[count / 2, count - count / 2], vocabulary as u32, 1),
        width,
        vocabulary,
        blocks,
        None,
    )
}

/// The same with a cap that leaves some logits nearly as they are, and bends others far.
pub fn capped_cross_entropy(kernels: &mut Kernels) -> Result<()> {
    let blocks = HeadBlocks::new(212, true);
    cross_entropy_of(kernels, &packed(&[37], 211, 1), 22, 211, blocks, Some(5.0))
}

fn cross_entropy_of(
    kernels: &mut Kernels,
    batch: &Packed,
    width: usize,
    vocabulary: usize,
    blocks: HeadBlocks,
    cap: Option<f64>,
) -> Result<()> {
    const SEED: f64 = 384.0;
    let weights = Vec::from_iter([1.0, -0.25].into_iter().cycle().take(batch.examples().len()));
    let weight_of = |t| weights[batch.examples().partition_point(|example| example.end <= t)];
    let count = batch.ids().len();
    let x = Matrix::padded(count, width, 1).times(4.0);
    let weight = Matrix::padded(width, vocabulary, 2).transposed().widened_to(x.cols);
    let raw = x.product(&weight.transposed());
    let capped = |logit: f64| cap.map_or(logit, |cap| cap * (logit / cap).tanh());
    let slope = |logit: f64| cap.map_or(1.0, |cap| (logit / cap).cosh().powi(-2));
    let logits = Matrix::from_fn(raw.rows, raw.cols, |t, id| capped(raw[(t, id)]));
    let mut loss = 0.0;
    let mut d_logits = Matrix::zeros(count, weight.rows);
    for (t, target) in batch.targets().iter().enumerate() {
        let Some(target) = target.map(|id| id as usize) else { continue };
        let sum: f64 = logits.row(t)[..vocabulary].iter().map(|logit| logit.exp()).sum();
        loss += sum.ln() - logits[(t, target)];
        for id in 0..vocabulary {
            let error = logits[(t, id)].exp() / sum - f64::from(id == target);
            d_logits[(t, id)] = SEED * f64::from(weight_of(t)) * error * slope(raw[(t, id)]);
        }
    }

    let tokens = kernels.upload_tokens(batch);
    let tokens = kernels.weigh_examples(&tokens, &weights);
    let all_rows = x.operand(kernels);
    let head = Head {
        x: kernels.trained_rows(&all_rows, &tokens),
        weight: WeightValues::Dense(weight.operand(kernels)),
        vocabulary,
        blocks,
        replaced: Vec::new(),
        cap: cap.map(|cap| cap as f32),
    };
    let evaluated = kernels.cross_entropy(&head, &tokens);
    compare_loss(kernels, &evaluated, loss)?;
    let earlier = Matrix::random(weight.rows, weight.cols, 3);
    let d_weight = earlier.wide(kernels);
    let result = kernels.cross_entropy_with_gradients(&head, &tokens, SEED as f32, Some(&d_weight));
    compare_loss(kernels, &result.stats, loss)?;
    d_logits.product(&weight).compare(kernels, "the input's gradient", &result.dx)?;
    let sum = d_logits.transposed().product(&x).plus(&earlier);
    sum.compare(kernels, "the weight's gradient", &d_weight)?;
    let last = kernels.last_logits(&Head { x: all_rows, ..head });
    Matrix::from_fn(1, logits.cols, |_, id| logits[(count - 1, id)]).compare(
        kernels,
        "the last logits",
        &last,
    )
}

/// A summed loss must count trained tokens only.
pub fn sum_loss(kernels: &mut Kernels) -> Result<()> {
    let batch = packed(&[700], 9, 1);
    let x = Matrix::padded(700, 30, 1);
    let trained = |t: usize| f64::from(batch.targets()[t].is_some());
    let tokens = kernels.upload_tokens(&batch);
    let on_device = x.operand(kernels);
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
    use crate::kernels::testing::{PRECISIONS, each_setup, each_variant, plain_kernels};
    use crate::kernels::tuning::Operation;

    fn with_targets(count: usize, target: impl Fn(usize) -> Option<u32>) -> Packed {
        let mut batch = Packed::default();
        batch.push(&vec![0; count], &(0..count).map(target).collect::<Vec<_>>());
        batch
    }

    #[test]
    fn the_loss_and_both_gradients_match_the_cpu() {
        each_setup(|kernels| {
            cross_entropy(kernels, 37, 22, 211)?;
            let batch = with_targets(300, |t| (t % 100 > 0).then_some(t as u32 % 67));
            let three_by_three = HeadBlocks { tokens: 128, ids: 24, all_ids: 68 };
            cross_entropy_of(kernels, &batch, 5, 67, three_by_three, None)
        });
    }

    #[test]
    fn capped_logits_and_their_gradients_match_the_cpu() {
        each_setup(capped_cross_entropy);
    }

    #[test]
    fn a_microbatch_without_targets_has_no_loss_and_no_gradient() {
        let blocks = HeadBlocks::new(212, true);
        each_setup(|kernels| {
            cross_entropy_of(kernels, &with_targets(9, |_| None), 22, 211, blocks, None)
        });
    }

    #[test]
    fn the_head_trains_in_three_products_of_the_trained_tokens_whatever_its_vocabulary() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let tokens = kernels.upload_tokens(&with_targets(40, |t| (t % 8 == 3).then_some(1)));
        for vocabulary in [8, 20_000] {
            let [x, weight, d_weight] =
                [5, vocabulary, vocabulary].map(|rows| kernels.stream.zeros(Dtype::F32, rows, 12));
            let head = Head {
                x,
                weight: WeightValues::Dense(weight),
                vocabulary,
                blocks: HeadBlocks::new(vocabulary, true),
                replaced: Vec::new(),
                cap: None,
            };
            let product = (2 * 5 * vocabulary * 12) as u64;
            kernels.cross_entropy(&head, &tokens);
            assert_eq!(kernels.stream.take_work().flops, product);
            for (d_weight, products) in [(None, 2), (Some(&d_weight), 3)] {
                kernels.cross_entropy_with_gradients(&head, &tokens, 1.0, d_weight);
                assert_eq!(kernels.stream.take_work().flops, products * product);
            }
        }
    }

    #[test]
    fn blocks_are_even_and_their_logits_stay_within_half_a_gibibyte() {
        for vocabulary in [256, 49_152, 128_256, 151_936, 262_144] {
            let blocks = HeadBlocks::new(vocabulary, true);
            assert!(blocks.tokens >= 512 && blocks.tokens * vocabulary * 4 <= 512 << 20);
        }
        let blocks = HeadBlocks::new(151_936, true);
        let sizes = |count| blocks.of_tokens(count).map(|rows| rows.len()).collect::<Vec<_>>();
        assert_eq!(sizes(768), [768]);
        assert_eq!(sizes(800), [512, 288]);
        assert_eq!(sizes(2048), [768, 768, 512]);
    }

    #[test]
    fn the_inputs_gradient_is_right_however_its_sums_are_split() {
        each_variant(&[Operation::Split], |kernels, _| cross_entropy(kernels, 9, 22, 8192 + 601));
    }

    #[test]
    fn every_team_is_right_at_a_vocabulary_of_151_936() {
        each_variant(&[Operation::Rows], |kernels, _| cross_entropy(kernels, 7, 6, 151_936));
    }

    #[test]
    fn the_check_of_a_team_accepts_the_plain_one() {
        for operands in PRECISIONS {
            softmax(&mut plain_kernels(operands)).unwrap();
        }
    }

    #[test]
    fn a_summed_loss_counts_trained_tokens_only() {
        each_setup(sum_loss);
    }
}
