//! Every variant of attention, on the cases that are hard for it.

use super::*;
use crate::gpu::{DeviceKind, Dtype, Limits, translate_for_all_backends};
use crate::kernels::checks::matrix::require;
use crate::kernels::checks::take_overflow;
use crate::kernels::testing::{self, PRECISIONS, each_setup, gpu, plain_kernels};
use crate::kernels::tuning::{Operation, Tuning, Variant};
use crate::kernels::variants::AttentionVariant;

/// A head of this size is stored as 32 numbers, which every variant suits.
const DIM: usize = 26;

/// Runs `test` with each variant that takes narrow heads. The doctor checks the others.
fn each_variant(operations: &[Operation], test: impl Fn(&mut Kernels, Variant) -> Result<()>) {
    testing::each_variant(operations, |kernels, variant| {
        if variant.is_for_wide_heads() { Ok(()) } else { test(kernels, variant) }
    });
}

#[test]
fn packed_examples_do_not_see_each_other() {
    each_setup(|kernels| {
        whole(kernels, &[1], Heads::new(1, 1, 2))?;
        whole(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, 10))
    });
}

#[test]
fn a_token_sees_only_its_window_in_packed_examples_and_in_a_text_in_pieces() {
    each_setup(|kernels| {
        [1, 9, 149].into_iter().try_for_each(|window| {
            let spec = Attention::from(Heads::new(6, 2, 10)).with_window(Some(window));
            whole(kernels, &[33, 1, 0, 150, 7, 64], spec.with_scale(0.2))?;
            in_pieces(kernels, spec)
        })
    });
}

#[test]
fn the_scores_and_launches_of_a_window_grow_in_a_line_with_the_length() {
    let counts = |tokens, window| {
        let kernels = &mut Kernels::dry(Tuning::plain(gpu(), Dtype::F32));
        let spec = Attention::from(Heads::new(1, 1, 8)).with_window(window);
        let batch = kernels.upload_tokens(&packed(&[tokens], 9, 1));
        let qkv = kernels.per_token(Dtype::F32, tokens, spec.heads.qkv_cols());
        let attended = kernels.lay_out_attention(&qkv, &batch, spec, 1024);
        let blocks = kernels.lay_out_backward(&attended, &attended.out, 1024).blocks;
        (blocks.len(), blocks.iter().map(|block| block.scores(spec, tokens)).sum::<usize>())
    };
    for (tokens, launches) in [(4096, 4 + 3), (40_960, 40 + 39)] {
        let (found, scores) = counts(tokens, Some(256));
        assert_eq!((found, scores), (launches, tokens * 256 - 255 * 256 / 2));
    }
    assert_eq!(counts(40_960, None).0, 40 * 41 / 2);
}

#[test]
fn every_variant_skips_the_tiles_outside_a_window() {
    // A masked weight times NaN is NaN, so the middle is right only if no workgroup of it walks
    // over the ends.
    let spec = Attention::from(Heads::new(2, 1, DIM)).with_window(Some(19));
    let batch = packed(&[320], 9, 1);
    let [qkv, d_out] = inputs(320, spec.heads);
    let answer = attention(&qkv, Some(&d_out), &batch, spec);
    let middle = |all: &Matrix| Matrix::from_fn(64, all.cols, |t, c| all[(128 + t, c)]);
    let spoilt =
        |all: &Matrix| {
            Matrix::from_fn(320, all.cols, |t, c| {
                if (32..288).contains(&t) { all[(t, c)] } else { f64::NAN }
            })
        };
    each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
        let tokens = kernels.upload_tokens(&batch);
        let [qkv, d_out] = [&qkv, &d_out].map(|input| spoilt(input).operand(kernels));
        let attended = kernels.attend(&qkv, &tokens, spec);
        let gradient = kernels.attend_backward(&attended, &d_out);
        // In f16 the ends count as an overflow.
        take_overflow(kernels)?;
        middle(&answer.out).compare(
            kernels,
            "the output",
            &attended.out.slice_rows(&(128..192)),
        )?;
        middle(&answer.d_qkv).compare(kernels, "the gradient", &gradient.slice_rows(&(128..192)))
    });
}

