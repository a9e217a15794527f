//! Every layout against transformers.

use super::*;
use crate::config::{Switch, Transport};
use crate::sampling::assert_greedy;
use crate::worker::GradSync;

const F32_ERROR: f64 = 2e-5;
const F16_ERROR: f64 = 5e-3;

#[test]
fn one_device_has_the_gradients_of_transformers_at_any_microbatch_size() {
    for fixture in Fixture::both() {
        for size in [1, 3, 8] {
            let settings = Settings { micro_batch_size: Some(size), ..settings() };
            fixture.check_first_step(
                &mut start(&fixture.model, &settings, Kind::OneFOneB, 1, &[8]),
                F32_ERROR,
            );
        }
    }
}

#[test]
fn two_by_two_over_quic_has_them_in_both_precisions() {
    for fixture in Fixture::both() {
        for (settings, error) in [(settings(), F32_ERROR), (f16(256.0), F16_ERROR)] {
            for kind in [Kind::OneFOneB, Kind::ZbH1] {
                let settings = Settings { transport: Transport::Quic, ..settings.clone() };
                fixture.check_first_step(
                    &mut start(&fixture.model, &settings, kind, 2, &[4, 4]),
                    error,
                );
            }
        }
    }
}

#[test]
fn every_wire_type_and_divisor_has_them() {
    let fixture = Fixture::open("tied");
    for (wire, predivide_factor, shares, error) in [
        (Dtype::F32, None, &[3, 3, 2][..], F16_ERROR),
        (Dtype::F16, None, &[2, 1, 1, 1, 1, 2], F16_ERROR),
        (Dtype::F16, Some(3.0), &[0, 5, 3], F16_ERROR),
        (Dtype::Bf16, None, &[2, 2, 2, 2], 2.0 * F16_ERROR),
    ] {
        let settings = Settings { reduce_dtype: Some(wire), predivide_factor, ..f16(256.0) };
        fixture
            .check_first_step(&mut start(&fixture.model, &settings, Kind::ZbH1, 1, shares), error);
    }
}

#[test]
fn a_device_without_f16_shaders_and_with_tiny_limits_takes_part_in_an_f16_job() {
    let fixture = Fixture::open("tied");
    let settings = Settings { micro_batch_size: Some(4), ..f16(256.0) };
    let mut layout = layout(&fixture.model, &settings, &schedule(Kind::ZbH1, 2, 1), &[4, 4]);
    cramp(&mut layout, 0);
    cramp(&mut layout, 3);
    fixture.check_first_step(&mut launch(&fixture.model, &settings, &layout), F16_ERROR);
}

#[test]
fn replicas_may_differ_in_length_cuts_shares_and_recomputation() {
    for fixture in Fixture::both() {
        let recomputing = Settings { recompute: Switch::On, ..settings() };
        let mut uneven = layout(&fixture.model, &settings(), &schedule(Kind::ZbV, 2, 5), &[5]);
        let mut other = layout(&fixture.model, &recomputing, &schedule(Kind::ZbH1, 3, 3), &[3])
            .plan
            .replicas
            .remove(0);
        other.ranks = vec![4, 2, 3];
        [other.stages[0].layers, other.stages[1].layers, other.stages[2].layers] =
            [0..1, 1..5, 5..6];
        uneven.plan.replicas.push(other);
        uneven.plan.devices = (0..5).collect();
        uneven.devices = vec![uneven.devices[0].clone(); 5];
        fixture.check_first_step(&mut launch(&fixture.model, &settings(), &uneven), F32_ERROR);
    }
}

#[test]
fn every_kind_runs_alone_and_with_fewer_microbatches_than_stages() {
    let fixture = Fixture::open("untied");
    for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Auto) {
        // The model has six layers to give.
        let pp = if kind.stages_per_device() == 2 { 3 } else { 4 };
        // One, two and three microbatches, and then eight.
        for (pp, size) in [(pp, 8), (pp, 4), (pp, 3), (pp, 1), (1, 3)] {
            println!("{kind} on {pp} devices, microbatches of {size}");
            let settings = Settings { micro_batch_size: Some(size), ..settings() };
            fixture
                .check_first_step(&mut start(&fixture.model, &settings, kind, pp, &[8]), F32_ERROR);
        }
    }
}

