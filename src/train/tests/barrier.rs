//! Steps without a barrier must give the bits of steps with one.

use std::time::Duration;

use super::*;
use crate::autograd::{PassInfo, Tape, Value};
use crate::config::{Precision, Switch};
use crate::events::Activity;
use crate::model::Config;

const STEPS: u64 = 12;
const OVERFLOWS: [u64; 2] = [3, 9];
const CLIPS: [u64; 2] = [5, 6];
const CLIP_NORM: f64 = 50.0;

/// Two blocks of the fixture's shape, with a layer between them that plants overflows, clips, delays and a
/// parameter that comes and goes.
fn troubled(fixture: &Fixture) -> Model {
    let config = Config { layers: 2, ..fixture.model.origin.as_ref().unwrap().config.clone() };
    let mut model = Model::without_files(config, None);
    let tail = model.layers.split_off(2);
    let extra = model.matrix("extra", model.vocabulary, 4);
    model.origin = None;
    model.layer("trouble", &[extra], move |tape: &mut Tape, x: Value| {
        let PassInfo { step, replica, microbatch } = tape.place();
        std::thread::sleep(Duration::from_millis(
            (step.0 * 7 + replica.0 as u64 * 5 + microbatch.0 as u64) % 4 * 3,
        ));
        if step.0 != 11 {
            let row = tape.embed(extra, None)?;
            match step.0 {
                step if OVERFLOWS.contains(&step) && replica.0 == 0 => {
                    super::probe::plant_infinity(tape, &row)
                }
                step if CLIPS.contains(&step) => tape.add_loss(&row, 400.0),
                _ => tape.add_loss(&row, 0.01),
            }
        }
        Ok(x)
    });
    model.layers.extend(tail);
    model
}

struct Trial {
    figures: Vec<String>,
    weights: Tensors,
    hash: String,
    /// For each step, how many forward passes its workers ran, and whether they guessed.
    work: Vec<(usize, bool)>,
    redone_steps: Vec<usize>,
}

fn run(fixture: &Fixture, settings: &Settings, kind: Kind, shares: &[usize]) -> Trial {
    let model = troubled(fixture);
    let layout = layout(&model, settings, &schedule(kind, 2, shares[0]), shares);
    let mut trainer = launch(&model, settings, &layout);
    let mut figures = Vec::new();
    let mut work = Vec::new();
    let mut redone_steps = Vec::new();
    for steps in [1..=7, 8..=STEPS] {
        // The batch of step 2 is short, and leaves a second replica idle.
        let batch =
            |step: u64| Ok(fixture.rows[step as usize..][..if step == 2 { 1 } else { 4 }].to_vec());
        let on_step = |record: &StepRecord| {
            assert_eq!(record.skipped, OVERFLOWS.contains(&record.step.0), "{record:?}");
            assert_eq!(
                record.grad_norm > Some(CLIP_NORM),
                CLIPS.contains(&record.step.0),
                "{record:?}"
            );
            figures.push(format!(
                "{:?}",
                (record.loss, record.grad_norm, record.lr, record.loss_scale)
            ));
            redone_steps.extend((record.redone > 0).then_some(record.step.0 as usize));
            let spans = || {
                record
                    .workers
                    .iter()
                    .flat_map(|report| &report.spans)
                    .filter(|span| span.activity == Activity::Compute)
            };
            work.push((
                spans().filter(|span| span.name.contains('F')).count(),
                spans().any(|span| span.name.contains("provisional")),
            ));
            Ok(())
        };
        trainer.train(steps.map(batch), on_step).unwrap();
        figures.push(format!("{:?}", trainer.evaluate(fixture.rows[..5].iter().cloned().map(Ok))));
        trainer = save_and_load(trainer, settings, &layout);
    }
    Trial {
        figures,
        weights: weights(&mut trainer, &model),
        hash: trainer.weight_hash().unwrap(),
        work,
        redone_steps,
    }
}

#[test]
fn the_bits_are_the_same_through_overflows_clips_delays_evaluations_and_checkpoints() {
    let mut redone_passes = 0;
    for fixture in Fixture::both() {
        for base in [settings(), f16(64.0)] {
            for (kind, shares) in [
                (Kind::ZbH2, &[4][..]),
                (Kind::ZbH2, &[2, 2]),
                (Kind::ZbV, &[4]),
                (Kind::ZbV, &[2, 2]),
            ] {
                let [on, off] = [Switch::On, Switch::Off].map(|optimizer_barrier| {
                    let optimizer = Optimizer::Adamw;
                    let lr = Some(0.002);
                    let warmup_steps = Some(6);
                    let settings = Settings {
                        optimizer_barrier,
                        optimizer,
                        lr,
                        warmup_steps,
                        weight_decay: 0.1,
                        clip_norm: CLIP_NORM,
                        ..base.clone()
                    };
                    run(&fixture, &settings, kind, shares)
                });
                assert_eq!(
                    (&on.figures, &on.hash),
                    (&off.figures, &off.hash),
                    "{kind}, {shares:?}"
                );
                assert!(on.weights == off.weights, "{kind}, {shares:?}");

                let guessed = |run: &Trial| {
                    (1..)
                        .zip(&run.work)
                        .filter(|(_, work)| work.1)
                        .map(|(step, _)| step)
                        .collect::<Vec<_>>()
                };
                assert_eq!(guessed(&on), [0; 0]);
                // The gradients that are clipped also outgrow their scales in f16. A step that is
                // redone starts again without a guess, and so does the next.
                let is_redone = off.redone_steps.contains(&5);
                assert!(
                    on.redone_steps == off.redone_steps
                        && (!is_redone || base.precision == Precision::F16)
                );
                // Those in steps 2, 3, 5 and 9 are right; the others follow an overflow or a clip.
                let expected: &[usize] =
                    if is_redone { &[2, 3, 4, 7, 9, 10] } else { &[2, 3, 4, 5, 6, 7, 9, 10] };
                assert!(
                    expected.iter().all(|step| guessed(&off).contains(step)),
                    "{:?}, with {:?} redone",
                    guessed(&off),
                    off.redone_steps
                );
                // In f16 they follow measured steps, whose new scales may undo a forward pass too.
                for step in [2, 3, 5, 9].into_iter().filter(|_| base.precision != Precision::F16) {
                    assert_eq!(on.work[step - 1].0, off.work[step - 1].0);
                }
                redone_passes +=
                    on.work.iter().zip(&off.work).map(|(on, off)| off.0 - on.0).sum::<usize>();
            }
        }
    }
    assert!(redone_passes > 0, "no verdict ever came late enough to undo a forward pass");
}

#[test]
fn guessing_stops_while_most_steps_clip_and_starts_again_after() {
    let model = super::probe::probe(&[("a", 1), ("b", 1)], |_, pass| {
        Some(if pass.step.0 <= 8 { 9.0 } else { 0.1 })
    });
    let settings = Settings { optimizer_barrier: Switch::Off, clip_norm: 1.0, ..settings() };
    let mut guesses = String::new();
    let on_step = |record: &StepRecord| {
        let guessed = record.workers[0].spans.iter().any(|span| span.name.contains("provisional"));
        guesses.push(if guessed { 'g' } else { '.' });
        Ok(())
    };
    start(&model, &settings, Kind::ZbH2, 2, &[2])
        .train((0..16).map(|_| Ok(super::probe::batch(2))), on_step)
        .unwrap();
    assert_eq!(guesses, ".g...........ggg");
}