#[test]
fn the_cache_of_a_sliding_window_stops_growing() {
    let kernels = &mut Kernels::dry(Tuning::plain(gpu(), Dtype::F32));
    let spec = Attention::from(Heads::new(1, 1, 8)).with_window(Some(16));
    let qkv = kernels.per_token(Dtype::F32, 1, spec.heads.qkv_cols());
    let mut past = None;
    for place in 0..200 {
        let tokens = kernels.upload_tokens(&Packed::continuing(place, &[0]));
        kernels.attend_on(&qkv, None, &tokens, spec, &mut past);
        assert!(past.as_ref().unwrap().capacity() <= 32, "at {place}");
    }
}

#[test]
fn a_text_fed_in_pieces_attends_as_if_it_were_whole() {
    each_setup(|kernels| in_pieces(kernels, Heads::new(6, 2, 10)));
}

#[test]
fn every_variant_is_right_on_packed_examples_and_on_a_text_in_pieces() {
    each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
        whole(kernels, &[1], Heads::new(1, 1, DIM))?;
        whole(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, DIM))?;
        let windowed = Attention::from(Heads::new(2, 1, DIM)).with_window(Some(19));
        whole(kernels, &[33, 1, 0, 150, 7, 64], windowed)?;
        in_pieces(kernels, windowed)?;
        in_pieces(kernels, windowed.heads)
    });
}

#[test]
fn every_variant_goes_on_from_earlier_blocks() {
    each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
        AttentionPass::ALL.into_iter().try_for_each(|pass| {
            one_pass(kernels, AttentionForm { pass, head_cols: 32, in_blocks: true })
        })
    });
}

#[test]
fn every_variant_takes_scores_that_rise_far_past_the_range_of_exp() {
    // Each key outscores the one before it by 45, so a query sees only its own value.
    let heads = Heads::new(1, 1, 32);
    let batch = packed(&[70], 9, 1);
    let values = Matrix::random(70, 32, 1);
    let number = |t, c| [8.0, t as f64, values[(t, c % 32)]][c / 32];
    each_variant(&[Operation::Attention(AttentionPass::Forward)], |kernels, _| {
        let tokens = kernels.upload_tokens(&batch);
        let qkv = Matrix::from_fn(70, 96, number).operand(kernels);
        let out = kernels.attend(&qkv, &tokens, heads.into()).out;
        values.compare(kernels, "the output", &out)
    });
}

#[test]
fn every_variant_reports_a_score_s_gradient_that_overflows_f16() {
    let heads = Heads::new(1, 1, 32);
    let batch = packed(&[40], 9, 1);
    let [qkv, d_out] = inputs(40, heads);
    let qkv = Matrix::from_fn(40, 96, |t, c| qkv[(t, c)] * if c < 64 { 1.0 } else { 512.0 });
    let d_out = d_out.times(1024.0);
    let answer = attention(&qkv, Some(&d_out), &batch, heads.into());
    each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
        let tokens = kernels.upload_tokens(&batch);
        let qkv = qkv.operand(kernels);
        let d_out = d_out.operand(kernels);
        let attended = kernels.attend(&qkv, &tokens, heads.into());
        let gradient = kernels.attend_backward(&attended, &d_out);
        match kernels.operands {
            Dtype::F16 => require(take_overflow(kernels)?, || "no overflow".into()),
            _ => answer.d_qkv.compare(kernels, "the gradient", &gradient),
        }
    });
}

#[test]
fn the_check_that_fills_a_gpu_accepts_a_right_pass() {
    for pass in AttentionPass::ALL {
        let check = PassCheck::new(AttentionForm { pass, head_cols: 8, in_blocks: true }, 3);
        check.run(&mut plain_kernels(Dtype::F16)).unwrap();
    }
}

