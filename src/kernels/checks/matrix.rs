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

pub fn take_overflow(kernels: &mut Kernels) -> Result<bool> {
    Ok(!pollster::block_on(kernels.stream.take_flags().magnitudes())?.is_empty())
}

/// Examples of random ids, with about a quarter of the targets masked.
pub fn packed(lengths: &[usize], vocabulary: u32, seed: u64) -> Packed {
    let (mut random, mut packed) = (ChaCha8Rng::seed_from_u64(seed), Packed::default());
    for &length in lengths {
        let ids: Vec<_> = (0..length).map(|_| random.random_range(0..vocabulary)).collect();
        let mut target = || random.random_bool(0.75).then(|| random.random_range(0..vocabulary));
        packed.push(&ids, &(0..length).map(|_| target()).collect::<Vec<_>>());
    }
    packed
}

#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn from_fn(rows: usize, cols: usize, mut value: impl FnMut(usize, usize) -> f64) -> Self {
        Self { rows, cols, values: (0..rows * cols).map(|i| value(i / cols, i % cols)).collect() }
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

    /// Random, and then zeros up to whole quads.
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
        let sum = |row, col| (0..self.cols).map(|k| self[(row, k)] * other[(k, col)]).sum();
        Self::from_fn(self.rows, other.cols, sum)
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.values.iter().map(|&value| value as f32).collect()
    }

    /// On the device, in the precision of matrix operands.
    pub fn operand(&self, kernels: &mut Kernels) -> Tensor {
        let dtype = kernels.operands;
        kernels.stream.tensor_from(dtype, self.cols, &self.to_f32())
    }

    /// On the device, in f32.
    pub fn wide(&self, kernels: &mut Kernels) -> Tensor {
        kernels.stream.tensor_from(Dtype::F32, self.cols, &self.to_f32())
    }

    pub fn read(kernels: &mut Kernels, tensor: &Tensor) -> Result<Self> {
        let values = kernels.stream.read(tensor)?.into_iter().map(f64::from).collect();
        Ok(Self { rows: tensor.rows(), cols: tensor.cols(), values })
    }

    /// Whether `tensor`, which is `what`, holds this matrix.
    pub fn compare(&self, kernels: &mut Kernels, what: &str, tensor: &Tensor) -> Result<()> {
        let found = Self::read(kernels, tensor)?;
        self.compare_with(kernels, what, &found)
    }

    /// Every number must agree, to within a few roundings of the largest in its row.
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
            (0..x.rows).for_each(|row| moved[(row, col)] += step);
            forward(&moved)
        });
        for row in 0..x.rows {
            let change = |c| (above[(row, c)] - below[(row, c)]) * dy[(row, c)];
            gradient[(row, col)] = (0..dy.cols).map(change).sum::<f64>() / (2.0 * STEP);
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
