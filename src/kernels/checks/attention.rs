//! Attention against the CPU.

use super::matrix::{Matrix, packed};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD};
use crate::kernels::attention::{Form, Gradients, Pass};
use crate::kernels::{Heads, Kernels, Packed};

struct Answer {
    out: Matrix,
    stats: Matrix,
    d_qkv: Matrix,
}

/// With every row of scores written out. Without `d_out`, gradients stay zero.
fn attention(qkv: &Matrix, d_out: Option<&Matrix>, batch: &Packed, heads: Heads) -> Answer {
    let (width, scale) = (heads.head_cols(), (heads.dim as f64).sqrt().recip());
    let [mut out, mut stats, mut d_qkv] = [heads.queries * width, heads.queries * QUAD, qkv.cols]
        .map(|cols| Matrix::zeros(qkv.rows, cols));
    let dot = |a: &[f64], b: &[f64]| a[..width].iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let add = |sum: &mut [f64], factor: f64, x: &[f64]| {
        sum[..width].iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
    };
    for (t, span) in batch.spans().enumerate() {
        for head in 0..heads.queries {
            let q = head * width;
            let k = (heads.queries + head / (heads.queries / heads.keys)) * width;
            let v = k + heads.keys * width;
            let score = |s| (dot(&qkv.row(t)[q..], &qkv.row(s)[k..]) * scale).exp();
            let scores: Vec<_> = (span.start..=t).map(score).collect();
            let sum: f64 = scores.iter().sum();
            let weights = || (span.start..=t).zip(scores.iter().map(|score| score / sum));
            weights()
                .for_each(|(s, weight)| add(&mut out.row_mut(t)[q..], weight, &qkv.row(s)[v..]));
            stats[(t, head * QUAD)] = sum.log2();

            let Some(d_out) = d_out.map(|d_out| &d_out.row(t)[q..]) else { continue };
            let mean: f64 =
                weights().map(|(s, weight)| weight * dot(d_out, &qkv.row(s)[v..])).sum();
            stats[(t, head * QUAD + 1)] = mean;
            for (s, weight) in weights() {
                let d_score = weight * (dot(d_out, &qkv.row(s)[v..]) - mean) * scale;
                add(&mut d_qkv.row_mut(t)[q..], d_score, &qkv.row(s)[k..]);
                add(&mut d_qkv.row_mut(s)[k..], d_score, &qkv.row(t)[q..]);
                add(&mut d_qkv.row_mut(s)[v..], weight, d_out);
            }
        }
    }
    Answer { out, stats, d_qkv }
}

/// `qkv` and `d_out`.
fn inputs(tokens: usize, heads: Heads) -> [Matrix; 2] {
    let qkv = Matrix::random(tokens, heads.qkv_cols(), 1).times(2.0);
    [qkv, Matrix::random(tokens, heads.query_axis().stored(), 2)]
}

/// All passes in turn, on examples of these lengths.
pub fn whole(kernels: &mut Kernels, lengths: &[usize], heads: Heads) -> Result<()> {
    let batch = packed(lengths, 9, 1);
    let (tokens, [qkv, d_out]) = (kernels.upload_tokens(&batch), inputs(batch.ids().len(), heads));
    let answer = attention(&qkv, Some(&d_out), &batch, heads);
    let (qkv, d_out) = (qkv.operand(kernels), d_out.operand(kernels));
    let attended = kernels.attend(&qkv, &tokens, heads);
    answer.out.compare(kernels, "the output", &attended.out)?;
    let gradient = kernels.attend_backward(&attended, &d_out);
    answer.d_qkv.compare(kernels, "the gradient", &gradient)
}

