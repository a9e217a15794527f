//! Checks a run's final weights, and chooses a type for them that keeps what they have learnt.

use super::Model;
use super::hf::{StoredWeights, rounded};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::setting::LR;

/// The most that rounding may add to a tensor, as a share of the length of its change. Errors that
/// are unrelated to the gradient cost about the square of this share of the gain.
const TOLERATED_ERROR: f64 = 0.1;
/// A larger weight means that training has diverged, even if the norms still give a finite loss.
const LARGEST_WEIGHT: f32 = 1e9;

impl Model {
    /// The type for the tensors that `fetch` gives: that of the weights that training started from
    /// if it keeps the change of each, or else f32. An adapter is small, and always takes f32.
    pub(crate) fn result_dtype(
        &self,
        fetch: impl FnMut(&str) -> Result<Vec<f32>>,
    ) -> Result<Dtype> {
        match self.stored_weights().filter(|_| self.adapter.is_none()) {
            Some(start) => dtype_that_keeps_changes(start, self.tensors(), fetch),
            None => Ok(Dtype::F32),
        }
    }
}

/// Returns the type of `start` if rounding to it keeps the change of every tensor, or else f32. f16
/// is not tried for a bf16 model, because tools compute in a model's type and such models overflow
/// f16.
pub(super) fn dtype_that_keeps_changes(
    start: &StoredWeights,
    mut tensors: Vec<(String, Vec<usize>)>,
    mut fetch: impl FnMut(&str) -> Result<Vec<f32>>,
) -> Result<Dtype> {
    let dtype = start.dtype();
    if dtype == Dtype::F32 {
        return Ok(dtype);
    }
    // Small tensors are tried first: the norms' gains are the cheapest to fetch, and the likeliest
    // to fail.
    tensors.sort_by_key(|(_, shape)| shape.iter().product::<usize>());
    for (name, _) in tensors {
        // The base model's files may have gone, which is no reason to fail a save.
        let Ok(before) = start.read(&name) else { return Ok(Dtype::F32) };
        if !keeps_change(dtype, &before, &fetch(&name)?) {
            return Ok(Dtype::F32);
        }
    }
    Ok(dtype)
}

fn keeps_change(dtype: Dtype, before: &[f32], after: &[f32]) -> bool {
    let mut change = 0.0;
    let mut error = 0.0;
    for (&before, &after) in before.iter().zip(after) {
        change += f64::from(after - before).powi(2);
        error += f64::from(rounded(dtype, after) - after).powi(2);
    }
    error.sqrt() <= TOLERATED_ERROR * change.sqrt()
}

/// Passes on a tensor of a result, unless it shows that training has diverged.
pub fn refuse_diverged(name: &str, values: Vec<f32>) -> Result<Vec<f32>> {
    match values.iter().find(|value| value.abs() > LARGEST_WEIGHT) {
        None => Ok(values),
        Some(value) => Err(Error::diverged(format!(
            "training has diverged: {name} holds {value:e}, so no result is written. Lower {LR}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_kept_only_for_changes_far_above_its_spacing() {
        let before: Vec<_> =
            (0..999).map(|at| rounded(Dtype::Bf16, 1.0 + at as f32 / 999.0)).collect();
        let keeps = |dtype, step: f32| {
            let moved = |(at, value): (usize, &f32)| value + step * (at as f32).sin();
            keeps_change(dtype, &before, &before.iter().enumerate().map(moved).collect::<Vec<_>>())
        };
        assert_eq!(
            [0.0, 1e-4, 1e-2, 0.1].map(|step| keeps(Dtype::Bf16, step)),
            [true, false, false, true]
        );
        assert_eq!([1e-2, 1e6].map(|step| keeps(Dtype::F16, step)), [true, false]);
    }
}
