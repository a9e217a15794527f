//! Which examples each step takes, as a pure function of where the run stands.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;

use super::examples::Examples;
use crate::checkpoint::Counters;
use crate::config::Settings;
use crate::data::{Example, Mixture};
use crate::error::Result;

/// A position counts examples from the run's start, through all its epochs.
#[derive(Clone)]
pub struct Batches {
    pub examples: Arc<Examples>,
    order: Mixture,
    batch_size: u64,
    /// The step and the position of the checkpoint that the run goes on from. The one does not follow
    /// from the other, since an earlier end of the run may have cut a batch short.
    resumed_step: u64,
    resumed_position: u64,
    /// The position at which the last epoch ends.
    end: u64,
    most_steps: u64,
}

impl Batches {
    /// Without `epochs` they go on for ever, or up to the `steps` of the settings.
    pub fn new(
        examples: Examples,
        settings: &Settings,
        epochs: Option<u64>,
        shuffle: bool,
    ) -> Self {
        Self {
            order: examples.order(shuffle.then_some(settings.seed.into())),
            batch_size: settings.batch_size as u64,
            resumed_step: 0,
            resumed_position: 0,
            end: epochs.unwrap_or(u64::MAX).saturating_mul(examples.len() as u64),
            most_steps: settings.steps.unwrap_or(u64::MAX),
            examples: Arc::new(examples),
        }
    }

    /// The same batches, for a run that goes on from a checkpoint with these counters.
    pub fn resumed_at(&self, counters: &Counters) -> Self {
        Self { resumed_step: counters.step.0, resumed_position: counters.examples, ..self.clone() }
    }

    pub fn resumed_step(&self) -> u64 {
        self.resumed_step
    }

    /// The steps of the whole run. If it has gone past what is asked for now, they are fewer than
    /// it has taken.
    pub fn steps(&self) -> u64 {
        let by_epochs = match self.end.checked_sub(self.resumed_position) {
            Some(left) => self.resumed_step.saturating_add(left.div_ceil(self.batch_size)),
            None => self.end.div_ceil(self.batch_size).min(self.resumed_step - 1),
        };
        by_epochs.min(self.most_steps)
    }

    pub fn position_after(&self, step: u64) -> u64 {
        let since_resume = (step - self.resumed_step).saturating_mul(self.batch_size);
        self.end.min(self.resumed_position.saturating_add(since_resume))
    }

    pub fn of_step(&self, step: u64) -> Result<Vec<Example>> {
        self.at(self.position_after(step - 1)..self.position_after(step))
    }

    /// The batch of step 1, wherever the run stands.
    pub fn first(&self) -> Result<Vec<Example>> {
        self.first_indices().map(|index| self.examples.get(index)).collect()
    }

    pub fn first_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.batch_size.min(self.end)).map(|position| self.order.index(position))
    }

    /// Each example that a step is still to take, once, in the order of its first use.
    pub fn indices_to_come(&self) -> impl Iterator<Item = usize> {
        let end = self.position_after(self.steps().max(self.resumed_step));
        let indices = (self.resumed_position..end).map(|position| self.order.index(position));
        indices.unique().take(self.examples.len())
    }

    fn at(&self, positions: Range<u64>) -> Result<Vec<Example>> {
        positions.map(|position| self.examples.get(self.order.index(position))).collect()
    }
}
