//! Checks a run's final weights, and chooses a type for them that keeps what they have learnt.

use std::ops::Range;

use super::Model;
use super::hf::{ValueSink, rounded};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::setting::LR;

/// The most that rounding may add to a tensor, as a share of the length of its change. Errors that
/// are unrelated to the gradient cost about the square of this share of the gain.
const TOLERATED_ERROR: f64 = 0.1;
/// A larger weight means that training has diverged, even if the norms still give a finite loss.
const LARGEST_WEIGHT: f32 = 1e9;

/// Reads a range of the values that a tensor had before training.
type ReadStart<'a> = Box<dyn Fn(&str, Range<usize>) -> Result<Vec<f32>> + 'a>;

impl Model {
    /// Chooses the type of what is trained. An adapter is small, and always takes f32.
    pub(crate) fn result_dtype_choice(&self) -> DtypeChoice<'_> {
        match self.stored_weights().filter(|_| self.adapter.is_none()) {
            Some(start) => {
                DtypeChoice::against(start.dtype(), |name, at| start.read_part(name, at))
            }
            None => DtypeChoice::given(Dtype::F32),
        }
    }
}

/// Watches a result's tensors pass, and settles on the type of the weights that training started
/// from if rounding to it keeps the change of every tensor, or else on f32. f16 is not tried for a
/// bf16 model, because tools compute in a model's type and such models overflow f16.
pub struct DtypeChoice<'a> {
    dtype: Dtype,
    /// None once the type is settled.
    read_start: Option<ReadStart<'a>>,
    tensor: TensorSums,
}

/// Sums over the values of one tensor so far.
#[derive(Default)]
struct TensorSums {
    count: usize,
    squared_change: f64,
    squared_error: f64,
}

impl<'a> DtypeChoice<'a> {
    /// A type that stays, whatever it is shown.
    pub fn given(dtype: Dtype) -> Self {
        Self { dtype, read_start: None, tensor: TensorSums::default() }
    }

    /// Tries `dtype`, for tensors that started from the values that `read_start` gives.
    pub fn against(
        dtype: Dtype,
        read_start: impl Fn(&str, Range<usize>) -> Result<Vec<f32>> + 'a,
    ) -> Self {
        let read_start = (dtype != Dtype::F32).then(|| Box::new(read_start) as ReadStart);
        Self { read_start, ..Self::given(dtype) }
    }

    /// The type for all that it has seen.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Takes the next values of the tensor `name`.
    pub fn see(&mut self, name: &str, values: &[f32]) {
        let Some(read_start) = &self.read_start else { return };
        let sums = &mut self.tensor;
        // The base model's files may have gone, which is no reason to fail a save.
        let Ok(before) = read_start(name, sums.count..sums.count + values.len()) else {
            return self.settle_on_f32();
        };
        sums.count += values.len();
        for (&before, &after) in before.iter().zip(values) {
            sums.squared_change += f64::from(after - before).powi(2);
            sums.squared_error += f64::from(rounded(self.dtype, after) - after).powi(2);
        }
        // At once, since a value that overflows the type cannot be written in it.
        if !sums.squared_error.is_finite() {
            self.settle_on_f32();
        }
    }

    /// Judges the tensor whose values it has seen since the last call.
    pub fn end_tensor(&mut self) {
        let TensorSums { squared_change, squared_error, .. } = std::mem::take(&mut self.tensor);
        if squared_error.sqrt() > TOLERATED_ERROR * squared_change.sqrt() {
            self.settle_on_f32();
        }
    }

    /// Has `write` store the tensors of `fetch` in the right type, whole or not at all.
    ///
    /// They are judged as they are written, so a type that holds costs no pass of its own. One that
    /// does not mostly fails at the first norm's gains, and `write` then starts again in f32.
    pub fn write(
        mut self,
        mut fetch: impl FnMut(&str, ValueSink) -> Result<()>,
        mut write: impl FnMut(Dtype, &mut dyn FnMut(&str, ValueSink) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let tried = self.dtype;
        let require_unchanged = |dtype: Dtype| {
            if dtype == tried { Ok(()) } else { Err(Error::other("the result needs f32")) }
        };
        let written = write(tried, &mut |name, sink| {
            fetch(name, &mut |values| {
                self.see(name, values);
                require_unchanged(self.dtype).and_then(|()| sink(values))
            })?;
            self.end_tensor();
            require_unchanged(self.dtype)
        });
        if self.dtype == tried { written } else { write(self.dtype, &mut fetch) }
    }

    fn settle_on_f32(&mut self) {
        *self = Self::given(Dtype::F32);
    }
}

/// Refuses values of a result's tensor that show that training has diverged.
pub fn refuse_diverged(name: &str, values: &[f32]) -> Result<()> {
    match values.iter().find(|value| value.abs() > LARGEST_WEIGHT) {
        None => Ok(()),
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
            let after: Vec<_> = before.iter().enumerate().map(moved).collect();
            let mut choice = DtypeChoice::against(dtype, |_, at| Ok(before[at].to_vec()));
            after.chunks(100).for_each(|values| choice.see("w", values));
            choice.end_tensor();
            choice.dtype() == dtype
        };
        assert_eq!(
            [0.0, 1e-4, 1e-2, 0.1].map(|step| keeps(Dtype::Bf16, step)),
            [true, false, false, true]
        );
        assert_eq!([1e-2, 1e6].map(|step| keeps(Dtype::F16, step)), [true, false]);
    }

    #[test]
    fn a_type_that_holds_takes_one_pass_and_one_that_fails_is_left_at_once() {
        // The type and the tensor of each write, if the second of three moves from 1 to `value`.
        let writes = |value: f32| {
            let mut writes = Vec::new();
            let choice = DtypeChoice::against(Dtype::F16, |_, at| Ok(vec![1.0; at.len()]));
            let fetch =
                |name: &str, sink: ValueSink| sink(&[if name == "b" { value } else { 2.0 }]);
            let written = choice.write(fetch, |dtype, fetch| {
                ["a", "b", "c"].into_iter().try_for_each(|name| {
                    fetch(name, &mut |_| {
                        writes.push(format!("{} {name}", dtype.name()));
                        Ok(())
                    })
                })
            });
            written.map(|()| writes).unwrap()
        };
        assert_eq!(writes(3.0), ["f16 a", "f16 b", "f16 c"]);
        assert_eq!(writes(1.0001), ["f16 a", "f16 b", "f32 a", "f32 b", "f32 c"]);
        assert_eq!(writes(1e6), ["f16 a", "f32 a", "f32 b", "f32 c"]);
    }
}
