//! Qwen3.5, whose layers are gated delta nets and gated attention, against transformers and PEFT.

use super::*;
use crate::config::Switch;
use crate::quant::Quantize;
use crate::sampling::assert_greedy;
use crate::schedule::Offload;

const FIXTURES: [&str; 2] = ["qwen3_5_text", "qwen3_5_text-lora"];

#[test]
fn packed_examples_have_the_gradients_of_transformers_in_both_precisions() {
    for fixture in FIXTURES.map(Fixture::open) {
        let packed = Settings { micro_batch_size: Some(8), ..settings() };
        fixture.check_first_step(&mut start(&fixture.model, &packed, Kind::ZbH1, 2, &[8]), 2e-5);
        let half = Settings { recompute: Switch::On, micro_batch_size: Some(2), ..f16(256.0) };
        fixture.check_first_step(&mut start(&fixture.model, &half, Kind::ZbV, 2, &[5, 3]), 1e-2);
    }
}

#[test]
fn adamw_decays_the_convolution_and_spares_the_vectors() {
    let fixture = Fixture::open(FIXTURES[0]);
    let settings = Settings { micro_batch_size: Some(4), ..with_adamw(settings()) };
    let trainer = &mut start(&fixture.model, &settings, Kind::ZbH1, 1, &[5, 3]);
    let before = weights(trainer, &fixture.model);
    fixture.rows.chunks(8).for_each(|batch| _ = trainer.step(batch).unwrap());
    let moved = difference(&weights(trainer, &fixture.model), &before);
    assert_close(&moved, &difference(&fixture.tensors("adamw.safetensors"), &before), 5e-4);
}

#[test]
fn offloading_a_quantised_base_changes_no_bit_and_only_its_linear_layers_are_quantised() {
    let Fixture { model, rows, .. } = Fixture::open(FIXTURES[1]);
    let model = model.quantized(Quantize::Nf4).unwrap();
    for spec in &model.parameters {
        let is_quantized = spec.formats.iter().flatten().any(|format| format.is_quantized());
        assert_eq!(is_quantized, spec.frozen && spec.name().contains("_proj"), "{}", spec.name());
    }
    let settings = Settings { micro_batch_size: Some(8), ..f16(256.0) };
    let gradients = |frozen_layers| {
        let mut layout = layout(&model, &settings, &schedule(Kind::ZbH1, 1, 1), &[8]);
        for stage in &mut layout.plan.replicas[0].stages {
            stage.offload = Offload { frozen_layers, ..stage.offload };
        }
        step_with_gradients(&mut launch(&model, &settings, &layout), &model, &rows[..8]).1
    };
    assert_eq!(gradients(99), gradients(0));
}

#[test]
fn greedy_decoding_from_cached_states_gives_the_tokens_of_transformers() {
    let Fixture { model, expected, .. } = Fixture::open(FIXTURES[0]);
    for dtype in [Dtype::F32, Dtype::F16] {
        assert_greedy(&model, &expected, dtype);
    }
}
