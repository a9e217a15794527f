//! Mixtures of experts, against transformers and PEFT.

use super::*;
use crate::config::Switch;
use crate::error::ErrorKind;
use crate::model::Lora;
use crate::model::hf::ValueSink;
use crate::quant::Quantize;
use crate::schedule::Offload;
use crate::stop::StopToken;

fn loss(trainer: &mut Trainer, fixture: &Fixture) -> f64 {
    trainer.evaluate(fixture.rows.iter().cloned().map(Ok)).unwrap()
}

/// Two replicas, of which the first recomputes, offloads, and routes 16 tokens at a time.
fn uneven_layout(model: &mut Model, settings: &Settings) -> Layout {
    model.piece_tokens = Some(16);
    let mut layout = layout(model, settings, &schedule(Kind::ZbH1, 2, 2), &[5, 3]);
    for stage in &mut layout.plan.replicas[0].stages {
        stage.recompute = true;
        stage.in_pieces = true;
        stage.offload = Offload { inputs: true, frozen_layers: 99, ..stage.offload };
    }
    layout
}

#[test]
fn the_balance_loss_is_that_of_the_whole_batch_under_any_layout() {
    let mut fixture = Fixture::open("qwen3_moe-balanced");
    for (base, tolerance) in [(settings(), 2e-5), (f16(256.0), 1e-2)] {
        let settings = Settings { micro_batch_size: Some(3), ..base };
        let layout = uneven_layout(&mut fixture.model, &settings);
        fixture.check_first_step(&mut launch(&fixture.model, &settings, &layout), tolerance);
    }
}

#[test]
fn steps_with_a_balance_loss_follow_pytorch_and_cannot_be_accumulated() {
    let fixture = Fixture::open("qwen3_moe-balanced");
    let settings = Settings { optimizer_barrier: Switch::Off, ..with_adamw(settings()) };
    let trainer = &mut start(&fixture.model, &settings, Kind::ZbV, 2, &[8]);
    assert_eq!(trainer.accumulate(&fixture.rows[..8]).unwrap_err().kind(), ErrorKind::Input);
    assert_near(loss(trainer, &fixture), fixture.figure("/eval_loss"), 1e-5);
    let before = weights(trainer, &fixture.model);
    let batches = fixture.rows.chunks(8).map(|batch| Ok(batch.to_vec()));
    let check = |record: &StepRecord| {
        assert_near(record.loss, fixture.figure(&format!("/loss/{}", record.step.0 - 1)), 1e-5);
        Ok(())
    };
    trainer.train(batches, check).unwrap();
    let moved = difference(&weights(trainer, &fixture.model), &before);
    assert_close(&moved, &difference(&fixture.tensors("adamw.safetensors"), &before), 5e-4);
}

#[test]
fn an_expert_that_no_token_chose_has_a_gradient_of_zero_and_still_decays() {
    let Fixture { model, .. } = Fixture::open("qwen3_moe");
    let settings = Settings { optimizer: Optimizer::Adamw, weight_decay: 0.1, ..settings() };
    let trainer = &mut start(&model, &settings, Kind::ZbH1, 1, &[8]);
    let before = weights(trainer, &model);
    let (_, gradients) = step_with_gradients(trainer, &model, &[Example::new(&[3, 4])]);
    let names = (0..5).map(|expert| format!("model.layers.0.mlp.experts.{expert}.up_proj.weight"));
    let idle: Vec<_> = names.filter(|name| gradients[name].iter().all(|&x| x == 0.0)).collect();
    assert_eq!(idle.len(), 3);
    for name in idle {
        for (now, was) in trainer.weight(&name).unwrap().into_iter().zip(&before[&name]) {
            assert_near(f64::from(now), f64::from(*was) * (1.0 - 0.05 * 0.1), 1e-6);
        }
    }
}