/// One pass alone, from what the CPU says that the passes before it leave.
pub fn one_pass(kernels: &mut Kernels, Form { pass, head_cols, in_blocks }: Form) -> Result<()> {
    // Past one workgroup of every variant, with examples that end inside tiles.
    let (batch, heads) = (packed(&[21, 1, 53, 6], 9, 1), Heads::new(4, 2, head_cols));
    let (tokens, [qkv, d_out]) = (kernels.upload_tokens(&batch), inputs(batch.ids().len(), heads));
    let answer = attention(&qkv, (pass != Pass::Forward).then_some(&d_out), &batch, heads);
    let qkv = qkv.operand(kernels);
    let mut attended =
        kernels.lay_out_attention(&qkv, &tokens, heads, if in_blocks { 40 } else { usize::MAX });
    if pass == Pass::Forward {
        kernels.attention_pass(&attended, pass, None);
        answer.out.compare(kernels, "the output", &attended.out)?;
        return answer.stats.compare(kernels, "the statistics", &attended.stats);
    }

    // The pass over queries must make the second statistic itself.
    let is_given = |col| col % QUAD == 0 || pass == Pass::Keys;
    let stats = &answer.stats;
    let given =
        Matrix::from_fn(stats.rows, stats.cols, |t, c| stats[(t, c)] * f64::from(is_given(c)));
    (attended.out, attended.stats) = (answer.out.operand(kernels), given.wide(kernels));
    let gradients = Gradients {
        d_out: d_out.operand(kernels),
        d_qkv: kernels.noise(Dtype::F32, qkv.rows(), qkv.cols()),
    };
    kernels.attention_pass(&attended, pass, Some(&gradients));
    let own = if pass == Pass::Keys { heads.kv_columns() } else { 0..d_out.cols };
    let found = Matrix::read(kernels, &gradients.d_qkv)?.columns(&own);
    answer.d_qkv.columns(&own).compare_with(kernels, "the gradient", &found)?;
    stats.compare(kernels, "the statistics", &attended.stats)
}

/// A text that comes in pieces, as in generation, must attend as if it were whole.
pub fn in_pieces(kernels: &mut Kernels, heads: Heads) -> Result<()> {
    let qkv = Matrix::random(150, heads.qkv_cols(), 1);
    let whole = attention(&qkv, None, &packed(&[150], 9, 1), heads).out;
    let (qkv, mut past) = (qkv.operand(kernels), None);
    [0..7, 7..8, 8..9, 9..149, 149..150].into_iter().try_for_each(|rows| {
        let tokens = kernels.upload_tokens(&Packed::continuing(rows.start, &vec![0; rows.len()]));
        let out = kernels.attend_on(&qkv.slice_rows(&rows), &tokens, heads, &mut past);
        Matrix::from_fn(rows.len(), whole.cols, |t, c| whole[(rows.start + t, c)]).compare(
            kernels,
            "the output",
            &out,
        )
    })
}

#[cfg(test)]
mod tests {
    use super::super::take_overflow;
    use super::*;
    use crate::gpu::{DeviceKind, translate_for_all_backends};
    use crate::kernels::attention::Variant;
    use crate::kernels::testing::{
        PRECISIONS, boundless_limits, each_setup, each_variant, plain_kernels,
    };
    use crate::kernels::tuning::Job;

    /// Stored as 32 numbers, which every variant suits.
    const DIM: usize = 26;

