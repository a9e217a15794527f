//! The examples of a run, as a pure function of where it stands.

use std::ops::Range;

use super::JobSettings;
use crate::checkpoint::Counters;
use crate::data::{Dataset, Example, ExampleOrder};
use crate::error::Result;

pub struct Batches {
    pub data: Dataset,
    order: ExampleOrder,
    size: u64,
    /// The steps and examples of the checkpoint that it goes on from. An earlier end may have cut a batch short.
    done: (u64, u64),
    /// Where the epochs end, counted in examples.
    end: u64,
    most_steps: u64,
}

impl Batches {
    pub fn new(data: Dataset, settings: &JobSettings) -> Self {
        let JobSettings { epochs, no_shuffle, training, .. } = settings;
        let epochs = epochs.unwrap_or(if training.steps.is_some() { u64::MAX } else { 1 });
        Self {
            order: ExampleOrder::new(data.len(), (!no_shuffle).then_some(training.seed.into())),
            size: training.batch_size as u64,
            done: (0, 0),
            end: epochs.saturating_mul(data.len() as u64),
            most_steps: training.steps.unwrap_or(u64::MAX),
            data,
        }
    }

    pub fn resume(&mut self, counters: &Counters) {
        self.done = (counters.step.0, counters.examples);
    }

    pub fn first_step(&self) -> u64 {
        self.done.0 + 1
    }

    /// Of the whole run. Fewer than are done already, if it has gone past what is asked for now.
    pub fn steps(&self) -> u64 {
        let by_epochs = match self.end.checked_sub(self.done.1) {
            Some(left) => self.done.0.saturating_add(left.div_ceil(self.size)),
            None => self.end.div_ceil(self.size).min(self.done.0 - 1),
        };
        by_epochs.min(self.most_steps)
    }

    pub fn position_after(&self, step: u64) -> u64 {
        self.end.min(self.done.1.saturating_add((step - self.done.0).saturating_mul(self.size)))
    }

    pub fn of_step(&self, step: u64) -> Result<Vec<Example>> {
        self.at(self.position_after(step - 1)..self.position_after(step))
    }

    /// That of step 1, wherever the run stands.
    pub fn first(&self) -> Result<Vec<Example>> {
        self.at(0..self.size.min(self.end))
    }

    fn at(&self, positions: Range<u64>) -> Result<Vec<Example>> {
        positions.map(|position| self.data.example(self.order.index(position))).collect()
    }
}