#[test]
fn the_check_of_a_pass_accepts_the_plain_variant_at_small_and_large_heads() {
    for operands in PRECISIONS {
        for (head_cols, pass) in
            [8, 128].into_iter().flat_map(|cols| AttentionPass::ALL.map(|pass| (cols, pass)))
        {
            one_pass(
                &mut plain_kernels(operands),
                AttentionForm { pass, head_cols, in_blocks: false },
            )
            .unwrap();
        }
    }
}

#[test]
fn every_variant_for_any_device_is_valid_and_knows_its_workgroup_memory() {
    let kernels = &mut plain_kernels(Dtype::F16);
    let on_vulkan = Limits::of_any_gpu();
    let on_metal = Limits { spirv: None, ..on_vulkan.clone() };
    let tokens = kernels.upload_tokens(&packed(&[8], 9, 1));
    // A head of 40 is not whole tiles of 16, and two subgroups share one of 136.
    let mut dims = [32, 40, 136].into_iter().cycle();
    for limits in [on_vulkan, on_metal] {
        let variants = AttentionVariant::candidates(DeviceKind::Discrete, &limits, Dtype::F16);
        for (variant, pass) in variants.into_iter().zip(AttentionPass::ALL.into_iter().cycle()) {
            let dim = dims.nth(pass as usize).filter(|&dim| variant.suits(pass, dim, &limits));
            let heads =
                Heads::new(1, 1, dim.unwrap_or(if variant.is_for_wide_heads() { 256 } else { 32 }));
            let [qkv, d_out] = inputs(8, heads).map(|input| input.operand(kernels));
            let attended = kernels.lay_out_attention(&qkv, &tokens, heads.into(), 4);
            let backward = kernels.lay_out_backward(&attended, &d_out, 4);
            let resuming = backward.blocks.last().unwrap();
            let launch = match pass {
                AttentionPass::Forward => attended.forward_launch(variant, resuming),
                _ => backward.launch(&attended, variant, pass, resuming),
            };
            let bytes = translate_for_all_backends(&launch.source(&limits));
            assert_eq!(bytes, variant.workgroup_bytes(pass, heads.dim), "{variant}, {pass:?}");
        }
    }
}

#[test]
fn tensor_cores_take_heads_of_256_within_32_kib_and_of_512_on_nvidia_amd_and_apple() {
    for (head_cols, edge, size, kib) in [
        (128, 16, 32, 32),
        (128, 16, 64, 32),
        (256, 16, 32, 32),
        (256, 16, 64, 32),
        (512, 16, 32, 48),
        (512, 16, 64, 64),
        (512, 8, 32, 32),
    ] {
        let limits = Limits { workgroup_memory_bytes: kib << 10, ..Limits::of_any_gpu() };
        let variants = AttentionVariant::candidates(DeviceKind::Discrete, &limits, Dtype::F16);
        for pass in AttentionPass::ALL {
            let serves = |variant: &AttentionVariant| {
                matches!(*variant, AttentionVariant::Cooperative { tile, subgroup, .. } if [tile, subgroup] == [edge, size])
                    && variant.suits(pass, head_cols, &limits)
            };
            assert!(variants.iter().any(serves), "{pass:?}, {head_cols}, subgroups of {size}");
        }
    }
}

#[test]
fn a_gpu_without_tensor_cores_keeps_wide_heads_in_its_registers() {
    let limits = Limits { cooperative: Vec::new(), ..Limits::of_any_gpu() };
    let variants = AttentionVariant::candidates(DeviceKind::Discrete, &limits, Dtype::F32);
    for head_cols in [256, 512] {
        let fits = |variant: &AttentionVariant| {
            variant.suits(AttentionPass::Keys, head_cols, &limits)
                && !variant.spills(head_cols, DeviceKind::Discrete)
        };
        assert!(variants.iter().any(fits) && !fits(&AttentionVariant::PLAIN), "{head_cols}");
    }
}

#[test]
fn attention_is_right_at_4096_tokens() {
    whole(&mut plain_kernels(Dtype::F32), &[4096], Heads::new(2, 1, 2)).unwrap();
}

#[test]
fn many_heads_share_one_key() {
    whole(&mut plain_kernels(Dtype::F32), &[270], Heads::new(256, 1, 2)).unwrap();
}