    #[test]
    fn packed_examples_do_not_see_each_other() {
        each_setup(|kernels| {
            whole(kernels, &[1], Heads::new(1, 1, 2))?;
            whole(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, 10))
        });
    }

    #[test]
    fn a_text_fed_in_pieces_attends_as_if_it_were_whole() {
        each_setup(|kernels| in_pieces(kernels, Heads::new(6, 2, 10)));
    }

    #[test]
    fn every_variant_is_right_on_packed_examples_and_on_a_text_in_pieces() {
        each_variant(&Pass::ALL.map(Job::Attention), |kernels, _| {
            whole(kernels, &[1], Heads::new(1, 1, DIM))?;
            whole(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, DIM))?;
            in_pieces(kernels, Heads::new(2, 1, DIM))
        });
    }

    #[test]
    fn every_variant_goes_on_from_earlier_blocks() {
        each_variant(&Pass::ALL.map(Job::Attention), |kernels, _| {
            Pass::ALL.into_iter().try_for_each(|pass| {
                one_pass(kernels, Form { pass, head_cols: 32, in_blocks: true })
            })
        });
    }

    #[test]
    fn every_variant_takes_scores_that_rise_far_past_the_range_of_exp() {
        // Each key outscores the one before it by 45, so a query sees only its own value.
        let (heads, batch) = (Heads::new(1, 1, 32), packed(&[70], 9, 1));
        let values = Matrix::random(70, 32, 1);
        let number = |t, c| [8.0, t as f64, values[(t, c % 32)]][c / 32];
        each_variant(&[Job::Attention(Pass::Forward)], |kernels, _| {
            let (tokens, qkv) =
                (kernels.upload_tokens(&batch), Matrix::from_fn(70, 96, number).operand(kernels));
            let out = kernels.attend(&qkv, &tokens, heads).out;
            values.compare(kernels, "the output", &out)
        });
    }

    #[test]
    fn a_variant_that_narrows_the_gradient_of_a_score_reports_its_overflow() {
        let (heads, batch) = (Heads::new(1, 1, 32), packed(&[40], 9, 1));
        let [qkv, d_out] = inputs(40, heads);
        let qkv = Matrix::from_fn(40, 96, |t, c| qkv[(t, c)] * if c < 64 { 1.0 } else { 512.0 });
        let d_out = d_out.times(1024.0);
        let answer = attention(&qkv, Some(&d_out), &batch, heads);
        each_variant(&Pass::ALL.map(Job::Attention), |kernels, variant| {
            let (tokens, qkv, d_out) =
                (kernels.upload_tokens(&batch), qkv.operand(kernels), d_out.operand(kernels));
            let attended = kernels.attend(&qkv, &tokens, heads);
            let gradient = kernels.attend_backward(&attended, &d_out);
            match variant {
                crate::kernels::tuning::Variant::Attention(Variant::Cooperative { .. }) => {
                    super::super::matrix::require(take_overflow(kernels)?, || "no overflow".into())
                }
                _ => answer.d_qkv.compare(kernels, "the gradient", &gradient),
            }
        });
    }

    #[test]
    fn the_check_of_a_pass_accepts_the_plain_variant_at_small_and_large_heads() {
        for operands in PRECISIONS {
            for (head_cols, pass) in
                [8, 128].into_iter().flat_map(|cols| Pass::ALL.map(|pass| (cols, pass)))
            {
                one_pass(&mut plain_kernels(operands), Form { pass, head_cols, in_blocks: false })
                    .unwrap();
            }
        }
    }

    #[test]
    fn every_variant_for_any_device_is_valid_and_knows_its_workgroup_memory() {
        let (kernels, limits) = (&mut plain_kernels(Dtype::F16), boundless_limits(Dtype::F16));
        let variants = Variant::candidates(DeviceKind::Discrete, &limits, Dtype::F16);
        assert!(variants.contains(&Variant::Cooperative { tile: 16, stride: 32, subgroup: 32 }));
        let tokens = kernels.upload_tokens(&packed(&[8], 9, 1));
        // A head of 40 is not whole tiles of 16.
        for (variant, dim) in variants.into_iter().zip([64, 40, 32].into_iter().cycle()) {
            let heads =
                Heads::new(1, 1, if variant.suits(Pass::Keys, dim, &limits) { dim } else { 64 });
            let [qkv, d_out] = inputs(8, heads);
            let gradients = Gradients { d_out: d_out.operand(kernels), d_qkv: qkv.wide(kernels) };
            let qkv = qkv.operand(kernels);
            let attended = kernels.lay_out_attention(&qkv, &tokens, heads, 4);
            for pass in Pass::ALL {
                let resuming = attended.launches(variant, pass, Some(&gradients)).last().unwrap();
                let bytes = translate_for_all_backends(&resuming.source());
                assert_eq!(bytes, variant.workgroup_bytes(pass, heads.dim), "{variant}, {pass:?}");
            }
        }
    }

    #[test]
    fn attention_is_right_at_4096_tokens() {
        whole(&mut plain_kernels(Dtype::F32), &[4096], Heads::new(2, 1, 2)).unwrap();
    }

    #[test]
    fn many_heads_on_one_key_stay_under_the_loop_limit_of_mesa_22() {
        whole(&mut plain_kernels(Dtype::F32), &[270], Heads::new(256, 1, 2)).unwrap();
    }
}
