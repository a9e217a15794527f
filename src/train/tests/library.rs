//! What users of the library can do to a step: branches, hooks, scalers and held gradients.

use super::probe::{batch, probe};
use super::wording::assert_says;
use super::*;
use crate::autograd::PassInfo;
use crate::config::Switch;
use crate::error::{Error, ErrorKind};
use crate::kernels::Function;
use crate::optim::LossScaler;
use crate::train::Data;

const TWO: [(&str, usize); 2] = [("a", 5), ("b", 5)];

fn adamw() -> Settings {
    Settings { optimizer: Optimizer::Adamw, weight_decay: 0.1, ..settings() }
}

#[test]
fn a_parameter_unused_on_one_replica_gets_zero_there_and_unused_everywhere_stands_still() {
    // `b` is used by nobody in steps 1 and 3, and by one replica in steps 2 and 4.
    let branching = |layer, pass: PassInfo| match (layer, pass.step.0) {
        (0, _) => Some(1.0),
        (_, 2) => (pass.replica.0 == 0).then_some(6.0),
        (_, 4) => (pass.replica.0 == 1).then_some(-2.0),
        _ => None,
    };
    let model = probe(&TWO, branching);
    let trainer = &mut start(&model, &adamw(), Kind::ZbH1, 2, &[1, 1]);
    let seen =
        [(); 4].map(|()| step_with_gradients(trainer, &model, &batch(2)).1.get("b").map(|b| b[0]));
    assert_eq!(seen, [None, Some(3.0), None, Some(-1.0)]);

    let plain = probe(&TWO, |_, pass| Some([3.0, -1.0][pass.step.0 as usize - 1]));
    let two_steps = &mut start(&plain, &adamw(), Kind::ZbH1, 1, &[1]);
    (0..2).for_each(|_| _ = two_steps.step(&batch(1)).unwrap());
    assert_eq!(trainer.weight("b"), two_steps.weight("b"));
}

#[test]
fn a_step_in_which_no_parameter_is_used_has_a_norm_of_zero() {
    let model = probe(&TWO, |_, _| None);
    let trainer =
        &mut start(&model, &Settings { clip_norm: 1.0, ..adamw() }, Kind::ZbH1, 2, &[1, 1]);
    let before = weights(trainer, &model);
    assert_eq!(trainer.step(&batch(2)).unwrap().grad_norm, Some(0.0));
    let after = weights(trainer, &model);
    assert_eq!((&after["a"], &after["b"]), (&before["a"], &before["b"]));
}

#[test]
fn a_static_graph_syncs_from_step_one_tells_its_parameters_once_and_the_message_names_a_change() {
    let model = probe(&TWO, |layer, pass| {
        (layer == 0 || pass.step.0 < 3).then_some(1.0 + 2.0 * pass.replica.0 as f32)
    });
    let trainer =
        &mut start(&model, &Settings { static_graph: true, ..adamw() }, Kind::ZbH1, 2, &[1, 1]);
    for first in [true, false] {
        let (record, gradients) = step_with_gradients(trainer, &model, &batch(2));
        assert_eq!((gradients["a"][0], gradients["b"][0]), (2.0, 2.0));
        assert!(record.workers.iter().all(|report| report.used.is_some() == first));
    }
    let error = trainer.step(&batch(2)).unwrap_err();
    assert_says(&error, ErrorKind::Input, &["not static", "did not use b"]);
}