#[test]
fn random_schedules_reduce_every_bucket_once_and_give_the_same_bits_in_every_sync_mode() {
    let fixtures = Fixture::both();
    for seed in 0..6 {
        let fixture = &fixtures[seed % 2];
        let pp = 2 + seed % 2;
        let schedule = Schedule::random(pp, pp + seed % 4, 3, seed as u64);
        println!("{}", schedule.to_csv());
        let results = [GradSync::Overlap, GradSync::FirstStage, GradSync::After].map(|grad_sync| {
            let settings = Settings { grad_sync, micro_batch_size: Some(2), ..settings() };
            let mut trainer = launch(
                &fixture.model,
                &settings,
                &layout(&fixture.model, &settings, &schedule, &[5, 3]),
            );
            let first = fixture.check_first_step(&mut trainer, F32_ERROR);
            for record in [first, trainer.step(&fixture.rows[8..15]).unwrap()] {
                let spans = record.workers.iter().flat_map(|report| &report.spans);
                let reductions = spans.filter(|span| span.name.starts_with("reduce")).count();
                assert_eq!(
                    reductions,
                    trainer
                        .runner
                        .setup
                        .buckets
                        .iter()
                        .map(|bucket| bucket.ring.len())
                        .sum::<usize>()
                );
            }
            trainer.weight_hash().unwrap()
        });
        assert!(results.iter().all(|hash| *hash == results[0]), "{results:?}");
    }
}

#[test]
fn adamw_with_warm_up_decay_and_clipping_moves_the_weights_as_pytorch_does() {
    for fixture in Fixture::both() {
        for (base, pp, shares, error) in [
            (settings(), 1, &[8][..], 5e-4),
            (settings(), 3, &[3, 3, 2], 5e-4),
            (f16(256.0), 2, &[4, 4], 3e-2),
        ] {
            let settings = with_adamw(base);
            let trainer = &mut start(&fixture.model, &settings, Kind::ZbH1, pp, shares);
            let before = weights(trainer, &fixture.model);
            assert_near(
                trainer.evaluate(fixture.rows.iter().cloned().map(Ok)).unwrap(),
                fixture.figure("/eval_loss"),
                error / 50.0,
            );
            for (step, batch) in fixture.rows.chunks(8).enumerate() {
                let record = trainer.step(batch).unwrap();
                assert_near(record.loss, fixture.figure(&format!("/loss/{step}")), error / 50.0);
                assert_near(
                    record.grad_norm,
                    fixture.figure(&format!("/grad_norm/{step}")),
                    error / 5.0,
                );
            }
            let moved = weights(trainer, &fixture.model);
            let right = fixture.tensors("adamw.safetensors");
            assert_close(&difference(&moved, &before), &difference(&right, &before), error);
        }
    }
}

#[test]
fn a_steady_step_makes_no_buffer_and_no_shader() {
    let fixture = Fixture::open("tied");
    let settings = Settings { micro_batch_size: Some(2), ..f16(256.0) };
    let mut layout = layout(&fixture.model, &settings, &schedule(Kind::ZbH1, 2, 4), &[8]);
    layout.devices.fill(own_device(Dtype::F16));
    let mut trainer = launch(&fixture.model, &settings, &layout);
    let mut creations = |batch: &[Example]| -> Vec<u64> {
        trainer.step(batch).unwrap().workers.iter().map(|report| report.creations).collect()
    };
    let epochs = [(); 3].map(|()| fixture.rows.chunks(8).map(&mut creations).collect::<Vec<_>>());
    assert!(epochs[2].iter().all(|counts| *counts == epochs[1][2]), "{epochs:?}");
}

#[test]
fn greedy_decoding_gives_the_tokens_of_transformers() {
    for Fixture { model, expected, .. } in Fixture::all() {
        assert_greedy(&model, &expected, Dtype::F32);
    }
}
