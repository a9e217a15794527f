//! Dropout in adapters.

use super::*;
use crate::error::ErrorKind;

fn with_dropout() -> Fixture {
    let fixture = Fixture::open("qwen3-lora");
    Fixture { model: fixture.model.with_lora_dropout(0.3).unwrap(), ..fixture }
}

#[test]
fn masks_follow_the_seed_and_the_step_but_no_layout_and_evaluation_has_none() {
    let mut fixture = with_dropout();
    fixture.model.piece_tokens = Some(16);
    let Fixture { model, rows, .. } = &fixture;
    let batch = &rows[..8];
    let unchanging = Settings { lr: Some(0.0), ..settings() };
    let alone = &mut start(model, &unchanging, Kind::ZbH1, 1, &[8]);
    let (first, right) = step_with_gradients(alone, model, batch);
    let without = alone.evaluate(batch.iter().cloned().map(Ok)).unwrap();
    assert_near(without, fixture.figure("/loss/0"), 1e-6);

    let other_seed = Settings { seed: 1, ..settings() };
    let reseeded = start(model, &other_seed, Kind::ZbH1, 1, &[8]).step(batch).unwrap();
    for other in [Some(without), alone.step(batch).unwrap().loss, reseeded.loss] {
        assert!((other.unwrap() - first.loss.unwrap()).abs() > 1e-4);
    }

    for (base, tolerance) in [(settings(), 2e-5), (f16(256.0), 1e-2)] {
        let settings = Settings { micro_batch_size: Some(3), ..base };
        let mut layout = layout(model, &settings, &schedule(Kind::ZbH1, 2, 2), &[5, 3]);
        for stage in &mut layout.plan.replicas[0].stages {
            stage.recompute = true;
            stage.in_pieces = true;
        }
        let trainer = &mut launch(model, &settings, &layout);
        trainer.accumulate(&batch[..2]).unwrap();
        let (record, gradients) = step_with_gradients(trainer, model, &batch[2..]);
        assert_near(record.loss, first.loss.unwrap(), tolerance / 10.0);
        assert_close(&gradients, &right, tolerance);
    }
}

#[test]
fn the_gradient_is_that_of_the_masked_loss_and_an_exported_adapter_keeps_its_rate() {
    const RATE: f64 = 1e-3;
    let Fixture { model, rows, .. } = &with_dropout();
    let settings = Settings { lr: Some(RATE), ..settings() };
    let trainer = &mut start(model, &settings, Kind::ZbH1, 1, &[8]);
    let before = trainer.step(&rows[..8]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    trainer.export(folder.path().join("adapter"), None).unwrap();

    // Its first step has the same masks again.
    let moved = &Model::open(folder.path().join("adapter")).unwrap();
    let after = start(moved, &settings, Kind::ZbH1, 1, &[8]).step(&rows[..8]).unwrap();
    let gain = before.loss.unwrap() - after.loss.unwrap();
    assert_near(gain, RATE * before.grad_norm.unwrap().powi(2), 1e-2);
}

#[test]
fn dropout_is_refused_without_an_adapter_on_experts_and_outside_its_range() {
    for (name, rate) in [("tied", 0.1), ("qwen3_moe-lora", 0.1), ("qwen3-lora", 1.0)] {
        let refusal = Fixture::open(name).model.with_lora_dropout(rate).err();
        assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Input), "{name}");
    }
}
