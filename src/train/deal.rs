//! Cuts a batch into each replica's microbatches.

use std::sync::Arc;

use crate::checkpoint::References;
use crate::data::Example;
use crate::error::{Error, Result};
use crate::kernels::Packed;
use crate::model::Model;
use crate::setting::{BATCH_SIZE, OBJECTIVE, SEQ_LEN};
use crate::worker::Setup;

/// A batch, cut into each replica's microbatches.
#[derive(Clone)]
pub struct DealtBatch {
    pub microbatches: Vec<Arc<[Packed]>>,
    pub tokens: u64,
    pub trained_tokens: u64,
    /// How many examples it had, with those that train nothing.
    pub examples: usize,
    /// What its loss is the mean over: its trained tokens, or its pairs.
    pub terms: u64,
}

impl DealtBatch {
    /// For each replica, the tokens in each of its microbatches.
    pub fn microbatch_tokens(&self) -> Vec<Vec<usize>> {
        let tokens = |microbatch: &Packed| microbatch.ids().len();
        self.microbatches.iter().map(|own| own.iter().map(tokens).collect()).collect()
    }
}

/// What dealing needs to know beside the batch and the job's setup.
#[derive(Clone, Copy)]
pub struct DealOptions<'a> {
    /// The length of a sequence that memory is planned for.
    pub most_inputs: usize,
    /// How many examples the batch's step has been given before.
    pub examples_before: usize,
    /// None for pairs whose reference is to be computed.
    pub references: Option<&'a References>,
}

pub fn deal(batch: &[Example], setup: &Setup, options: DealOptions) -> Result<DealtBatch> {
    let DealOptions { most_inputs, examples_before, references } = options;
    let plan = &setup.plan;
    let vocabulary = setup.model.vocabulary;
    if batch.len() > plan.batch_size() {
        return Err(Error::input(format!(
            "a batch has {} examples, and the batch size is {}. Raise {BATCH_SIZE}, or call `accumulate`",
            batch.len(),
            plan.batch_size()
        )));
    }
    let longest = batch.iter().map(Example::most_inputs).max().unwrap_or(0);
    if longest > most_inputs {
        return Err(Error::input(format!(
            "an example has {longest} inputs, and memory is planned for {most_inputs}. Raise {SEQ_LEN}"
        )));
    }
    batch.iter().try_for_each(|example| check_kind(example.is_pair(), &setup.model))?;
    let examples = batch.len();
    let placed = (examples_before..).zip(batch);
    let batch: Vec<_> = placed.filter(|(_, example)| example.trained_tokens() > 0).collect();
    let pack = |examples: &[(usize, &Example)]| {
        let mut packed = Packed::default();
        for &(index, example) in examples {
            let reference = reference_of(example, &setup.model, references)?;
            push(&mut packed, &setup.model, index, example, reference);
        }
        match packed.largest_id() {
            id if (id as usize) < vocabulary => Ok(packed),
            id => Err(Error::input(format!(
                "the token id {id} is outside the vocabulary of {vocabulary}"
            ))),
        }
    };
    let mut rest = &batch[..];
    let share = |count| {
        rest.split_off(..count)
            .expect("shares add up")
            .chunks(plan.micro_batch_size)
            .map(pack)
            .collect()
    };
    let trained_tokens = batch.iter().map(|(_, example)| example.trained_tokens() as u64).sum();
    Ok(DealtBatch {
        microbatches: plan.shares(batch.len()).into_iter().map(share).collect::<Result<_>>()?,
        tokens: batch.iter().map(|(_, example)| example.inputs().len() as u64).sum(),
        trained_tokens,
        examples,
        terms: if setup.model.objective.is_some() { batch.len() as u64 } else { trained_tokens },
    })
}

/// Refuses pairs for a model without an objective on them, and all else for a model with one.
fn check_kind(is_pair: bool, model: &Model) -> Result<()> {
    match (is_pair, &model.objective) {
        (true, None) => Err(Error::input(format!(
            "there is a preference pair among the examples, which needs {OBJECTIVE} dpo"
        ))),
        (false, Some(objective)) => Err(Error::input(format!(
            "the objective {} needs preference pairs, and an example is a single sequence",
            objective.name()
        ))),
        _ => Ok(()),
    }
}

fn reference_of(
    example: &Example,
    model: &Model,
    references: Option<&References>,
) -> Result<Option<[f64; 2]>> {
    let Some((objective, references)) = model.objective.as_ref().zip(references) else {
        return Ok(None);
    };
    if !objective.needs_reference() {
        return Ok(Some([0.0; 2]));
    }
    match references.log_probabilities.get(&example.key()) {
        Some(&reference) => Ok(Some(reference)),
        None => Err(Error::input(
            "a pair has no reference. Give it to `compute_references` before the first step",
        )),
    }
}

/// Adds the sequences of the example that has this `index` in its step.
fn push(
    packed: &mut Packed,
    model: &Model,
    index: usize,
    example: &Example,
    reference: Option<[f64; 2]>,
) {
    for (side, sequence) in example.sequences().enumerate() {
        let untrained = match sequence.targets.last() {
            // A sequence's last token predicts nothing, but it does count in a balance loss.
            Some(&last) => model.balance_loss.and(last),
            // One side of a pair may have nothing to train, and kernels take no empty sequence.
            None => Some(0),
        };
        let inputs = [sequence.inputs, untrained.as_slice()].concat();
        let targets = [sequence.targets, untrained.map(|_| None).as_slice()].concat();
        packed.push_from_row(&inputs, &targets, sequence.row_length.max(inputs.len()));
        let number = index * model.sequences_per_example() + side;
        packed.describe_last(number, reference.map(|reference| reference[side]));
    }
}
