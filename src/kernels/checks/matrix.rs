//! Plain f64 matrices, and inputs, to check kernels against.

use std::ops::{Index, IndexMut, Range};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::error::{Error, Result};
use crate::gpu::{Dtype, QUAD, Tensor};
use crate::kernels::{Kernels, Packed};

pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::other(otherwise())) }
}

/// Whether any flag has been raised since the last call.
pub fn take_overflow(kernels: &mut Kernels) -> Result<bool> {
    Ok(!pollster::block_on(kernels.stream.take_flags().magnitudes())?.is_empty())
}

/// Examples of random ids, with about a quarter of the targets masked.
pub fn packed(lengths: &[usize], vocabulary: u32, seed: u64) -> Packed {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut packed = Packed::default();
    for &length in lengths {
        let ids: Vec<_> = (0..length).map(|_| random.random_range(0..vocabulary)).collect();
        let mut target = || random.random_bool(0.75).then(|| random.random_range(0..vocabulary));
        packed.push(&ids, &(0..length).map(|_| target()).collect::<Vec<_>>());
    }
    packed
}

/// The dot product of two slices of equal length.
///
/// This and [`add_scaled`] are the inner loops of the CPU versions. They count by hand, because in
/// the unoptimised builds that tests use, an iterator is several times slower.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    let mut sum = 0.0;
    let mut index = 0;
    while index < a.len() {
        sum += a[index] * b[index];
        index += 1;
    }
    sum
}

/// Adds `factor` times `x` to `sum`.
pub fn add_scaled(sum: &mut [f64], factor: f64, x: &[f64]) {
    let mut index = 0;
    while index < x.len() {
        sum[index] += factor * x[index];
        index += 1;
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn from_fn(rows: usize, cols: usize, mut value: impl FnMut(usize, usize) -> f64) -> Self {
        let mut values = Vec::with_capacity(rows * cols);
        for row in 0..rows {
            for col in 0..cols {
                values.push(value(row, col));
            }
        }
        Self { rows, cols, values }
    }

    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { rows, cols, values: vec![0.0; rows * cols] }
    }

    /// Numbers in [-1, 1] that f16 holds exactly, so one reference serves both precisions.
    pub fn random(rows: usize, cols: usize, seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        Self::from_fn(rows, cols, |_, _| {
            f64::from(random.random_range(0..=2048_u32)) / 1024.0 - 1.0
        })
    }

    /// Random numbers, with each row padded with zeros to whole quads.
    pub fn padded(rows: usize, cols: usize, seed: u64) -> Self {
        Self::random(rows, cols, seed).widened_to(cols.next_multiple_of(QUAD))
    }

    pub fn widened_to(&self, cols: usize) -> Self {
        Self::from_fn(self.rows, cols, |row, col| self.row(row).get(col).copied().unwrap_or(0.0))
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub fn columns(&self, cols: &Range<usize>) -> Self {
        Self::from_fn(self.rows, cols.len(), |row, col| self[(row, cols.start + col)])
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn(self.cols, self.rows, |row, col| self[(col, row)])
    }

    pub fn times(&self, factor: f64) -> Self {
        Self::from_fn(self.rows, self.cols, |row, col| self[(row, col)] * factor)
    }

    pub fn plus(&self, other: &Self) -> Self {
        Self::from_fn(self.rows, self.cols, |row, col| self[(row, col)] + other[(row, col)])
    }

    pub fn product(&self, other: &Self) -> Self {
        let mut product = Self::zeros(self.rows, other.cols);
        for row in 0..self.rows {
            let sums = product.row_mut(row);
            for (term, &factor) in self.row(row).iter().enumerate() {
                add_scaled(sums, factor, other.row(term));
            }
        }
        product
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.values.iter().map(|&value| value as f32).collect()
    }

    /// Uploads it in the precision of matrix operands.
    pub fn operand(&self, kernels: &mut Kernels) -> Tensor {
        let dtype = kernels.operands;
        kernels.stream.tensor_from(dtype, self.cols, &self.to_f32())
    }

    /// Uploads it in f32.
    pub fn wide(&self, kernels: &mut Kernels) -> Tensor {
        kernels.stream.tensor_from(Dtype::F32, self.cols, &self.to_f32())
    }

    pub fn read(kernels: &mut Kernels, tensor: &Tensor) -> Result<Self> {
        let values = kernels.stream.read(tensor)?.into_iter().map(f64::from).collect();
        Ok(Self { rows: tensor.rows(), cols: tensor.cols(), values })
    }

    /// Fails unless `tensor` holds this matrix. `what` names the tensor in the error.
    pub fn compare(&self, kernels: &mut Kernels, what: &str, tensor: &Tensor) -> Result<()> {
        let found = Self::read(kernels, tensor)?;
        self.compare_with(kernels, what, &found)
    }

    /// Fails unless every number agrees, to within a few roundings of the largest in its row, and
    /// no overflow was reported.
    pub fn compare_with(&self, kernels: &mut Kernels, what: &str, found: &Self) -> Result<()> {
        let shape = [self.rows, self.cols];
        assert_eq!(shape, [found.rows, found.cols]);
        let tolerance = if kernels.operands == Dtype::F16 { 4e-3 } else { 5e-5 };
        let typical = self.values.iter().map(|x| x.abs()).sum::<f64>() / self.values.len() as f64;
        for row in 0..self.rows {
            let size = self.row(row).iter().fold(typical, |size, x| size.max(x.abs()));
            for (col, (found, right)) in found.row(row).iter().zip(self.row(row)).enumerate() {
                require((found - right).abs() <= tolerance * size, || {
                    format!("{what} {shape:?} holds {found:.6e} at [{row}, {col}], not {right:.6e}")
                })?;
            }
        }
        require(!take_overflow(kernels)?, || format!("{what} was reported to overflow"))
    }
}

/// By central differences, the gradient of `sum(forward(x) * dy)`, where rows do not interact.
pub fn numeric_gradient(x: &Matrix, dy: &Matrix, forward: impl Fn(&Matrix) -> Matrix) -> Matrix {
    const STEP: f64 = 1e-5;
    let mut gradient = Matrix::zeros(x.rows, x.cols);
    for col in 0..x.cols {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut moved = x.clone();
            for row in 0..x.rows {
                moved[(row, col)] += step;
            }
            forward(&moved)
        });
        for row in 0..x.rows {
            let change = dot(above.row(row), dy.row(row)) - dot(below.row(row), dy.row(row));
            gradient[(row, col)] = change / (2.0 * STEP);
        }
    }
    gradient
}

impl Index<(usize, usize)> for Matrix {
    type Output = f64;

    fn index(&self, (row, col): (usize, usize)) -> &f64 {
        &self.values[row * self.cols + col]
    }
}

impl IndexMut<(usize, usize)> for Matrix {
    fn index_mut(&mut self, (row, col): (usize, usize)) -> &mut f64 {
        &mut self.values[row * self.cols + col]
    }
}
