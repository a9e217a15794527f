//! Scores a microbatch's preference pairs, between the head's F and its I.
//!
//! A completion's gradient depends on how the whole pair has fared. So F computes each token's loss,
//! a task reads those back and applies the objective, and I weights each completion by its slope.

use std::sync::{Arc, OnceLock};

use super::context::WorkerContext;
use super::mailbox::Incoming;
use super::protocol::PairScore;
use crate::error::{Error, Result};
use crate::gpu::Tensor;
use crate::kernels::{Packed, losses_of_examples};
use crate::model::{Completion, Objective};

/// The scores of a microbatch, on their way from the device.
pub(super) struct PendingScores(Arc<OnceLock<Vec<PairScore>>>);

impl PendingScores {
    /// Starts to read back the head's `stats` on `packed`.
    pub fn start(context: &mut WorkerContext, packed: Arc<Packed>, stats: Tensor) -> Self {
        let objective = context.assignment.setup.model.objective.clone();
        let objective = objective.expect("only a model with an objective scores pairs");
        let download = context.kernels.stream.download(&[stats]);
        let scores = Arc::new(OnceLock::new());
        let pending = Self(scores.clone());
        context.spawner.spawn(async move {
            let losses = losses_of_examples(&download.await?, &packed);
            let pairs = (0..losses.len()).step_by(2);
            let all = pairs.map(|chosen| score(&*objective, &packed, &losses, chosen));
            _ = scores.set(all.collect::<Result<_>>()?);
            Ok(Some(Incoming::PairsScored))
        });
        pending
    }

    /// None until they have arrived.
    pub fn get(&self) -> Option<&[PairScore]> {
        self.0.get().map(Vec::as_slice)
    }
}

/// Scores the pair that the examples `chosen` and `chosen + 1` make.
fn score(
    objective: &dyn Objective,
    packed: &Packed,
    losses: &[f64],
    chosen: usize,
) -> Result<PairScore> {
    let sides = [chosen, chosen + 1];
    let log_probabilities = sides.map(|side| -losses[side]);
    let mut score = PairScore { number: packed.numbers()[chosen], log_probabilities, loss: None };
    if packed.references().is_empty() {
        return Ok(score);
    }
    let [chosen, rejected] = sides.map(|side| {
        Completion::new(-losses[side], packed.references()[side], packed.trained_tokens_of(side))
    });
    let loss = objective.loss(chosen, rejected);
    // Log-probabilities that are not finite are an overflow, which the coordinator deals with.
    let are_finite = |numbers: &[f64]| numbers.iter().all(|number| number.is_finite());
    if are_finite(&log_probabilities) && !are_finite(&[&[loss.loss][..], &loss.slopes].concat()) {
        return Err(Error::input(format!(
            "the objective {} gave {loss:?} for {chosen:?} against {rejected:?}",
            objective.name()
        )));
    }
    score.loss = Some(loss);
    Ok(score)
}

/// For each example of the scored microbatch, what the summed loss gains from its cross-entropy.
pub(super) fn example_weights(scores: &[PairScore]) -> Vec<f32> {
    let slopes = scores.iter().flat_map(|score| score.loss.expect("pairs in training").slopes);
    slopes.map(|slope| -slope as f32).collect()
}
