//! A parameter's shape, in files and on a device.

use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sha2::{Digest, Sha256};

use crate::autograd::{Parameter, Weight};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Magnitude, Scale};
use crate::kernels::{Axis, Kernels, Site, suitable_exponent};
use crate::setting::PRECISION;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Matrix,
    /// A vector that starts from ones.
    Gain,
    /// A vector that starts from zeros.
    Bias,
}

/// One or more named tensors, which a device holds as one matrix, one above the other, or
/// as one vector, end to end.
#[derive(Clone, Debug)]
pub struct ParameterSpec {
    pub role: Role,
    /// The number of columns, which is 1 for a vector.
    pub cols: Axis,
    pub frozen: bool,
    /// Whether files hold a matrix as `[cols, rows]`, as GPT-2's do.
    pub transposed: bool,
    /// The standard deviation of a matrix's random initial values.
    pub init_std: f32,
    /// A row that starts from zeros: that of the padding token.
    pub zero_row: Option<usize>,
    parts: Vec<StackedTensor>,
}

/// One of the named tensors that make up a parameter.
#[derive(Clone, Debug)]
struct StackedTensor {
    name: String,
    rows: Axis,
}

impl ParameterSpec {
    pub fn new(role: Role, parts: Vec<(String, Axis)>, cols: Axis) -> Self {
        let parts = parts.into_iter().map(|(name, rows)| StackedTensor { name, rows }).collect();
        Self { role, cols, frozen: false, transposed: false, init_std: 0.02, zero_row: None, parts }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| part.name.as_str())
    }

    /// The names of its tensors in one string, for messages.
    pub fn name(&self) -> String {
        self.names().collect::<Vec<_>>().join(" + ")
    }

    pub fn rows(&self) -> Axis {
        self.stacked_rows().unwrap_or(0.into())
    }

    fn stacked_rows(&self) -> Option<Axis> {
        let mut axes = self.parts.iter().map(|part| part.rows);
        let first = axes.next()?;
        axes.try_fold(first, Axis::then)
    }

    pub fn check(&self) -> Result<()> {
        match self.rows().size() * self.cols.size() {
            0 => Err(Error::input(format!(
                "the parameter {} is empty, or stacks parts that are neither equal nor heads of \
                 one size",
                self.name()
            ))),
            _ => Ok(()),
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        self.parts.iter().map(|StackedTensor { name, rows }| match self.role {
            Role::Matrix if self.transposed => (name.clone(), vec![self.cols.size(), rows.size()]),
            Role::Matrix => (name.clone(), vec![rows.size(), self.cols.size()]),
            Role::Gain | Role::Bias => (name.clone(), vec![rows.size()]),
        })
    }

    /// Its rows and columns on a device.
    pub fn stored_shape(&self) -> [usize; 2] {
        match self.role {
            Role::Matrix => [self.rows().stored(), self.cols.stored()],
            Role::Gain | Role::Bias => [1, self.rows().stored()],
        }
    }

    /// How many numbers a device stores for each row.
    fn stride(&self) -> usize {
        if self.role == Role::Matrix { self.cols.stored() } else { 1 }
    }

    /// How many numbers a device stores.
    pub fn stored_len(&self) -> usize {
        self.stored_shape().iter().product()
    }

    pub fn working_dtype(&self, operands: Dtype) -> Dtype {
        if self.role == Role::Matrix { operands } else { Dtype::F32 }
    }

    /// The stored numbers that belong to the tensor `name`, padding included.
    pub fn stored_range(&self, name: &str) -> Range<usize> {
        let width = self.stride();
        let mut start = 0;
        for StackedTensor { name: own, rows } in &self.parts {
            let end = start + rows.stored() * width;
            if own == name {
                return start..end;
            }
            start = end;
        }
        panic!("{name} is no part of {}", self.name())
    }

    /// Where the numbers of the tensor `name` are stored, row by row.
    fn runs(&self, name: &str) -> impl Iterator<Item = Range<usize>> + use<> {
        let cols = self.cols;
        let stride = self.stride();
        let start = self.stored_range(name).start;
        let rows =
            self.parts.iter().find(|part| part.name == name).map_or(0.into(), |part| part.rows);
        let stored_rows = rows.run_starts().flat_map(move |first| first..first + rows.used());
        stored_rows.flat_map(move |row| {
            let starts = cols.run_starts().map(move |col| start + row * stride + col);
            starts.map(move |at| at..at + cols.used())
        })
    }

    /// Builds the values that a device stores, padding included. `read` is given each tensor's name
    /// and size, and returns its values.
    pub fn assemble(
        &self,
        mut read: impl FnMut(&str, usize) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let mut stored = vec![0.0; self.stored_len()];
        for StackedTensor { name, rows } in &self.parts {
            let values = read(name, rows.size() * self.cols.size())?;
            let values =
                if self.transposed { transpose(&values, self.cols.size()) } else { values };
            for (run, values) in self.runs(name).zip(values.chunks(self.cols.used())) {
                stored[run].copy_from_slice(values);
            }
        }
        Ok(stored)
    }

    /// Takes the tensor `name` out of the values that a device stores.
    pub fn extract(&self, name: &str, stored: &[f32]) -> Vec<f32> {
        let values: Vec<_> = self.runs(name).flat_map(|run| &stored[run]).copied().collect();
        if self.transposed { transpose(&values, values.len() / self.cols.size()) } else { values }
    }

    pub fn random_values(&self, name: &str, count: usize, seed: u64) -> Vec<f32> {
        if self.role != Role::Matrix || self.init_std == 0.0 {
            return vec![f32::from(self.role == Role::Gain); count];
        }
        let key = Sha256::new_with_prefix(seed.to_le_bytes()).chain_update(name).finalize();
        let normal = ChaCha8Rng::from_seed(key.into()).sample_iter(rand_distr::StandardNormal);
        let mut values: Vec<f32> = normal.take(count).map(|x: f32| x * self.init_std).collect();
        if let Some(row) =
            self.zero_row.and_then(|row| values.chunks_mut(self.cols.size()).nth(row))
        {
            row.fill(0.0);
        }
        values
    }

    /// Allocates the parameter on a device, filled with zeros. It gets a gradient if the job
    /// `trains` and it is not frozen.
    pub fn allocate(&self, kernels: &mut Kernels, trains: bool) -> Weight {
        let [rows, cols] = self.stored_shape();
        let dtype = self.working_dtype(kernels.operands);
        let working = kernels.stream.zeros(dtype, rows, cols);
        let gradient =
            (trains && !self.frozen).then(|| kernels.stream.zeros(Dtype::F32, rows, cols));
        let [rows, cols] = if self.role == Role::Matrix {
            [self.rows(), self.cols]
        } else {
            [1.into(), self.rows()]
        };
        Weight { rows, cols, working, gradient }
    }

    /// Allocates the parameter and fills it with `stored`. In f16, a trained weight takes the job's
    /// scale for `parameter`, which follows the weight as it changes. Any other weight takes the
    /// scale that suits its values.
    pub fn upload(
        &self,
        kernels: &mut Kernels,
        parameter: Parameter,
        stored: &[f32],
        trains: bool,
    ) -> Result<Weight> {
        let mut weight = self.allocate(kernels, trains);
        if weight.working.dtype() != Dtype::F16 {
            kernels.stream.upload(&weight.working, bytemuck::cast_slice(stored));
            return Ok(weight);
        }
        let site = Site::Weight(parameter.0);
        let fitting = self.fitting_scale(site, stored)?;
        let scale = if weight.gradient.is_some() { kernels.sites.scale_of(site) } else { fitting };
        weight.working = weight.working.with_scale(scale);
        kernels.stream.upload(&weight.working, &scale.encode(stored));
        Ok(weight)
    }

    fn fitting_scale(&self, site: Site, values: &[f32]) -> Result<Scale> {
        // The bits of non-negative floats are ordered as the numbers are, and unlike `f32::max`
        // they do not pass over a NaN.
        let bits = values.iter().map(|value| value.abs().to_bits());
        let largest = f32::from_bits(bits.max().unwrap_or(0));
        let exponent = site.bounded(suitable_exponent(0, Magnitude::of(largest).exponent()));
        let scale = Scale::power_of_two(exponent);
        if Magnitude::of(largest * scale.factor()).overflows() {
            Err(Error::input(format!(
                "{} holds {largest:e}, too large for f16 under any scale. The model has diverged, or \
                 needs {PRECISION} f32",
                self.name()
            )))
        } else {
            Ok(scale)
        }
    }
}

