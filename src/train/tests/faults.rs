//! Ways in which other trainers have trained wrongly without a word.

use super::probe::{batch, probe};
use super::wording::assert_says;
use super::*;
use crate::autograd::PassInfo;
use crate::config::LossScale;
use crate::error::{Error, ErrorKind};
use crate::kernels::Function;
use crate::worker::GradSync;

const TWO: [(&str, usize); 2] = [("a", 1), ("b", 1)];

fn adamw(base: Settings) -> Settings {
    Settings { optimizer: Optimizer::Adamw, weight_decay: 0.1, ..base }
}

#[test]
fn the_loss_is_a_mean_over_tokens_not_a_mean_of_means() {
    const ONE: Function = Function::new(
        "fn value(x: vec4<f32>) -> vec4<f32> { return vec4(1.0); }
         fn slope(x: vec4<f32>) -> vec4<f32> { return vec4(1.0); }",
    );
    let mut model = Model::new(1, 1);
    let table = model.matrix("table", 1, 1);
    model.input_layer("in", &[table], move |tape| tape.embed(table, None));
    model.output_layer("out", &[], |tape, x| {
        let one = tape.map(&x, ONE);
        tape.add_loss(&one, if tape.token_ids().len() == 10 { 2.0 } else { 1.0 });
        Ok(())
    });
    let rows = [Example::new(&[0; 11]), Example::new(&[0; 101])];
    for (pp, shares) in [(1, &[2][..]), (2, &[2]), (1, &[1, 1]), (2, &[1, 1])] {
        let (record, gradients) = step_with_gradients(
            &mut start(&model, &settings(), Kind::ZbH1, pp, shares),
            &model,
            &rows,
        );
        assert_near(record.loss, 120.0 / 110.0, 1e-6);
        assert_near(f64::from(gradients["table"][0]), 120.0 / 110.0, 1e-6);
    }
}

#[test]
fn stages_are_clipped_by_the_norm_of_the_whole_model() {
    // The replicas' means are 3 and 4.
    let model = probe(&TWO, |layer, pass| Some([[1.0, 5.0], [7.0, 1.0]][layer][pass.replica.0]));
    let trainer = &mut start(
        &model,
        &Settings { clip_norm: 1.0, lr: Some(1.0), ..settings() },
        Kind::ZbH1,
        2,
        &[1, 1],
    );
    let before = weights(trainer, &model);
    assert_near(trainer.step(&batch(2)).unwrap().grad_norm, 5.0, 1e-6);
    let moved = difference(&before, &weights(trainer, &model));
    assert_near(f64::from(moved["a"][0]), 0.6, 1e-5);
    assert_near(f64::from(moved["b"][0]), 0.8, 1e-5);
}

#[test]
fn a_tied_weight_enters_the_norm_once() {
    let model = probe(&[("tied", 8); 2], |layer, pass| {
        Some([[2.0, 6.0], [9.0, 3.0]][layer][pass.replica.0])
    });
    let record = start(&model, &settings(), Kind::ZbH1, 2, &[1, 1]).step(&batch(2)).unwrap();
    assert_near(record.grad_norm, 800_f64.sqrt(), 1e-6);
}

#[test]
fn tied_copies_sum_over_stages_and_stay_bit_equal() {
    let model = probe(&[("tied", 30); 2], |layer, pass| {
        Some([[1.0, 2.0], [4.0, 8.0]][layer][pass.replica.0])
    });
    for base in [settings(), f16(16.0)] {
        let trainer = &mut start(&model, &adamw(base), Kind::ZbH1, 2, &[1, 1]);
        for _ in 0..2 {
            assert_eq!(step_with_gradients(trainer, &model, &batch(2)).1["tied"], [7.5; 30]);
            trainer.weight_hash().unwrap();
        }
    }
}

#[test]
fn a_reduction_waits_for_a_late_w() {
    let last_only =
        |_, pass: PassInfo| (pass.microbatch.0 == 2).then_some([6.0, 18.0][pass.replica.0]);
    let model = probe(&TWO, last_only);
    let late = Schedule::from_csv("0F0,0F1,0F2,0I2,0B0,0B1,0W2\n1F0,1F1,1F2,1I2,1I0,1B1,1W0,1W2\n")
        .unwrap();
    let hashes = [GradSync::Overlap, GradSync::After].map(|grad_sync| {
        let settings = Settings { grad_sync, ..settings() };
        let trainer = &mut launch(&model, &settings, &layout(&model, &settings, &late, &[3, 3]));
        let gradients = step_with_gradients(trainer, &model, &batch(6)).1;
        ["a", "b"]
            .into_iter()
            .for_each(|name| assert_near(f64::from(gradients[name][0]), 4.0, 1e-6));
        trainer.weight_hash().unwrap()
    });
    assert_eq!(hashes[0], hashes[1]);
}

