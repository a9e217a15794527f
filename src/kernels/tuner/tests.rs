use std::sync::Arc;
use std::time::Duration;

use super::Tuner;
use super::tune::demand_of;
use crate::events::{self, Event, Warning};
use crate::gpu::{Adapter, CooperativeShape, DeviceKind, Dtype, Gpu};
use crate::kernels::testing::{cramped_gpu, gpu};
use crate::kernels::tuning::{Demand, Operation, Variant, WorkShape, WorkSize};
use crate::kernels::variants::{AttentionPass, AttentionVariant, MatmulOrder, MatmulVariant};
use crate::kernels::{Choice, Heads, KernelMode, Kernels, Tuning, checks};
use crate::model::{Lora, Model};
use crate::setting::PRECISION;

/// Kernels with this ranking, whose variants are checked before use, as in training.
fn ranked(operation: Operation, ranking: &[Variant]) -> Kernels {
    let mut choices = Tuning::plain(gpu(), Dtype::F32).choices;
    choices.push(Choice::always(operation, ranking.to_vec()));
    Kernels::isolated(Tuning::checked(gpu(), Dtype::F32, choices))
}

/// The device as if it had tensor cores, whose shaders it then fails to compile or gets wrong.
fn gpu_with_fake_tensor_cores() -> Arc<Gpu> {
    let mut gpu =
        Gpu::open_within(Adapter::numbered(0).unwrap(), cramped_gpu().limits.clone()).unwrap();
    let limits = &mut Arc::get_mut(&mut gpu).unwrap().limits;
    limits.cooperative = vec![CooperativeShape { tile: 16, operands: Dtype::F16 }];
    limits.subgroup_sizes = Some(32..=32);
    gpu
}

/// Tunes one operation, and also returns how many times progress was reported.
fn tune_on(tuner: &Tuner, operation: Operation, shapes: &[WorkShape]) -> (Arc<Tuning>, usize) {
    let mut reports = 0;
    (tuner.tune_on(&[(operation, shapes.to_vec())], &mut |_, _| reports += 1).unwrap(), reports)
}

#[test]
fn a_variant_that_is_wrong_or_refused_is_passed_over_and_the_message_says_if_none_is_left() {
    // Rows come four at a time, so two of these six stay zero.
    let wrong =
        Variant::Product(MatmulVariant::Register { rows: 6, quads: 1, width: 8, height: 8 });
    let refused =
        Variant::Product(MatmulVariant::Register { rows: 4, quads: 1, width: 4096, height: 4096 });
    let operation = Operation::Product(MatmulOrder::Tn);
    let check = |ranking| {
        checks::matmul::with_addends(&mut ranked(operation, ranking), MatmulOrder::Tn, [12, 8, 5])
    };
    let with_plain = [wrong, refused, operation.plain()];
    let without = [wrong];
    check(&with_plain).unwrap();
    let error = check(&without).unwrap_err();
    assert!(error.to_string().contains("wrong answers for every variant of matmul tn"), "{error}");
}

#[test]
fn wrong_or_unsuited_attention_is_passed_over_and_the_message_says_if_none_is_left() {
    // Shuffles join only a power of two of parts, and a head of 24 is not whole runs of 32 quads.
    let [wrong, unsuited] =
        [3, 32].map(|split| Variant::Attention(AttentionVariant::Register { each: 1, split }));
    let operation = Operation::Attention(AttentionPass::Forward);
    let check = |ranking| {
        checks::attention::in_pieces(&mut ranked(operation, ranking), Heads::new(1, 1, 24))
    };
    let with_plain = [unsuited, wrong, operation.plain()];
    let without = [unsuited, wrong];
    check(&with_plain).unwrap();
    assert!(check(&without).unwrap_err().to_string().contains("wrong answers"));
}

