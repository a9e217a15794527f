use std::time::Duration;

use super::*;
use crate::gpu::{Adapter, CooperativeShape, DeviceKind};
use crate::kernels::checks;
use crate::kernels::matmul::Order;
use crate::kernels::testing::{cramped_gpu, gpu};
use crate::model::{Lora, Model};

/// Checked before use, as in training.
fn ranked(job: Job, ranking: &[Variant]) -> Kernels {
    let mut choices = Tuning::plain(gpu(), Dtype::F32).choices;
    choices.push(Choice::always(job, ranking.to_vec()));
    Kernels::isolated(Tuning::with(gpu(), Dtype::F32, choices))
}

/// The device as if it had tensor cores, whose shaders it then fails to compile or gets wrong.
fn boasting_gpu() -> Arc<Gpu> {
    let mut gpu =
        Gpu::open_within(Adapter::numbered(0).unwrap(), cramped_gpu().limits.clone()).unwrap();
    let limits = &mut Arc::get_mut(&mut gpu).unwrap().limits;
    limits.cooperative = vec![CooperativeShape { tile: 16, operands: Dtype::F16 }];
    limits.subgroup_sizes = Some(32..=32);
    gpu
}

/// With the number of trials that were reported.
fn tune_on(tuner: &Tuner, job: Job, shapes: &[Shape]) -> (Arc<Tuning>, usize) {
    let mut reports = 0;
    (tuner.tune_on(&[(job, shapes.to_vec())], &mut |_, _| reports += 1).unwrap(), reports)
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
    let (cache, mut reports) = (tempfile::tempdir().unwrap(), Vec::new());
    let tuner = Tuner::new(gpu(), Dtype::F32, KernelMode::Auto, cache.path());
    let tuning = Tuner { budget: Duration::ZERO, ..tuner }
        .tune(|_| Ok(()), &mut |done, total| reports.push((done, total)))
        .unwrap();
    assert!(Tuning::pinned(gpu(), Dtype::F32, &tuning.choices).is_ok());
    assert!(Choice::are_offered(&tuning.choices, Dtype::F32));
    assert!(reports.iter().copied().eq((0..reports.len()).map(|done| (done, reports.len() - 1))));
    let certain = |all: Vec<Variant>| -> Vec<_> {
        all.into_iter().filter(|variant| !variant.is_a_guess(&gpu().limits)).collect()
    };
    for Choice { job, ranking, .. } in tuning.choices.clone() {
        let [ranking, candidates] = [ranking, job.candidates(gpu(), Dtype::F32)].map(certain);
        assert_eq!(ranking.len(), candidates.len());
        assert!(ranking.iter().skip(2).eq(candidates.iter().skip(2)), "{job}");
    }
}

