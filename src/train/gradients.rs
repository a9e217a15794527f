//! A step's gradients, as a hook sees them.

use super::commit::StepTotals;
use super::worker_group::WorkerGroup;
use crate::checkpoint::{Quantity, TrainedState};
use crate::error::{Error, Result};
use crate::ids::Step;
use crate::model::{Model, RANGE_LEN};
use crate::worker::Command;

/// The gradients of the mean loss over a step's whole batch: summed over microbatches, replicas and
/// tied copies, unscaled, and not yet clipped. They look the same under every layout.
pub struct Gradients<'a> {
    pub(super) workers: &'a mut WorkerGroup,
    pub(super) model: &'a Model,
    pub(super) totals: &'a mut StepTotals,
    /// What turns the gradients that the workers hold into true ones.
    pub(super) unscale: f32,
}

impl Gradients<'_> {
    /// The step that they belong to.
    pub fn step(&self) -> Step {
        self.totals.step
    }

    /// The norm of all of them together.
    pub fn norm(&self) -> f64 {
        self.totals.attempt.squared_norm.sqrt()
    }

    /// Fetches the gradient of one tensor, row by row. None if no replica used it.
    pub fn read(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        let parameter = self.model.find(name)?;
        if !self.totals.attempt.used.contains(&parameter) {
            return Ok(None);
        }
        let mut state =
            TrainedState { source: &mut *self.workers, has_moments: false, range_len: RANGE_LEN };
        let scaled = state.read_whole(self.model, Quantity::Gradient, name)?;
        Ok(Some(scaled.into_iter().map(|value| value * self.unscale).collect()))
    }

    /// Multiplies the gradients of some tensors. The norm, and so clipping, follow.
    pub fn rescale<'n>(&mut self, factors: impl IntoIterator<Item = (&'n str, f32)>) -> Result<()> {
        let mut commands = Vec::new();
        for (name, factor) in factors {
            if !factor.is_finite() {
                return Err(Error::input(format!(
                    "the gradient of {name} cannot be multiplied by {factor}"
                )));
            }
            let parameter = self.model.find(name)?;
            commands.push(Command::Rescale(
                parameter,
                self.model.spec(parameter).stored_range(name),
                factor,
            ));
        }
        for command in commands.into_iter().chain([Command::ReportNorm(self.unscale)]) {
            self.workers.broadcast(command)?;
        }
        let reports = self.workers.collect_reports()?;
        self.totals.attempt.squared_norm = reports.iter().map(|report| report.squared_norm).sum();
        self.totals.attempt.overflowed |= reports.iter().any(|report| report.overflowed);
        Ok(())
    }
}
