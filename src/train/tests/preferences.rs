//! Preference pairs. Their gradients are checked against those of their sequences taken singly,
//! which other tests compare with transformers.

use super::*;
use crate::config::{ObjectiveKind, Switch};
use crate::error::ErrorKind;
use crate::model::{Completion, Objective, PairLoss};
use crate::quant::Quantize;

const BETA: f64 = 0.3;

/// Prompts and completions of many lengths. One completion is empty.
fn parts() -> Vec<[Vec<u32>; 3]> {
    let ids = |seed: u32, count: u32| (0..count).map(|at| (7 * seed + at * at) % 60).collect();
    let lengths = [[3, 5, 2], [1, 1, 9], [6, 4, 0], [2, 7, 7], [5, 2, 3]];
    let pair = |(at, [prompt, chosen, rejected]): (u32, [u32; 3])| {
        [ids(3 * at, prompt), ids(3 * at + 1, chosen), ids(3 * at + 2, rejected)]
    };
    (0..).zip(lengths).map(pair).collect()
}

fn pairs() -> Vec<Example> {
    parts()
        .iter()
        .map(|[prompt, chosen, rejected]| Example::pair(prompt, chosen, rejected))
        .collect()
}

fn with_dpo(model: &Model) -> Model {
    let settings = Settings { objective: ObjectiveKind::Dpo, dpo_beta: Some(BETA), ..settings() };
    settings.choose_objective(model.clone(), true).unwrap()
}

/// Computes the references, and then moves them so that each pair has another margin.
fn use_margins(trainer: &mut Trainer, margins: &[f64]) {
    trainer.compute_references(pairs().into_iter().map(Ok)).unwrap();
    let references = &mut Arc::make_mut(&mut trainer.references).log_probabilities;
    for (pair, margin) in pairs().iter().zip(margins) {
        references.get_mut(&pair.key()).unwrap()[0] -= margin / BETA;
    }
}

/// The gradients of DPO's mean loss, from a step on each sequence that changes no weight.
fn gradients_by_sequence(model: &Model, margins: &[f64]) -> Tensors {
    let trainer = &mut start(model, &Settings { lr: Some(0.0), ..settings() }, Kind::ZbH1, 1, &[8]);
    let mut sum = Tensors::new();
    for ([prompt, chosen, rejected], margin) in parts().iter().zip(margins) {
        for (completion, sign) in [(chosen, 1.0), (rejected, -1.0)] {
            let labels = prompt.iter().map(|_| None).chain(completion.iter().copied().map(Some));
            let ids = [&prompt[..], completion].concat();
            let example = Example::with_labels(&ids, &Vec::from_iter(labels)).unwrap();
            let weight = sign * BETA / (1.0 + margin.exp()) / margins.len() as f64;
            let factor = (weight * completion.len() as f64) as f32;
            for (name, mean) in step_with_gradients(trainer, model, &[example]).1 {
                let total = sum.entry(name).or_insert_with(|| vec![0.0; mean.len()]);
                total.iter_mut().zip(mean).for_each(|(total, mean)| *total += factor * mean);
            }
        }
    }
    sum
}

#[test]
fn dpo_has_the_mean_loss_rewards_and_gradients_of_its_pairs_under_any_layout() {
    let margins = [0.5, -1.0, 2.0, 0.25, -0.5];
    let loss = margins.iter().map(|margin: &f64| (-margin).exp().ln_1p()).sum::<f64>() / 5.0;
    for (name, quantize, base, tolerance) in [
        ("tied", Quantize::Auto, settings(), 5e-5),
        ("qwen3-lora", Quantize::Auto, f16(256.0), 2e-2),
        ("qwen3-lora", Quantize::Nf4, settings(), 5e-5),
    ] {
        let plain = Fixture::open(name).model.quantized(quantize).unwrap();
        let right = gradients_by_sequence(&plain, &margins);
        let model = &with_dpo(&plain);
        let recomputed =
            Settings { recompute: Switch::On, micro_batch_size: Some(2), ..base.clone() };
        for (settings, pp, shares) in [(&base, 1, &[5][..]), (&recomputed, 2, &[3, 2])] {
            let trainer = &mut start(model, settings, Kind::ZbH1, pp, shares);
            use_margins(trainer, &margins);
            let evaluated = trainer.evaluate_with_rewards(pairs().into_iter().map(Ok)).unwrap();
            let (record, gradients) = step_with_gradients(trainer, model, &pairs());
            for (found, rewards) in [evaluated, (record.loss.unwrap(), record.rewards)] {
                assert_near(found, loss, tolerance / 10.0);
                assert_near(rewards.unwrap().margin, 0.25, tolerance);
                assert_eq!(rewards.unwrap().accuracy, 0.6);
            }
            assert_close(&gradients, &right, tolerance);
            trainer.weight_hash().unwrap();
        }
    }
}