#[test]
fn held_batches_of_unequal_size_make_one_step_with_one_reduction() {
    let fixture = Fixture::open("tied");
    for last in [7, 8] {
        let trainer = &mut start(&fixture.model, &settings(), Kind::ZbH1, 2, &[3, 3]);
        trainer.accumulate(&[]).unwrap();
        trainer.accumulate(&fixture.rows[..1]).unwrap();
        trainer.evaluate(fixture.rows.iter().cloned().map(Ok)).unwrap();
        trainer.accumulate(&fixture.rows[1..4]).unwrap();
        trainer.accumulate(&fixture.rows[4..last]).unwrap();
        let (record, gradients) =
            step_with_gradients(trainer, &fixture.model, &fixture.rows[last..8]);
        assert_eq!(record.step.0, 1);
        assert_near(record.loss, fixture.figure("/loss/0"), 2e-6);
        assert_near(record.grad_norm, fixture.figure("/grad_norm/0"), 2e-5);
        assert_close(&gradients, &fixture.tensors("gradients.safetensors"), 2e-5);
    }
}

#[test]
fn a_hook_rescales_one_tensor_of_a_stack_and_the_norm_and_the_update_follow() {
    const NAME: &str = "model.layers.1.self_attn.k_proj.weight";
    let fixture = Fixture::open("untied");
    let trainer = &mut start(
        &fixture.model,
        &Settings { lr: Some(1.0), ..f16(256.0) },
        Kind::ZbH1,
        2,
        &[4, 4],
    );
    trainer.set_gradient_hook(|gradients| gradients.rescale([(NAME, -30.0)]));
    let before = weights(trainer, &fixture.model);
    let record = trainer.step(&fixture.rows[..8]).unwrap();

    let mut right = fixture.tensors("gradients.safetensors");
    right.get_mut(NAME).unwrap().iter_mut().for_each(|value| *value *= -30.0);
    assert_close(&difference(&before, &weights(trainer, &fixture.model)), &right, 5e-3);
    assert_near(
        record.grad_norm,
        right.values().flatten().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt(),
        5e-3,
    );
}

#[test]
fn a_scaler_of_ones_own_hears_one_verdict_a_step() {
    struct Tripling(f32);
    impl LossScaler for Tripling {
        fn scale(&self) -> f32 {
            self.0
        }
        fn update(&mut self, overflow: bool) {
            self.0 = if overflow { 1.0 } else { 3.0 * self.0 };
        }
    }
    let model = probe(&TWO, |_, pass| {
        Some(if pass.step.0 == 3 { f32::INFINITY } else { 1.0 + 2.0 * pass.replica.0 as f32 })
    });
    let trainer = &mut start(&model, &f16(1024.0), Kind::ZbH1, 2, &[1, 1]);
    trainer.set_scaler(Tripling(5.0)).unwrap();
    let records = [(); 4].map(|()| trainer.step(&batch(2)).unwrap());
    assert_eq!(records.each_ref().map(|record| record.loss_scale), [5.0, 15.0, 45.0, 1.0]);
    [0, 1, 3]
        .into_iter()
        .for_each(|step| assert_near(records[step].grad_norm, 40_f64.sqrt(), 1e-6));
}

#[test]
fn masters_and_moments_take_twelve_bytes_over_the_replicas() {
    let model = probe(&[("a", 960), ("b", 1920)], |_, _| Some(1.0));
    let numbers: usize = model.parameters.iter().map(|spec| spec.stored_len()).sum();
    let mut totals = Vec::new();
    for replicas in [1, 2, 3, 4] {
        let settings = Settings { optimizer: Optimizer::Adamw, ..f16(1.0) };
        let trainer = &mut start(&model, &settings, Kind::ZbH1, 1, &vec![1; replicas]);
        for &bytes in trainer.optimizer_bytes() {
            assert_near(bytes as f64, (12 * numbers / replicas) as f64, 0.01);
        }
        totals.push(trainer.optimizer_bytes().iter().sum::<u64>());
    }
    assert_eq!(totals, [12 * numbers as u64; 4]);
}

#[test]
fn a_bad_batch_is_refused_with_a_message_that_says_why_and_training_goes_on() {
    let trainer = &mut start(&probe(&TWO, |_, _| Some(1.0)), &settings(), Kind::ZbH1, 2, &[2]);
    for (bad, cause) in [(batch(3), "batch size is 2"), (vec![Example::new(&[0, 7])], "token id 7")]
    {
        assert_says(&trainer.step(&bad).unwrap_err(), ErrorKind::Input, &[cause]);
    }
    assert_eq!(trainer.step(&batch(2)).unwrap().step.0, 1);
}

