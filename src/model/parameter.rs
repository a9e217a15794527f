//! A parameter's shape, in files and on a device.

use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sha2::{Digest, Sha256};

use crate::autograd::Weight;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::{Axis, Kernels};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Matrix,
    Gain,
}

/// One or more named tensors, which a device holds as one matrix, one above the other.
#[derive(Clone, Debug)]
pub struct ParameterSpec {
    pub role: Role,
    pub cols: Axis,
    /// The deviation of a matrix's random start.
    pub spread: f32,
    /// A row that starts from zeros: that of the padding token.
    pub zero_row: Option<usize>,
    parts: Vec<(String, Axis)>,
}

impl ParameterSpec {
    pub fn new(role: Role, parts: &[(&str, Axis)], cols: Axis) -> Self {
        let parts = parts.iter().map(|&(name, rows)| (name.to_owned(), rows)).collect();
        Self { role, cols, spread: 0.02, zero_row: None, parts }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(name, _)| name.as_str())
    }

    /// For messages.
    pub fn name(&self) -> String {
        self.names().collect::<Vec<_>>().join(" + ")
    }

    pub fn rows(&self) -> Axis {
        self.stacked_rows().unwrap_or(0.into())
    }

    fn stacked_rows(&self) -> Option<Axis> {
        let mut axes = self.parts.iter().map(|(_, rows)| *rows);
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
        self.parts.iter().map(|(name, rows)| match self.role {
            Role::Matrix => (name.clone(), vec![rows.size(), self.cols.size()]),
            Role::Gain => (name.clone(), vec![self.cols.size()]),
        })
    }

    /// Its rows and columns on a device.
    pub fn stored_shape(&self) -> [usize; 2] {
        [if self.role == Role::Gain { 1 } else { self.rows().stored() }, self.cols.stored()]
    }

    /// How many numbers a device stores.
    pub fn stored_len(&self) -> usize {
        self.stored_shape().iter().product()
    }

    pub fn working_dtype(&self, operands: Dtype) -> Dtype {
        if self.role == Role::Gain { Dtype::F32 } else { operands }
    }

    /// The stored numbers that belong to the tensor `name`, padding included.
    pub fn stored_range(&self, name: &str) -> Range<usize> {
        let (width, mut start) = (self.cols.stored(), 0);
        for (own, rows) in &self.parts {
            let end = self.stored_len().min(start + rows.stored() * width);
            if own == name {
                return start..end;
            }
            start = end;
        }
        panic!("{name} is no part of {}", self.name())
    }

    /// Where the numbers of the tensor `name` are stored, in their order in a file.
    fn runs(&self, name: &str) -> impl Iterator<Item = Range<usize>> + use<> {
        let (cols, start) = (self.cols, self.stored_range(name).start);
        let rows = self.parts.iter().find(|(own, _)| own == name).map_or(0.into(), |part| part.1);
        let stored_rows = rows.run_starts().flat_map(move |first| first..first + rows.used());
        stored_rows.flat_map(move |row| {
            let starts = cols.run_starts().map(move |col| start + row * cols.stored() + col);
            starts.map(move |at| at..at + cols.used())
        })
    }

    /// The stored form, from each tensor's values, which `read` gives by name and count.
    pub fn assemble(
        &self,
        mut read: impl FnMut(&str, usize) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let mut stored = vec![0.0; self.stored_len()];
        for (name, rows) in &self.parts {
            let values = read(name, rows.size() * self.cols.size())?;
            for (run, values) in self.runs(name).zip(values.chunks(self.cols.used())) {
                stored[run].copy_from_slice(values);
            }
        }
        Ok(stored)
    }

    /// The tensor `name` out of the stored form.
    pub fn extract(&self, name: &str, stored: &[f32]) -> Vec<f32> {
        self.runs(name).flat_map(|run| &stored[run]).copied().collect()
    }

    pub fn random_values(&self, name: &str, count: usize, seed: u64) -> Vec<f32> {
        if self.role == Role::Gain {
            return vec![1.0; count];
        }
        let key = Sha256::new_with_prefix(seed.to_le_bytes()).chain_update(name).finalize();
        let normal = ChaCha8Rng::from_seed(key.into()).sample_iter(rand_distr::StandardNormal);
        let mut values: Vec<f32> = normal.take(count).map(|x: f32| x * self.spread).collect();
        if let Some(row) =
            self.zero_row.and_then(|row| values.chunks_mut(self.cols.size()).nth(row))
        {
            row.fill(0.0);
        }
        values
    }

    /// Zeros on a device, with room for a gradient if it is `trained`.
    pub fn allocate(&self, kernels: &mut Kernels, trained: bool) -> Weight {
        let ([rows, cols], dtype) = (self.stored_shape(), self.working_dtype(kernels.operands));
        let working = kernels.stream.zeros(dtype, rows, cols);
        let gradient = trained.then(|| kernels.stream.zeros(Dtype::F32, rows, cols));
        Weight { rows: self.rows(), cols: self.cols, working, gradient }
    }

    /// The same, holding the stored form.
    pub fn upload(&self, kernels: &mut Kernels, stored: &[f32], trained: bool) -> Result<Weight> {
        let dtype = self.working_dtype(kernels.operands);
        let too_large = |value: &&f32| dtype == Dtype::F16 && value.abs() > half::f16::MAX.to_f32();
        if let Some(value) = stored.iter().find(too_large) {
            let name = self.name();
            return Err(Error::input(format!(
                "{name} holds {value}, too large for f16. Use --precision f32"
            )));
        }
        let weight = self.allocate(kernels, trained);
        kernels.stream.upload(&weight.working, &dtype.encode(stored));
        Ok(weight)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacked_heads_go_to_a_device_and_back_with_zeros_between() {
        let parts = [("q", Axis::heads(2, 6)), ("k", Axis::heads(1, 6))];
        let spec = ParameterSpec::new(Role::Matrix, &parts, 5.into());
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
        let spec = ParameterSpec::new(Role::Matrix, &[("a", 100.into())], 100.into());
        let values = spec.random_values("a", 10_000, 1);
        assert_eq!(values, spec.random_values("a", 10_000, 1));
        assert_ne!(values, spec.random_values("b", 10_000, 1));
        assert_ne!(values, spec.random_values("a", 10_000, 2));
        let deviation = (values.iter().map(|x| x * x).sum::<f32>() / 10_000.0).sqrt();
        assert!((deviation - 0.02).abs() < 0.0005, "{deviation}");
    }
}