#[test]
fn each_shape_is_cached_for_its_mode_and_a_damaged_cache_is_made_again() {
    let cache = tempfile::tempdir().unwrap();
    let tuner = |mode| Tuner {
        budget: Duration::ZERO,
        ..Tuner::new(gpu(), Dtype::F32, mode, cache.path())
    };
    let job = Job::Attention(Pass::Forward);
    let [small, grouped] = [
        Shape::attention(32, 1, 8),
        Shape::Attention { tokens: 48, length: 32, heads: 4, key_heads: 2, head_size: 8 },
    ];
    let (auto, offered) = (&tuner(KernelMode::Auto), job.candidates(gpu(), Dtype::F32).len());
    let (first, reports) = tune_on(auto, job, &[small]);
    assert_eq!(reports, offered + 1);
    let (again, reports) = tune_on(auto, job, &[small]);
    assert_eq!((&again.choices, reports), (&first.choices, 0));
    assert_eq!(tune_on(auto, job, &[small, grouped]).1, offered + 1);
    assert!(tune_on(&tuner(KernelMode::Plain), job, &[small]).1 > 0);
    for entry in std::fs::read_dir(cache.path()).unwrap() {
        std::fs::write(entry.unwrap().path(), r#"{"ranking": [], "failures": []}"#).unwrap();
    }
    assert!(tune_on(auto, job, &[small]).1 > 0);
}

#[test]
fn a_job_is_timed_on_its_own_products_and_heads_within_bounds() {
    let folder = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32768,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model = Model::open(folder.path()).unwrap();
    let demand_of = |model: &Model| {
        let passes = |kernels: &mut Kernels| {
            model.dry_run(kernels, 2048, 1024)?;
            assert!(kernels.stream.allocated_bytes() < 1 << 20, "a dry run takes no memory");
            Ok(())
        };
        Tuning::demand_of(gpu(), Dtype::F16, passes).unwrap()
    };
    let (whole, adapted) =
        (demand_of(&model), demand_of(&model.with_lora(&Lora::new(16)).unwrap()));
    let shapes = |demand: &Demand, job| demand.shapes(job, DeviceKind::Discrete);

    let forward = shapes(&whole, Job::Product(Order::Nt));
    assert_eq!(forward[0], Shape::Product([2048, 28672, 4096]));
    for sizes in [[2048, 6144, 4096], [2048, 4096, 4096], [2048, 4096, 14336]] {
        assert!(
            forward.iter().any(|shape| shape.distance(Size::Product(sizes)) < 0.5),
            "{forward:?}"
        );
    }
    assert!(shapes(&whole, Job::Product(Order::Tn)).contains(&Shape::Product([28672, 4096, 2048])));
    let heads =
        Shape::Attention { tokens: 2048, length: 1024, heads: 32, key_heads: 8, head_size: 128 };
    assert!(Pass::ALL.into_iter().all(|pass| shapes(&whole, Job::Attention(pass)) == [heads]));
    let is_thin = |shape: &Shape| matches!(shape, Shape::Product([_, n, k]) if *n.min(k) <= 48);
    assert!(shapes(&adapted, Job::Product(Order::Nt)).iter().any(is_thin));

    for job in Job::all() {
        assert!((1..=6).contains(&shapes(&adapted, job).len()), "{job}");
    }
    let bounded = forward[0].bounded(DeviceKind::Discrete);
    assert_eq!(bounded, Shape::Product([2048, 3584, 4096]));
}

#[test]
fn work_takes_the_ranking_of_the_nearest_shape_also_from_a_stored_plan() {
    let job = Job::Product(Order::Nt);
    let variants = job.candidates(gpu(), Dtype::F32);
    let shapes = [[1024, 4096, 1024], [1024, 1024, 4096], [1024, 16, 1024]];
    let mut choices = Tuning::plain(gpu(), Dtype::F32).choices;
    choices.retain(|choice| choice.job != job);
    choices.extend(shapes.into_iter().zip(&variants).map(|(sizes, &variant)| Choice {
        job,
        shape: Some(Shape::Product(sizes)),
        ranking: vec![variant],
    }));
    let stored: Vec<Choice> = serde_json::from_value(serde_json::json!(choices)).unwrap();
    let tuning = Tuning::pinned(gpu(), Dtype::F32, &stored).unwrap();
    for (at, sizes) in
        [[300, 4096, 1024], [300, 1024, 4096], [300, 48, 4096]].into_iter().enumerate()
    {
        assert_eq!(tuning.ranking(job, Size::Product(sizes)), [variants[at]]);
    }
}

#[test]
fn the_mode_decides_which_variants_are_tried_and_is_refused_without_tensor_cores() {
    let (boasting, job) = (&boasting_gpu(), Job::Product(Order::Nt));
    let cooperative = |mode: KernelMode| -> Vec<_> {
        mode.candidates(job, boasting, Dtype::F16)
            .into_iter()
            .map(Variant::is_cooperative)
            .collect()
    };
    assert!(!cooperative(KernelMode::Plain).contains(&true));
    let first_tensor_cores = cooperative(KernelMode::Cooperative);
    assert!(first_tensor_cores[0] && first_tensor_cores.iter().rev().is_sorted());

    let refusal = |gpu, operands| KernelMode::Cooperative.check(gpu, operands).unwrap_err();
    assert!(refusal(boasting, Dtype::F32).to_string().contains("--precision f16"));
    assert!(refusal(cramped_gpu(), Dtype::F16).to_string().contains(&gpu().info.name));
}

#[test]
fn tensor_cores_that_fail_lose_their_place_and_every_start_says_so() {
    let (boasting, cache) = (&boasting_gpu(), tempfile::tempdir().unwrap());
    let tuner = Tuner::new(boasting, Dtype::F16, KernelMode::Cooperative, cache.path());
    let (tuner, job) = (&Tuner { budget: Duration::ZERO, ..tuner }, Job::Product(Order::Nt));
    for _ in 0..2 {
        let (tuning, _) = tune_on(tuner, job, &[Shape::Product([32; 3])]);
        assert!(!tuning.ranking(job, Size::Product([32; 3]))[0].is_cooperative());
        let warnings = lock(&tuning.warnings);
        assert!(warnings.len() == 1 && warnings[0].1.contains("as `cooperative"), "{warnings:?}");
    }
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