#[test]
fn held_batches_count_each_pair_alike_and_one_without_completions_not_at_all() {
    let model = &with_dpo(&Fixture::open("tied").model);
    let step = |held: usize, extra: &[Example]| {
        let trainer = &mut start(model, &settings(), Kind::ZbH1, 1, &[8]);
        use_margins(trainer, &[0.5, -1.0, 2.0]);
        trainer.accumulate(&pairs()[..held]).unwrap();
        step_with_gradients(trainer, model, &[&pairs()[held..], extra].concat())
    };
    let (whole, right) = step(0, &[]);
    let (record, gradients) = step(1, &[Example::pair(&[1, 2], &[], &[])]);
    assert_near(record.loss, whole.loss.unwrap(), 1e-6);
    assert_close(&gradients, &right, 1e-5);
}

#[test]
fn a_trained_model_is_no_reference_and_pairs_mix_with_nothing_else() {
    let Fixture { model, rows, .. } = &Fixture::open("tied");
    let assert_refused = |outcome: Result<_, crate::Error>| {
        assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::Input));
    };
    assert_refused(start(model, &settings(), Kind::ZbH1, 1, &[8]).step(&pairs()).map(drop));

    let trainer = &mut start(&with_dpo(model), &settings(), Kind::ZbH1, 1, &[8]);
    let pairs = pairs();
    trainer.compute_references(pairs[..2].iter().cloned().map(Ok)).unwrap();
    assert_refused(trainer.step(&rows[..2]).map(drop));
    assert_refused(trainer.step(&pairs).map(drop));
    assert_eq!(trainer.step(&pairs[..2]).unwrap().loss, Some(2_f64.ln()));
    assert_refused(trainer.compute_references(pairs.into_iter().map(Ok)));
}

/// The chosen completion's cross-entropy for each of its tokens, times a factor.
struct ChosenOnly(f64);

impl Objective for ChosenOnly {
    fn name(&self) -> &str {
        "chosen only"
    }

    fn needs_reference(&self) -> bool {
        false
    }

    fn loss(&self, chosen: Completion, _: Completion) -> PairLoss {
        let slope = -self.0 / chosen.tokens as f64;
        PairLoss { loss: slope * chosen.log_probability, slopes: [slope, 0.0], rewards: [1.0, 0.0] }
    }
}

#[test]
fn an_objective_of_ones_own_is_followed_unless_its_loss_is_not_finite() {
    let model = &Fixture::open("tied").model;
    let start = |model: &Model| start(model, &settings(), Kind::ZbH1, 1, &[8]);
    let pair = [Example::pair(&[4], &[9, 2, 7], &[3, 3])];
    let own = &model.clone().with_objective(ChosenOnly(1.0));
    let (record, gradients) = step_with_gradients(&mut start(own), own, &pair);
    let (plain, right) =
        step_with_gradients(&mut start(model), model, &[Example::new(&[4, 9, 2, 7])]);
    assert_near(record.loss, plain.loss.unwrap(), 1e-6);
    assert_close(&gradients, &right, 1e-5);

    let broken = model.clone().with_objective(ChosenOnly(f64::NAN));
    assert_eq!(start(&broken).step(&pair).unwrap_err().kind(), ErrorKind::Input);
}