#[test]
fn quantised_and_offloaded_experts_give_the_gradients_of_their_decoded_weights() {
    let base = Fixture::open("qwen3_moe").model;
    let Fixture { model, folder, rows, .. } = Fixture::open("qwen3_moe-lora");
    let mut quantized = model.quantized(Quantize::Nf4).unwrap();
    for spec in &quantized.parameters {
        let is_converted = spec.formats.iter().flatten().any(|format| format.is_quantized());
        assert_eq!(is_converted, spec.name().ends_with("_proj.weight"), "{}", spec.name());
    }

    let scratch = tempfile::tempdir().unwrap();
    let decoded = scratch.path().join("decoded");
    let shapes: BTreeMap<_, _> = base.tensors().into_iter().collect();
    let read = |name: &str, sink: ValueSink| {
        sink(&quantized.read_base(name, 0..shapes[name].iter().product())?)
    };
    base.export(&decoded, Dtype::F32, read).unwrap();
    let decoded = Model::open(decoded).unwrap().with_adapter(folder.join("adapter")).unwrap();

    let settings = Settings { micro_batch_size: Some(3), ..settings() };
    let layout = uneven_layout(&mut quantized, &settings);
    let found =
        step_with_gradients(&mut launch(&quantized, &settings, &layout), &quantized, &rows[..8]);
    let right = step_with_gradients(
        &mut start(&decoded, &settings, Kind::ZbH1, 1, &[8]),
        &decoded,
        &rows[..8],
    );
    assert_close(&found.1, &right.1, 2e-5);
}

#[test]
fn an_adapter_of_experts_survives_saving_and_merging() {
    let fixture = Fixture::open("qwen3_moe-lora");
    let base = fixture.folder.with_file_name("qwen3_moe").join("model");
    let folder = tempfile::tempdir().unwrap();
    let [adapter, merged] = ["adapter", "merged"].map(|name| folder.path().join(name));
    fixture.model.deliver_stored(&adapter, Dtype::F32, &StopToken::new()).unwrap();
    let saved = Model::open(base).unwrap().with_adapter(&adapter).unwrap();
    saved.export_merged(&merged, Some(Dtype::F32), &StopToken::new()).unwrap();
    for model in [saved, Model::open(merged).unwrap()] {
        let trainer = &mut start(&model, &settings(), Kind::ZbH1, 1, &[8]);
        assert_near(loss(trainer, &fixture), fixture.figure("/eval_loss"), 1e-5);
    }
}

#[test]
fn a_new_adapter_of_experts_has_the_tensors_of_peft() {
    let base = Fixture::open("qwen3_moe").model;
    let adapted = |targets: &[&str]| {
        let targets = targets.iter().map(|&target| target.into()).collect();
        base.clone().with_lora(&Lora { targets, ..Lora::new(3) })
    };
    let like_peft = adapted(&["o_proj", "gate", "gate_proj", "up_proj", "down_proj"]).unwrap();
    assert_eq!(like_peft.tensors(), Fixture::open("qwen3_moe-lora").model.tensors());
    // With one wrapper around the experts, its tensors have the names of the outer one.
    let first = adapted(&["gate_up_proj"]).unwrap().tensors().remove(0);
    assert_eq!(
        first,
        ("base_model.model.model.layers.0.mlp.experts.lora_A.weight".into(), vec![30, 16])
    );
    assert_eq!(adapted(&["up_proj"]).err().unwrap().kind(), ErrorKind::Input);
}

#[test]
fn impossible_numbers_of_experts_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let open = |keys: &str| {
        let config = format!(r#"{{"model_type": "qwen3_moe", "num_hidden_layers": 4, {keys}}}"#);
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        Model::open(folder.path())
    };
    for keys in [
        r#""num_experts": 4, "num_experts_per_tok": 5"#,
        r#""num_experts": 8, "num_local_experts": 9"#,
        r#""num_experts": 1025"#,
        r#""decoder_sparse_step": 0"#,
    ] {
        assert_eq!(open(keys).err().unwrap().kind(), ErrorKind::Input, "{keys}");
    }
    let sparse =
        open(r#""num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [3]"#).unwrap();
    let has_router = |layer| sparse.find(&format!("model.layers.{layer}.mlp.gate.weight")).is_ok();
    assert_eq!([0, 1, 2, 3].map(has_router), [false, true, false, false]);
}
