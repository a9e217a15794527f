//! Cuts a batch into each replica's microbatches.

use std::sync::Arc;

use crate::data::Example;
use crate::error::{Error, Result};
use crate::kernels::Packed;
use crate::setting::{BATCH_SIZE, SEQ_LEN};
use crate::worker::Setup;

/// A batch, cut into each replica's microbatches.
#[derive(Clone)]
pub struct DealtBatch {
    pub microbatches: Vec<Arc<[Packed]>>,
    pub tokens: u64,
    pub trained_tokens: u64,
}

impl DealtBatch {
    /// For each replica, the tokens in each of its microbatches.
    pub fn microbatch_tokens(&self) -> Vec<Vec<usize>> {
        let tokens = |microbatch: &Packed| microbatch.ids().len();
        self.microbatches.iter().map(|own| own.iter().map(tokens).collect()).collect()
    }
}

/// `most_inputs` is the length of an example that memory is planned for.
pub fn deal(batch: &[Example], setup: &Setup, most_inputs: usize) -> Result<DealtBatch> {
    let plan = &setup.plan;
    let vocabulary = setup.model.vocabulary;
    if batch.len() > plan.batch_size() {
        return Err(Error::input(format!(
            "a batch has {} examples, and the batch size is {}. Raise {BATCH_SIZE}, or call `accumulate`",
            batch.len(),
            plan.batch_size()
        )));
    }
    let longest = batch.iter().map(|example| example.inputs().len()).max().unwrap_or(0);
    if longest > most_inputs {
        return Err(Error::input(format!(
            "an example has {longest} inputs, and memory is planned for {most_inputs}. Raise {SEQ_LEN}"
        )));
    }
    let batch: Vec<_> = batch.iter().filter(|example| example.trained_tokens() > 0).collect();
    let pack = |examples: &[&Example]| {
        let mut packed = Packed::default();
        for example in examples {
            // An example's last token predicts nothing, but it does count in a balance loss.
            let last = setup.model.balance_loss.and(example.targets().last().copied().flatten());
            let inputs = [example.inputs(), last.as_slice()].concat();
            let targets = [example.targets(), last.map(|_| None).as_slice()].concat();
            packed.push_from_row(&inputs, &targets, example.row_length);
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
    Ok(DealtBatch {
        microbatches: plan.shares(batch.len()).into_iter().map(share).collect::<Result<_>>()?,
        tokens: batch.iter().map(|example| example.inputs().len() as u64).sum(),
        trained_tokens: batch.iter().map(|example| example.trained_tokens() as u64).sum(),
    })
}