#[test]
fn without_time_the_likeliest_variants_are_timed_and_the_rest_follow_in_order() {
    let cache = tempfile::tempdir().unwrap();
    let mut reports = Vec::new();
    let tuner = Tuner::new(gpu(), Dtype::F32, KernelMode::Auto, cache.path());
    let tuning = Tuner { budget: Duration::ZERO, ..tuner }
        .tune(|_| Ok(()), &mut |done, total| reports.push((done, total)))
        .unwrap();
    assert!(Tuning::pinned(gpu(), Dtype::F32, &tuning.choices).is_ok());
    assert!(Choice::are_offered(&tuning.choices, Dtype::F32));
    assert!(reports.iter().copied().eq((0..reports.len()).map(|done| (done, reports.len() - 1))));
    let certain = |all: Vec<Variant>| -> Vec<_> {
        all.into_iter().filter(|variant| !variant.may_get_wrong_subgroups(&gpu().limits)).collect()
    };
    for Choice { operation, ranking, .. } in tuning.choices.clone() {
        let [ranking, candidates] = [ranking, operation.candidates(gpu(), Dtype::F32)].map(certain);
        assert_eq!(ranking.len(), candidates.len());
        assert!(ranking.iter().skip(2).eq(candidates.iter().skip(2)), "{operation}");
    }
}

#[test]
fn each_shape_is_cached_for_its_mode_and_a_damaged_cache_is_made_again() {
    let cache = tempfile::tempdir().unwrap();
    let tuner = |mode| Tuner {
        budget: Duration::ZERO,
        ..Tuner::new(gpu(), Dtype::F32, mode, cache.path())
    };
    let operation = Operation::Attention(AttentionPass::Forward);
    let [small, grouped] = [
        WorkShape::attention(32, 1, 8),
        WorkShape::Attention { tokens: 48, length: 32, heads: 4, key_heads: 2, head_size: 8 },
    ];
    let auto = &tuner(KernelMode::Auto);
    let offered = operation.candidates(gpu(), Dtype::F32).len();
    let (first, reports) = tune_on(auto, operation, &[small]);
    assert_eq!(reports, offered + 1);
    let (again, reports) = tune_on(auto, operation, &[small]);
    assert_eq!((&again.choices, reports), (&first.choices, 0));
    assert_eq!(tune_on(auto, operation, &[small, grouped]).1, offered + 1);
    assert!(tune_on(&tuner(KernelMode::Plain), operation, &[small]).1 > 0);
    for entry in std::fs::read_dir(cache.path()).unwrap() {
        std::fs::write(entry.unwrap().path(), r#"{"ranking": [], "failures": []}"#).unwrap();
    }
    assert!(tune_on(auto, operation, &[small]).1 > 0);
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
        demand_of(gpu(), Dtype::F16, passes).unwrap()
    };
    let whole = demand_of(&model);
    let adapted = demand_of(&model.with_lora(&Lora::new(16)).unwrap());
    let shapes = |demand: &Demand, operation| demand.shapes(operation, DeviceKind::Discrete);

    let forward = shapes(&whole, Operation::Product(MatmulOrder::Nt));
    assert_eq!(forward[0], WorkShape::Product([2048, 28672, 4096]));
    for sizes in [[2048, 6144, 4096], [2048, 4096, 4096], [2048, 4096, 14336]] {
        assert!(
            forward.iter().any(|shape| shape.distance(WorkSize::Product(sizes)) < 0.5),
            "{forward:?}"
        );
    }
    assert!(
        shapes(&whole, Operation::Product(MatmulOrder::Tn))
            .contains(&WorkShape::Product([28672, 4096, 2048]))
    );
    let heads = WorkShape::Attention {
        tokens: 2048,
        length: 1024,
        heads: 32,
        key_heads: 8,
        head_size: 128,
    };
    assert!(
        AttentionPass::ALL
            .into_iter()
            .all(|pass| shapes(&whole, Operation::Attention(pass)) == [heads])
    );
    let is_thin =
        |shape: &WorkShape| matches!(shape, WorkShape::Product([_, n, k]) if *n.min(k) <= 48);
    assert!(shapes(&adapted, Operation::Product(MatmulOrder::Nt)).iter().any(is_thin));

    for operation in Operation::all() {
        assert!((1..=6).contains(&shapes(&adapted, operation).len()), "{operation}");
    }
    let bounded = forward[0].bounded(DeviceKind::Discrete);
    assert_eq!(bounded, WorkShape::Product([2048, 3584, 4096]));
}