#[test]
fn tensors_smaller_than_the_ring_step_save_and_load_as_on_one_device() {
    let tensors = [("one", 1), ("six", 6), ("seven", 7)];
    // Example i gives the same gradient, whether it is a microbatch or a replica.
    let model = probe(&tensors, |layer, PassInfo { step, replica, microbatch }| {
        Some((step.0 as usize + layer + replica.0 + microbatch.0) as f32)
    });
    let settings = adamw(settings());
    let results = [(&[4][..], false), (&[1; 4], false), (&[1; 4], true)].map(|(shares, reload)| {
        let layout = layout(&model, &settings, &schedule(Kind::ZbH1, 1, 4), shares);
        let mut trainer = launch(&model, &settings, &layout);
        let first = step_with_gradients(&mut trainer, &model, &batch(4)).1;
        if reload {
            trainer = save_and_load(trainer, &settings, &layout);
        }
        let second = step_with_gradients(&mut trainer, &model, &batch(4)).1;
        (first, second, weights(&mut trainer, &model))
    });
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
}

#[test]
fn an_f16_ring_holds_a_large_mean_and_has_the_step_redone_after_its_own_overflow() {
    let model = probe(&[("a", 16), ("b", 1)], |layer, pass| {
        (layer == 0).then_some([100.0, 100.0, 30_000.0, 100.0, 50_000.0][pass.step.0 as usize - 1])
    });
    let settings = Settings {
        loss_scale: LossScale::Fixed(1.0),
        reduce_dtype: Some(Dtype::F16),
        lr: Some(1e-6),
        ..f16(1.0)
    };
    let trainer = &mut start(&model, &settings, Kind::OneFOneB, 1, &[1; 4]);
    // Three halves of 30000 are 45000, which f16 rounds to 44992. Those of 50000 do not fit.
    for (mean, is_redone) in
        [(100.0, false), (100.0, false), (30_000.0, false), (100.0, false), (50_000.0, true)]
    {
        let (record, gradients) = step_with_gradients(trainer, &model, &batch(4));
        gradients["a"].iter().for_each(|&found| assert_near(f64::from(found), mean, 5e-4));
        assert_eq!(record.redone > 0, is_redone, "{record:?}");
    }
}

#[test]
fn an_infinity_on_any_one_worker_skips_the_step_everywhere() {
    let healthy = |layer: usize, pass: PassInfo| Some((1 + layer + 2 * pass.replica.0) as f32);
    for wire in [Dtype::F16, Dtype::F32] {
        let settings = adamw(Settings { reduce_dtype: Some(wire), ..f16(64.0) });
        let model = probe(&TWO, healthy);
        let unbroken = &mut start(&model, &settings, Kind::ZbH1, 2, &[1, 1]);
        (0..2).for_each(|_| assert!(!unbroken.step(&batch(2)).unwrap().skipped));

        for culprit in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let planted = move |layer, pass: PassInfo| match (pass.step.0, (layer, pass.replica.0))
            {
                (2, worker) if worker == culprit => Some(f32::INFINITY),
                _ => healthy(layer, pass),
            };
            let trainer = &mut start(&probe(&TWO, planted), &settings, Kind::ZbH1, 2, &[1, 1]);
            let records = [(); 3].map(|()| trainer.step(&batch(2)).unwrap());
            let seen = records.map(|record| {
                (
                    record.skipped,
                    record.loss_scale,
                    record.loss.is_some(),
                    record.grad_norm.is_some(),
                )
            });
            assert_eq!(
                seen,
                [(false, 64.0, true, true), (true, 64.0, true, false), (false, 32.0, true, true)]
            );
            // So no weight, moment or update count moved in the skipped step.
            assert_eq!(weights(trainer, &model), weights(unbroken, &model), "{culprit:?}");
        }
    }
}

#[test]
fn gradients_are_unscaled_by_the_scale_that_made_them() {
    let model = probe(&TWO, |layer, pass| Some([[1.0, 5.0], [7.0, 1.0]][layer][pass.replica.0]));
    let trainer = &mut start(
        &model,
        &Settings { loss_scale_interval: 2, ..f16(4.0) },
        Kind::ZbH1,
        2,
        &[1, 1],
    );
    for scale in [4.0, 4.0, 8.0, 8.0, 16.0] {
        let record = trainer.step(&batch(2)).unwrap();
        assert_eq!((record.loss_scale, record.grad_norm), (scale, Some(5.0)));
    }
}

#[test]
fn skipped_steps_advance_neither_the_rate_nor_adam() {
    let model = probe(&TWO, |_, pass| {
        Some(if pass.step.0 <= 2 { f32::INFINITY } else { 1.0 + pass.replica.0 as f32 })
    });
    let settings =
        Settings { optimizer: Optimizer::Adamw, lr: Some(0.4), warmup_steps: Some(4), ..f16(64.0) };
    let trainer = &mut start(&model, &settings, Kind::ZbH1, 2, &[1, 1]);
    let before = weights(trainer, &model);
    let records = [(); 3].map(|()| trainer.step(&batch(2)).unwrap());
    assert_eq!(
        records.map(|record| (record.skipped, record.lr)),
        [(true, 0.1), (true, 0.1), (false, 0.1)]
    );
    // Only at t = 1 is Adam's first move as large as the rate.
    assert_near(f64::from(difference(&before, &weights(trainer, &model))["b"][0]), 0.1, 1e-5);
}

