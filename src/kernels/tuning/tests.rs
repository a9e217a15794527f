use std::time::Duration;

use super::*;
use crate::kernels::attention::Pass;
use crate::kernels::matmul::Order;
use crate::kernels::testing::{emulating_gpu, gpu};
use crate::kernels::{Heads, Kernels, checks};

/// Checked before use, as in training.
fn ranked(job: Job, ranking: &[Variant]) -> Kernels {
    let mut choices = Tuning::plain(gpu(), Dtype::F32).choices;
    choices.push(Choice { job, from_size: 0, ranking: ranking.to_vec() });
    Kernels::on_trial(Tuning::with(gpu(), Dtype::F32, choices))
}

#[test]
fn a_variant_that_is_wrong_or_refused_is_passed_over() {
    // Rows come four at a time, so two of these six stay zero.
    let wrong =
        Variant::Product(matmul::Variant::Register { rows: 6, quads: 1, width: 8, height: 8 });
    let refused = Variant::Product(matmul::Variant::Register {
        rows: 4,
        quads: 1,
        width: 4096,
        height: 4096,
    });
    let job = Job::Product(Order::Tn);
    let check =
        |ranking| checks::matmul::with_addends(&mut ranked(job, ranking), Order::Tn, [12, 8, 5]);
    let (with_plain, without) = ([wrong, refused, job.plain()], [wrong]);
    check(&with_plain).unwrap();
    let error = check(&without).unwrap_err();
    assert!(error.to_string().contains("wrong answers for every variant of matmul tn"), "{error}");
}

#[test]
fn attention_that_is_wrong_or_does_not_suit_a_head_is_passed_over() {
    // Shuffles join at most eight parts, and a head of 64 is not 32 runs of quads.
    let [wrong, unsuited] =
        [16, 32].map(|split| Variant::Attention(attention::Variant::Register { each: 1, split }));
    let job = Job::Attention(Pass::Forward);
    let check =
        |ranking| checks::attention::in_pieces(&mut ranked(job, ranking), Heads::new(1, 1, 64));
    let (with_plain, without) = ([unsuited, wrong, job.plain()], [unsuited, wrong]);
    check(&with_plain).unwrap();
    assert!(check(&without).unwrap_err().to_string().contains("wrong answers"));
}

#[test]
fn without_time_the_likeliest_variants_are_timed_and_the_rest_follow_in_order() {
    let (judge, mut reports) = (Tuning::with(gpu(), Dtype::F32, Vec::new()), Vec::new());
    let choices =
        contest::hold_all(&judge, Duration::ZERO, &mut |done, total| reports.push((done, total)))
            .unwrap();
    assert!(judge.can_use(&choices));
    assert!(reports.iter().copied().eq((0..reports.len()).map(|done| (done, reports.len() - 1))));
    let certain = |all: Vec<Variant>| -> Vec<_> {
        all.into_iter().filter(|variant| !variant.is_a_guess(&gpu().limits)).collect()
    };
    for Choice { job, ranking, .. } in choices {
        let [ranking, candidates] = [ranking, job.candidates(gpu(), Dtype::F32)].map(certain);
        assert_eq!(ranking.len(), candidates.len());
        assert!(ranking.iter().skip(2).eq(candidates.iter().skip(2)), "{job}");
    }
}

#[test]
fn choices_are_cached_and_a_damaged_cache_is_made_again() {
    let cache = tempfile::tempdir().unwrap();
    let tune = || {
        let mut timed = false;
        let tuning =
            Tuning::tuned(gpu(), Dtype::F32, cache.path(), &mut |_, _| timed = true).unwrap();
        (tuning.choices().to_vec(), timed)
    };
    let (choices, timed) = tune();
    assert!(timed);
    assert_eq!(tune(), (choices, false));
    for entry in std::fs::read_dir(cache.path()).unwrap() {
        std::fs::write(entry.unwrap().path(), "[]").unwrap();
    }
    assert!(tune().1);
}

#[test]
fn a_stored_plan_must_name_an_offered_variant_for_every_job() {
    let whole = Tuning::plain(gpu(), Dtype::F32).choices;
    let stored: Vec<Choice> =
        serde_json::from_str(&serde_json::to_string(&whole).unwrap()).unwrap();
    assert_eq!(Tuning::pinned(gpu(), Dtype::F32, &stored).unwrap().choices, whole);
    let mut mixed_up = whole.clone();
    mixed_up[0].ranking = vec![Job::Rows.plain()];
    for choices in [&whole[1..], &mixed_up] {
        assert!(Tuning::pinned(gpu(), Dtype::F32, choices).is_err());
    }
}

#[test]
fn the_cooperative_products_of_real_cards_are_exact_in_emulation() {
    // NVIDIA's tiles and subgroups, AMD's and Apple's.
    for (tile, each, buffers, subgroup, operands, order) in [
        (16, 4, 1, 32, Dtype::F16, Order::Nt),
        (16, 2, 2, 32, Dtype::F16, Order::Tn),
        (16, 2, 2, 64, Dtype::F16, Order::Nn),
        (8, 2, 2, 32, Dtype::F16, Order::Nt),
        (8, 2, 2, 32, Dtype::F32, Order::Tn),
    ] {
        let variant = matmul::Variant::Cooperative { tile, each, buffers, subgroup };
        let form = matmul::Form {
            split: order == Order::Tn,
            ..matmul::Form::usual(order, variant, operands)
        };
        assert_eq!(
            Case::Product(variant, form).fault(&emulating_gpu(subgroup), operands),
            Ok(None),
            "{variant}"
        );
    }
}

#[test]
fn the_cooperative_attention_of_real_cards_is_right_in_emulation() {
    // Several invocations share a token there, and heads of 24 and 40 are not whole tiles of 16.
    for (tile, stride, subgroup, head_cols) in [(16, 16, 32, 40), (16, 16, 64, 24), (8, 32, 32, 16)]
    {
        let (variant, gpu) =
            (attention::Variant::Cooperative { tile, stride, subgroup }, emulating_gpu(subgroup));
        for pass in Pass::ALL {
            let case =
                Case::Attention(variant, attention::Form { pass, head_cols, in_blocks: false });
            assert_eq!(case.fault(&gpu, Dtype::F16), Ok(None), "{case:?}");
        }
    }
}
