//! The examples of a run, as a pure function of the step.

use super::JobSettings;
use crate::data::{Dataset, Example, Order};
use crate::error::Result;

pub struct Batches {
    pub data: Dataset,
    order: Order,
    size: u64,
    /// Over all epochs.
    examples: u64,
}

impl Batches {
    pub fn new(
        data: Dataset,
        JobSettings { epochs, no_shuffle, training, .. }: &JobSettings,
    ) -> Self {
        let (size, epoch) = (training.batch_size as u64, data.len() as u64);
        let ends = [
            training.steps.map(|steps| steps.saturating_mul(size)),
            epochs.map(|epochs| epochs.saturating_mul(epoch)),
        ];
        let order = Order::new(data.len(), (!no_shuffle).then_some(training.seed.into()));
        Self { data, order, size, examples: ends.into_iter().flatten().min().unwrap_or(epoch) }
    }

    pub fn steps(&self) -> u64 {
        self.examples.div_ceil(self.size)
    }

    pub fn of_step(&self, step: u64) -> Result<Vec<Example>> {
        let positions = (step - 1) * self.size..self.examples.min(step.saturating_mul(self.size));
        positions.map(|position| self.data.example(self.order.index(position))).collect()
    }
}