#[test]
fn work_takes_the_ranking_of_the_nearest_shape_also_from_a_stored_plan() {
    let operation = Operation::Product(MatmulOrder::Nt);
    let variants = operation.candidates(gpu(), Dtype::F32);
    let shapes = [[1024, 4096, 1024], [1024, 1024, 4096], [1024, 16, 1024]];
    let mut choices = Tuning::plain(gpu(), Dtype::F32).choices;
    choices.retain(|choice| choice.operation != operation);
    choices.extend(shapes.into_iter().zip(&variants).map(|(sizes, &variant)| Choice {
        operation,
        shape: Some(WorkShape::Product(sizes)),
        ranking: vec![variant],
    }));
    let stored: Vec<Choice> = serde_json::from_value(serde_json::json!(choices)).unwrap();
    let tuning = Tuning::pinned(gpu(), Dtype::F32, &stored).unwrap();
    for (at, sizes) in
        [[300, 4096, 1024], [300, 1024, 4096], [300, 48, 4096]].into_iter().enumerate()
    {
        assert_eq!(tuning.ranking(operation, WorkSize::Product(sizes)), [variants[at]]);
    }
}

#[test]
fn the_mode_decides_which_variants_are_tried() {
    let fake = &gpu_with_fake_tensor_cores();
    let operation = Operation::Product(MatmulOrder::Nt);
    let cooperative = |mode: KernelMode| -> Vec<_> {
        mode.candidates(operation, fake, Dtype::F16)
            .into_iter()
            .map(Variant::is_cooperative)
            .collect()
    };
    assert!(!cooperative(KernelMode::Plain).contains(&true));
    let first_tensor_cores = cooperative(KernelMode::Cooperative);
    assert!(first_tensor_cores[0] && first_tensor_cores.iter().rev().is_sorted());
}

#[test]
fn the_message_that_refuses_the_cooperative_mode_names_the_device_or_the_precision() {
    let fake = &gpu_with_fake_tensor_cores();
    let refusal = |gpu, operands| KernelMode::Cooperative.check(gpu, operands).unwrap_err();
    assert!(refusal(fake, Dtype::F32).to_string().contains(&format!("{PRECISION} f16")));
    assert!(refusal(cramped_gpu(), Dtype::F16).to_string().contains(&gpu().info.name));
}

#[test]
fn tensor_cores_that_fail_lose_their_place_and_every_start_warns_with_their_name() {
    let fake = &gpu_with_fake_tensor_cores();
    let cache = tempfile::tempdir().unwrap();
    let tuner = Tuner::new(fake, Dtype::F16, KernelMode::Cooperative, cache.path());
    let tuner = &Tuner { budget: Duration::ZERO, ..tuner };
    let operation = Operation::Product(MatmulOrder::Nt);
    for _ in 0..2 {
        let ((tuning, _), events) =
            events::record(|| tune_on(tuner, operation, &[WorkShape::Product([32; 3])]));
        assert!(!tuning.ranking(operation, WorkSize::Product([32; 3]))[0].is_cooperative());
        let [Event::Warning(Warning::KernelReplaced { description })] = &events[..] else {
            panic!("{events:?}")
        };
        assert!(description.contains("as `cooperative"), "{description}");
    }
}

#[test]
fn a_stored_plan_must_name_an_offered_variant_for_every_job() {
    let whole = Tuning::plain(gpu(), Dtype::F32).choices;
    let stored: Vec<Choice> =
        serde_json::from_str(&serde_json::to_string(&whole).unwrap()).unwrap();
    assert_eq!(Tuning::pinned(gpu(), Dtype::F32, &stored).unwrap().choices, whole);
    let mut mixed_up = whole.clone();
    mixed_up[0].ranking = vec![Operation::Rows.plain()];
    for choices in [&whole[1..], &mixed_up] {
        assert!(Tuning::pinned(gpu(), Dtype::F32, choices).is_err());
    }
}
