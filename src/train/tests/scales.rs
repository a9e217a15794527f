//! Models that leave the range of f16 must train as they do in f32, and lose no batch.

use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::probe::{batch, probe};
use super::wording::assert_says;
use super::*;
use crate::autograd::PassInfo;
use crate::config::Switch;
use crate::error::ErrorKind;
use crate::kernels::Function;

/// The first MLP has weights above and below the range of f16, with activations and gradients to
/// match. Its gate and up share a scale, and lie as far apart as that allows. The second fills the
/// residual stream with large numbers, which makes earlier gradients tiny.
const HEAT: [(&str, f32); 4] = [
    ("layers.0.mlp.up_proj.weight", 262_144.0),
    ("layers.0.mlp.down_proj.weight", 1.0 / 262_144.0),
    ("layers.1.mlp.gate_proj.weight", 8.0),
    ("layers.1.mlp.up_proj.weight", 1_048_576.0),
];

/// Nearly the same function, within the range of f16.
const WARMTH: [(&str, f32); 2] =
    [("layers.1.mlp.gate_proj.weight", 8.0), ("layers.1.mlp.up_proj.weight", 256.0)];

/// A safetensors file whose tensors are multiplied by `factors`.
fn heated(file: &[u8], factors: &[(&str, f32)]) -> Vec<u8> {
    let tensors = safetensors::SafeTensors::deserialize(file).unwrap().tensors();
    let heat = |(name, view): &(String, TensorView)| {
        let factor = factors.iter().find(|(end, _)| name.ends_with(end)).map_or(1.0, |heat| heat.1);
        let values: Vec<_> = Dtype::F32.decode(view.data()).iter().map(|x| x * factor).collect();
        Dtype::F32.encode(&values)
    };
    let heated: Vec<_> = tensors.iter().map(heat).collect();
    let views = tensors.iter().zip(&heated).map(|((name, view), data)| {
        (name, TensorView::new(view.dtype(), view.shape().to_vec(), data).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// A fixture with [`heated`] weights, and the folder that must outlive it.
fn hot(name: &str, factors: &[(&str, f32)]) -> (Fixture, TempDir) {
    let mut fixture = Fixture::open(name);
    let base = fixture.folder.with_file_name(name.trim_end_matches("-lora")).join("model");
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(base).unwrap() {
        let path = entry.unwrap().path();
        let bytes = std::fs::read(&path).unwrap();
        let holds_weights = path.extension().is_some_and(|extension| extension == "safetensors");
        let bytes = if holds_weights { heated(&bytes, factors) } else { bytes };
        std::fs::write(folder.path().join(path.file_name().unwrap()), bytes).unwrap();
    }

    fixture.model = Model::open(folder.path().to_str().unwrap()).unwrap();
    if name.ends_with("-lora") {
        fixture.model = fixture.model.with_adapter(fixture.folder.join("adapter")).unwrap();
    }
    (fixture, folder)
}

/// The fixture's model with a layer in its middle. Where `is_hot`, that multiplies the residual stream
/// by 2^20 before a product and divides by it after. Gradients pass both unchanged.
fn with_surges(is_hot: impl Fn(PassInfo) -> bool + Send + Sync + 'static) -> Fixture {
    const UP: Function = Function::new(
        "fn value(x: vec4<f32>) -> vec4<f32> { return x * 1048576.0; }
         fn slope(x: vec4<f32>) -> vec4<f32> { return vec4(1.0); }",
    );
    const DOWN: Function = Function::new(
        "fn value(x: vec4<f32>) -> vec4<f32> { return x / 1048576.0; }
         fn slope(x: vec4<f32>) -> vec4<f32> { return vec4(1.0); }",
    );
    const SAME: Function = Function::new(
        "fn value(x: vec4<f32>) -> vec4<f32> { return x; }
         fn slope(x: vec4<f32>) -> vec4<f32> { return vec4(1.0); }",
    );
    let mut fixture = Fixture::open("tied");
    let model = &mut fixture.model;
    let tail = model.layers.split_off(3);
    let matrix = model.matrix("surge", model.width, model.width);
    model.origin = None;
    model.layer("the.surge", &[matrix], move |tape, x| {
        let [before, after] = if is_hot(tape.place()) { [UP, DOWN] } else { [SAME; 2] };
        let large = tape.map(&x, before);
        let product = tape.linear(&large, matrix)?;
        let change = tape.map(&product, after);
        tape.add(&x, &change)
    });
    model.layers.extend(tail);
    fixture
}

fn examples(fixture: &Fixture) -> impl Iterator<Item = crate::Result<Example>> {
    fixture.rows[..8].iter().cloned().map(Ok)
}

#[test]
fn a_hot_model_gets_the_gradients_of_f32_and_the_same_scales_under_every_layout() {
    for name in ["untied", "qwen3-lora"] {
        // One MLP drowns the residual stream, which magnifies rounding. The range must add little.
        let (warm, _warm_folder) = hot(name, &WARMTH);
        let [exact, rounded] = [settings(), f16(1024.0)].map(|settings| {
            let trainer = &mut start(&warm.model, &settings, Kind::ZbH1, 1, &[8]);
            step_with_gradients(trainer, &warm.model, &warm.rows[..8]).1
        });
        let rounding = largest_error(&rounded, &exact).1;
        assert!(rounding < 3e-2, "{rounding}");

        let (fixture, _folder) = hot(name, &HEAT);
        let model = &fixture.model;
        let rows = &fixture.rows[..8];
        let frozen = |settings| Settings { lr: Some(0.0), ..settings };
        let wide = &mut start(model, &frozen(settings()), Kind::ZbH1, 1, &[8]);
        let (expected, right) = step_with_gradients(wide, model, rows);

        let plain = frozen(f16(1024.0));
        let recomputed =
            Settings { recompute: Switch::On, micro_batch_size: Some(4), ..plain.clone() };
        let mut cramped = layout(model, &recomputed, &schedule(Kind::ZbH1, 2, 2), &[5, 3]);
        cramp(&mut cramped, 0);
        let trainers =
            [start(model, &plain, Kind::ZbH1, 1, &[8]), launch(model, &recomputed, &cramped)];
        let scales = trainers.map(|mut trainer| {
            assert_near(
                trainer.evaluate(examples(&fixture)).unwrap(),
                expected.loss.unwrap(),
                1e-3,
            );
            for redone in [1..=4, 0..=0] {
                let (record, gradients) = step_with_gradients(&mut trainer, model, rows);
                assert!(
                    redone.contains(&record.redone) && record.loss_scale == 1024.0,
                    "{record:?}"
                );
                assert_near(record.loss, expected.loss.unwrap(), 1e-3);
                assert_close(&gradients, &right, f64::max(1e-2, 1.5 * rounding));
            }
            trainer.weight_hash().unwrap();
            let mut scales = trainer.counters().scales;
            scales.retain(|name, _| !name.starts_with("wire"));
            scales
        });
        assert_eq!(scales[0], scales[1]);
    }
}

#[test]
fn gradients_too_far_apart_for_one_loss_scale_cross_an_f16_wire() {
    let sizes = [1e9, 1e-12];
    let model = probe(&[("a", 16), ("b", 16)], move |layer, pass| {
        Some(sizes[layer] * (1.0 + 2.0 * pass.replica.0 as f32))
    });
    for base in [settings(), f16(256.0)] {
        let settings = Settings { reduce_dtype: Some(Dtype::F16), lr: Some(0.0), ..base };
        let trainer = &mut start(&model, &settings, Kind::ZbH1, 2, &[1, 1]);
        let mut gradients = step_with_gradients(trainer, &model, &batch(2)).1;
        gradients.remove("stream");
        let mean = |layer: usize| vec![2.0 * sizes[layer]; 16];
        assert_close(&gradients, &[("a".into(), mean(0)), ("b".into(), mean(1))].into(), 1e-3);
    }
}

#[test]
fn a_surge_on_one_replica_redoes_all_batches_of_its_step_and_lowers_only_its_own_layer() {
    let fixture = with_surges(|pass| pass.step.0 == 3 && pass.replica.0 == 1);
    let model = &fixture.model;
    let rows = &fixture.rows;
    let [(_, right, _), (record, found, lowered)] = [settings(), f16(1024.0)].map(|settings| {
        let trainer =
            &mut start(model, &Settings { lr: Some(0.0), ..settings }, Kind::ZbH1, 2, &[2, 2]);
        for _ in 0..2 {
            trainer.step(&rows[..4]).unwrap();
        }
        let before = trainer.counters().scales;
        trainer.accumulate(&rows[..4]).unwrap();
        // Only the batch that is held reaches the second replica.
        let (record, gradients) = step_with_gradients(trainer, model, &rows[4..5]);
        let after = trainer.counters().scales;
        let is_lower =
            |name: &&String| after.get(*name).unwrap_or(&0) < before.get(*name).unwrap_or(&0);
        let lowered: Vec<_> = before.keys().chain(after.keys()).filter(is_lower).cloned().collect();
        (record, gradients, lowered)
    });
    assert!((1..=3).contains(&record.redone) && !record.skipped, "{record:?}");
    assert_close(&found, &right, 1e-2);
    let is_culprit = |name: &String| name.starts_with("forward the.surge") || name == "wire surge";
    assert!(!lowered.is_empty() && lowered.iter().all(is_culprit), "{lowered:?}");
}

#[test]
fn redone_steps_give_the_same_bits_without_a_barrier_with_evaluations_and_across_a_checkpoint() {
    // The evaluation after step 5 meets a surge that training will see only in step 7.
    let fixture =
        with_surges(|pass| pass.step.0 >= 5 && (pass.step.0 >= 7 || pass.microbatch.0 == 1));
    let run = |optimizer_barrier, interrupts: bool| {
        let settings = Settings {
            optimizer_barrier,
            optimizer: Optimizer::Adamw,
            lr: Some(1e-3),
            ..f16(256.0)
        };
        let layout = layout(&fixture.model, &settings, &schedule(Kind::ZbH2, 2, 2), &[2, 2]);
        let mut trainer = launch(&fixture.model, &settings, &layout);
        let mut figures = Vec::new();
        for steps in [1..=5, 6..=10] {
            let batches = steps.map(|step| Ok(fixture.rows[step..step + 2].to_vec()));
            let on_step = |record: &StepRecord| {
                figures.push((record.loss, record.grad_norm, record.redone));
                Ok(())
            };
            trainer.train(batches, on_step).unwrap();
            if interrupts {
                trainer.evaluate(examples(&fixture)).unwrap();
                trainer = save_and_load(trainer, &settings, &layout);
                trainer.evaluate(examples(&fixture)).unwrap();
            }
        }
        (figures, trainer.counters(), trainer.weight_hash().unwrap())
    };
    let unbroken = run(Switch::On, false);
    assert!(unbroken.0[6].2 > 0 && unbroken.1.updates == 10, "{unbroken:?}");
    assert_eq!(run(Switch::Off, false), unbroken);
    assert_eq!(run(Switch::Off, true), unbroken);
}

/// The gradient of `a` in the step after `trainer`'s last, as a share of `expected`.
fn next_gradient(trainer: &mut Trainer, model: &Model, expected: f32) -> f64 {
    f64::from(step_with_gradients(trainer, model, &batch(2)).1["a"][0] / expected)
}

#[test]
fn the_scale_that_odd_batches_lowered_rises_when_they_end_also_across_a_checkpoint() {
    // Steps 5 to 7 are not among those that are always measured.
    let model = probe(&[("a", 8), ("b", 8)], |layer, pass| {
        let size = if layer == 0 && [5, 6].contains(&pass.step.0) { 1e9 } else { 1e-4 };
        Some(size * (1.0 + 2.0 * pass.replica.0 as f32))
    });
    let settings = Settings { lr: Some(0.0), ..f16(1.0) };
    let layout = layout(&model, &settings, &schedule(Kind::ZbH1, 1, 1), &[1, 1]);
    for reloads in [false, true] {
        let mut trainer = launch(&model, &settings, &layout);
        trainer.train((0..6).map(|_| Ok(batch(2))), |_| Ok(())).unwrap();
        if reloads {
            trainer = save_and_load(trainer, &settings, &layout);
        }
        assert_near(next_gradient(&mut trainer, &model, 2e-4), 1.0, 1e-3);
    }
}

#[test]
fn a_run_that_goes_on_in_f16_finds_its_scales_in_its_first_step() {
    let model =
        probe(&[("a", 8), ("b", 8)], |_, pass| Some(1e-12 * (1.0 + 2.0 * pass.replica.0 as f32)));
    let [(wide, wide_layout), (narrow, narrow_layout)] = [settings(), f16(1.0)].map(|settings| {
        let layout = layout(&model, &settings, &schedule(Kind::ZbH1, 1, 1), &[1, 1]);
        (Settings { lr: Some(0.0), ..settings }, layout)
    });
    let mut trainer = launch(&model, &wide, &wide_layout);
    trainer.train((0..4).map(|_| Ok(batch(2))), |_| Ok(())).unwrap();
    let mut trainer = save_and_load(trainer, &narrow, &narrow_layout);
    assert_near(next_gradient(&mut trainer, &model, 2e-12), 1.0, 1e-3);
}

#[test]
fn skipped_steps_change_no_weights_scale_and_give_the_same_bits_without_a_barrier() {
    let fixture = Fixture::open("tied");
    let run = |optimizer_barrier| {
        let settings = Settings { optimizer_barrier, ..f16(2f32.powi(26)) };
        let trainer = &mut start(&fixture.model, &settings, Kind::ZbH1, 2, &[2, 2]);
        let first = trainer.weight_hash().unwrap();
        assert!(trainer.step(&fixture.rows[..4]).unwrap().skipped);
        assert_eq!(trainer.weight_hash().unwrap(), first);
        trainer.train((0..11).map(|_| Ok(fixture.rows[..4].to_vec())), |_| Ok(())).unwrap();
        (trainer.counters(), trainer.weight_hash().unwrap())
    };
    let with_barrier = run(Switch::On);
    assert!((1..=9).contains(&with_barrier.0.updates), "{with_barrier:?}");
    assert_eq!(run(Switch::Off), with_barrier);
}

#[test]
fn a_weight_that_outgrows_its_scale_gets_another_also_across_a_checkpoint() {
    // The fifth update takes `a` to about -10^6, and the loss is the sum of all weights.
    let model = probe(&[("a", 8), ("b", 8)], |layer, pass| {
        Some(if (layer, pass.step.0) == (0, 5) { 1e6 + pass.replica.0 as f32 } else { 1.0 })
    });
    let run = |settings: Settings, reloads: bool| {
        let settings = Settings { lr: Some(1.0), ..settings };
        let layout = layout(&model, &settings, &schedule(Kind::ZbH1, 2, 1), &[1, 1]);
        let mut trainer = launch(&model, &settings, &layout);
        trainer.train((0..5).map(|_| Ok(batch(2))), |_| Ok(())).unwrap();
        if reloads {
            trainer = save_and_load(trainer, &settings, &layout);
        }
        let record = trainer.step(&batch(2)).unwrap();
        (record.loss.unwrap(), record.redone, trainer.weight_hash().unwrap())
    };
    let unbroken = run(f16(1.0), false);
    assert_near(unbroken.0, run(settings(), false).0, 1e-3);
    assert!(unbroken.0 < -7e6 && unbroken.1 > 0, "{unbroken:?}");
    assert_eq!(run(f16(1.0), true), unbroken);
    assert_eq!(run(Settings { optimizer_barrier: Switch::Off, ..f16(1.0) }, false), unbroken);
}

#[test]
fn a_run_that_diverges_ends_at_the_next_step_and_the_message_names_what_left_the_range() {
    let fixture = Fixture::open("tied");
    let settings = Settings { optimizer: Optimizer::Adamw, lr: Some(1e6), ..f16(256.0) };
    let trainer = &mut start(&fixture.model, &settings, Kind::ZbH1, 2, &[2, 2]);
    let batches = (0..20).map(|_| Ok(fixture.rows[..4].to_vec()));
    let error = trainer.train(batches, |_| Ok(())).unwrap_err();
    assert_says(&error, ErrorKind::Diverged, &["step 2", "model.layers.0", "Lower `lr`"]);
}

#[test]
fn pieces_give_their_tensors_the_scales_that_a_whole_pass_does() {
    let (mut fixture, _folder) = hot("qwen3-lora", &HEAT);
    fixture.model.piece_tokens = Some(16);
    let settings = Settings { micro_batch_size: Some(8), ..f16(256.0) };
    let scales = |in_pieces| {
        let mut layout = layout(&fixture.model, &settings, &schedule(Kind::OneFOneB, 1, 1), &[8]);
        let stage = &mut layout.plan.replicas[0].stages[0];
        stage.recompute = true;
        stage.in_pieces = in_pieces;
        let mut trainer = launch(&fixture.model, &settings, &layout);
        trainer.step(&fixture.rows[..8]).unwrap();
        trainer.counters().scales
    };
    let whole = scales(false);
    assert!(whole.len() > 10, "{whole:?}");
    assert_eq!(scales(true), whole);
}