/// Transposes a row-major matrix that has `rows` rows.
pub fn transpose(values: &[f32], rows: usize) -> Vec<f32> {
    let cols = values.len() / rows;
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols).copied()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacked_heads_go_to_a_device_and_back_with_zeros_between() {
        let parts = vec![("q".into(), Axis::heads(2, 6)), ("k".into(), Axis::heads(1, 6))];
        let spec = ParameterSpec::new(Role::Matrix, parts, 5.into());
        let values = |name: &str, count| spec.random_values(name, count, 7);
        let stored = spec.assemble(|name, count| Ok(values(name, count))).unwrap();
        assert_eq!(spec.stored_shape(), [24, 8]);
        assert_eq!(stored.iter().filter(|&&value| value != 0.0).count(), 18 * 5);
        // The second half of the first head starts at the second quad of rows.
        assert_eq!(stored[4 * 8..][..5], values("q", 60)[3 * 5..][..5]);
        assert_eq!(spec.extract("q", &stored), values("q", 60));
        assert_eq!(spec.extract("k", &stored), values("k", 30));
    }

    #[test]
    fn random_values_depend_on_the_seed_and_the_name() {
        let spec = ParameterSpec::new(Role::Matrix, vec![("a".into(), 100.into())], 100.into());
        let values = spec.random_values("a", 10_000, 1);
        assert_eq!(values, spec.random_values("a", 10_000, 1));
        assert_ne!(values, spec.random_values("b", 10_000, 1));
        assert_ne!(values, spec.random_values("a", 10_000, 2));
        let deviation = (values.iter().map(|x| x * x).sum::<f32>() / 10_000.0).sqrt();
        assert!((deviation - 0.02).abs() < 0.0005, "{deviation}");
    }
}