#[test]
fn an_activation_beyond_every_scale_ends_the_run_at_once_and_the_message_names_the_layer() {
    const HUGE: Function = Function::new(
        "fn value(x: vec4<f32>) -> vec4<f32> { return x + 1e15; }
         fn slope(x: vec4<f32>) -> vec4<f32> { return vec4(1.0); }",
    );
    let mut model = Model::new(4, 4);
    let [table, first, head] = ["table", "first", "head"].map(|name| model.matrix(name, 4, 4));
    model.input_layer("embedding", &[table], move |tape| tape.embed(table, None));
    model.layer("the.culprit", &[first], move |tape, x| {
        let h = if tape.place().replica.0 == 1 { tape.map(&x, HUGE) } else { x.clone() };
        tape.linear_onto(&h, first, &h)
    });
    model.output_layer("head", &[head], move |tape, x| tape.cross_entropy(&x, head));

    let trainer = &mut start(&model, &f16(1.0), Kind::ZbH1, 3, &[1, 1]);
    let error = trainer.step(&batch(2)).unwrap_err();
    assert_says(&error, ErrorKind::Overflow, &["step 1", "the.culprit", "`precision` f32"]);
    assert_eq!(trainer.step(&batch(2)).unwrap_err(), error);
    assert!(!start(&model, &settings(), Kind::ZbH1, 3, &[1, 1]).step(&batch(2)).unwrap().skipped);
}

#[test]
fn endless_skipping_at_the_lowest_scale_ends_the_run_and_the_message_counts_the_steps() {
    let trainer =
        &mut start(&probe(&TWO, |_, _| Some(f32::INFINITY)), &f16(4.0), Kind::ZbH1, 2, &[1]);
    let error = trainer.train((0..20).map(|_| Ok(batch(1))), |_| Ok(())).unwrap_err();
    assert_says(&error, ErrorKind::Diverged, &["10 steps in a row up to step 12"]);
}

#[test]
fn masked_rows_replicas_and_batches_add_nothing_and_do_not_cut_the_scale() {
    let fixture = Fixture::open("tied");
    let masked = Example::with_labels(&[1, 2, 3], &[None; 3]).unwrap();
    let trainer = &mut start(&fixture.model, &adamw(f16(256.0)), Kind::ZbH1, 2, &[6, 6]);
    let before = trainer.weight_hash().unwrap();
    let record = trainer.step(&vec![masked.clone(); 12]).unwrap();
    assert_eq!((record.loss, record.skipped, trainer.weight_hash().unwrap()), (None, true, before));

    let mixed = [&vec![masked.clone(); 4][..], &fixture.rows[..8]].concat();
    let (record, gradients) = step_with_gradients(trainer, &fixture.model, &mixed);
    assert_eq!((record.step.0, record.loss_scale), (2, 256.0));
    assert_close(&gradients, &fixture.tensors("gradients.safetensors"), 5e-3);
    // One row leaves a whole replica without work.
    assert!(!trainer.step(&[masked, fixture.rows[0].clone()]).unwrap().skipped);
    trainer.weight_hash().unwrap();
}

#[test]
fn a_worker_that_fails_panics_or_hangs_ends_the_job_and_the_message_names_it() {
    let broken = |stall_timeout, fault: fn() -> crate::Result<()>| {
        let mut model = probe(&TWO, |_, _| Some(1.0));
        let last = model.layers.pop().unwrap();
        model.layer("the.culprit", &[], move |_, x| fault().map(|()| x));
        model.layers.push(last);
        let settings = Settings { stall_timeout, ..settings() };
        let mut layout = layout(&model, &settings, &schedule(Kind::ZbH1, 3, 1), &[1]);
        layout.devices.fill(own_device(Dtype::F32));
        launch(&model, &settings, &layout)
    };
    let error = broken(120, || Err(Error::other("no luck"))).step(&batch(1)).unwrap_err();
    assert_eq!(error, Error::new(ErrorKind::Other, "the.culprit: no luck"));
    let error = broken(120, || panic!("planted")).step(&batch(1)).unwrap_err();
    assert_eq!(error, Error::new(ErrorKind::Other, "worker 1 panicked"));

    let hang = || loop {
        std::thread::park();
    };
    let error = broken(5, hang).step(&batch(1)).unwrap_err();
    let phases =
        ["running 1F0 in the.culprit", "waiting for the Activations of microbatch 0 from worker 1"];
    assert_says(&error, ErrorKind::Fault, &phases);
}