#[test]
fn a_model_that_is_put_together_wrongly_is_refused_and_the_message_says_why() {
    let fails_with = |cause: &str, finish: &dyn Fn(&mut Model)| {
        let mut model = Model::new(4, 8);
        let table = model.matrix("table", 4, 8);
        model.input_layer("in", &[table], move |tape| tape.embed(table, None));
        finish(&mut model);
        let run = || start(&model, &settings(), Kind::ZbH1, 1, &[1]).step(&batch(1)).map(drop);
        let error = model.check().and_then(|()| run()).unwrap_err();
        assert_says(&error, ErrorKind::Input, &[cause]);
    };
    let head = |model: &mut Model, name: &str, rows: usize, cols: usize| {
        let head = model.matrix(name, rows, cols);
        model.output_layer("out", &[head], move |tape, x| tape.cross_entropy(&x, head));
    };
    fails_with("one output layer last", &|_| {});
    fails_with("two tensors are named table", &|model| head(model, "table", 4, 8));
    fails_with("head is empty", &|model| head(model, "head", 0, 8));
    fails_with("out: the input of cross_entropy is 8 wide, where 6", &|model| {
        head(model, "head", 4, 6)
    });
    fails_with("does not list", &|model| {
        let table = model.find("table").unwrap();
        model.output_layer("out", &[], move |tape, x| tape.cross_entropy(&x, table));
    });
}

#[test]
fn a_rate_of_ones_own_moves_the_weights_and_the_message_names_a_bad_one() {
    let model = probe(&TWO, |_, _| Some(1.0));
    let trainer = &mut start(&model, &settings(), Kind::ZbH1, 2, &[1]);
    trainer.set_learning_rate(|update| [0.5, 0.25, f64::NAN][update as usize - 1]);
    let before = trainer.weight("a").unwrap()[0];
    assert_eq!([(); 2].map(|()| trainer.step(&batch(1)).unwrap().lr), [0.5, 0.25]);
    assert_near(f64::from(before - trainer.weight("a").unwrap()[0]), 0.75, 1e-6);
    assert_says(&trainer.step(&batch(1)).unwrap_err(), ErrorKind::Input, &["update 3 is NaN"]);
}

#[test]
fn stopping_early_leaves_the_same_usable_trainer_with_and_without_a_barrier() {
    let fixture = Fixture::open("untied");
    let [on, off] = [Switch::On, Switch::Off].map(|optimizer_barrier| {
        let settings = Settings { optimizer_barrier, ..adamw() };
        let trainer = &mut start(&fixture.model, &settings, Kind::ZbH2, 2, &[2, 2]);
        let batches = fixture.rows.chunks(4).map(|rows| Ok(rows.to_vec()));
        let enough = Error::other("enough");
        let stop =
            |record: &StepRecord| if record.step.0 == 2 { Err(enough.clone()) } else { Ok(()) };
        assert_eq!(trainer.train(batches, stop), Err(enough.clone()));
        let stopped = trainer.weight_hash().unwrap();
        assert_eq!(trainer.step(&fixture.rows[..4]).unwrap().step.0, 3);
        (stopped, trainer.weight_hash().unwrap())
    });
    assert_eq!(on, off);
}

#[test]
fn a_repeated_row_crosses_a_cut_and_a_zip_gives_both_inputs_their_gradients() {
    const PRODUCT: Function = Function::new(
        "fn value(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return a * b; }
         fn slope_a(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return b; }
         fn slope_b(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return a; }",
    );
    let mut model = Model::new(1, 4);
    let ones = model.gain("ones", 4);
    let row = model.matrix("row", 1, 4);
    model.input_layer("in", &[ones], move |tape| tape.repeat(ones));
    model.output_layer("out", &[row], move |tape, x| {
        let row = tape.embed(row, None)?;
        tape.zip(&x, &row, PRODUCT).map(|product| tape.add_loss(&product, 1.0))
    });
    let settings = Settings { micro_batch_size: Some(2), ..settings() };
    let trainer = &mut start(&model, &settings, Kind::ZbH1, 2, &[2]);
    let right = [("ones".into(), trainer.weight("row").unwrap()), ("row".into(), vec![1.0; 4])];
    assert_close(&step_with_gradients(trainer, &model, &batch(2)).1, &right.into(), 1e-6);
}

#[test]
fn data_comes_in_shuffled_batches_that_cover_each_epoch() {
    let fixture = Fixture::open("tied");
    let settings = Settings { batch_size: fixture.rows.len(), seq_len: Some(24), ..settings() };
    let data = Data::open(&[fixture.folder.join("data.jsonl")], &fixture.model, &settings).unwrap();
    assert!(data.examples().map(Result::unwrap).eq(fixture.rows.iter().cloned()));
    let epochs: Vec<_> = data.batches().take(2).map(Result::unwrap).collect();
    assert!(epochs[0] != epochs[1] && epochs[0] != fixture.rows);
    assert!(epochs.iter().all(|epoch| fixture.rows.iter().all(|row| epoch.contains(row))));
}

/// Learned positions, and squared error against one-hot targets.
fn regression(square: Function) -> Model {
    let mut model = Model::new(3, 3);
    let positions = model.matrix("positions", 5, 3);
    model.input_layer("in", &[positions], move |tape| tape.embed_positions(positions));
    model.output_layer("out", &[], move |tape, x| {
        let hot = |target: &Option<u32>| [0, 1, 2].map(|id| f32::from(*target == Some(id)));
        let right: Vec<_> = tape.targets().iter().flat_map(hot).collect();
        let right = tape.constant(&right, 3)?;
        tape.zip(&x, &right, square).map(|error| tape.add_loss(&error, 1.0))
    });
    model
}

#[test]
fn a_model_with_its_own_loss_trains_to_its_steps_and_loads_again_and_the_message_names_its_limit() {
    const SQUARE: Function = Function::new(
        "fn value(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return (a - b) * (a - b); }
         fn slope_a(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return 2.0 * (a - b); }
         fn slope_b(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return 2.0 * (b - a); }",
    );
    let steps = Some(2);
    let seq_len = Some(5);
    let lr = Some(1.25);
    let settings = Settings { steps, seq_len, lr, devices: vec![0], ..settings() };
    let mut trainer = Trainer::new(regression(SQUARE), &settings).unwrap();
    let example = Example::new(&[0, 2, 1, 1, 0, 2]);
    let start = trainer.weight("positions").unwrap();
    trainer.train(std::iter::repeat(Ok(vec![example.clone()])), |_| Ok(())).unwrap();
    // At this rate, each step halves the distance to the target.
    let hot = |at: usize| f32::from(example.targets()[at / 3] == Some(at as u32 % 3));
    let right = start.iter().enumerate().map(|(at, start)| 0.25 * start + 0.75 * hot(at));
    let found = weights(&mut trainer, &regression(SQUARE));
    assert_close(&found, &[("positions".into(), right.collect())].into(), 1e-6);
    let error = trainer.step(&[Example::new(&[0; 7])]).unwrap_err();
    assert_says(&error, ErrorKind::Input, &["Raise `seq_len`"]);

    let folder = tempfile::tempdir().unwrap();
    trainer.export(folder.path().join("own"), None).unwrap();
    let again = regression(SQUARE).with_weights(folder.path().join("own")).unwrap();
    assert_eq!(weights(&mut Trainer::new(again.clone(), &settings).unwrap(), &again), found);
}
