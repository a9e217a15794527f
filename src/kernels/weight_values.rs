//! A weight's numbers as kernels read them, whichever way they are stored.

use std::ops::Range;

use super::encoded::EncodedMatrix;
use super::{Addend, Kernels, MatmulOrder, Tokens};
use crate::gpu::{Dtype, QUAD, Scale, Tensor, power_of_two_within};
use crate::ranges::blocks;

/// How many rows of `cols` numbers are decoded at a time while a prompt is read. That is enough to
/// fill a device with their product, and leaves most of its memory to the cache.
pub fn rows_decoded_for_sampling(cols: usize) -> usize {
    const DECODED_NUMBERS: usize = 32 << 20;
    power_of_two_within(DECODED_NUMBERS / cols).max(QUAD)
}

#[derive(Clone)]
pub enum WeightValues {
    /// A matrix in the operands' precision, or a vector in f32.
    Dense(Tensor),
    /// Only a matrix that is not trained can be encoded.
    Encoded(EncodedMatrix),
}

impl WeightValues {
    /// The tensor of a vector, or of a matrix that is trained.
    pub fn dense(&self) -> &Tensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Encoded(_) => panic!("an encoded matrix has no tensor of numbers"),
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Encoded(matrix) => matrix.shape(),
        }
    }

    pub fn rows(&self) -> usize {
        self.shape()[0]
    }

    pub fn cols(&self) -> usize {
        self.shape()[1]
    }

    pub fn slice_rows(&self, rows: &Range<usize>) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.slice_rows(rows)),
            Self::Encoded(matrix) => Self::Encoded(matrix.slice_rows(rows)),
        }
    }

    /// Sets the scale that its numbers have in f16.
    pub fn set_scale(&mut self, scale: Scale) {
        match self {
            Self::Dense(tensor) => *tensor = tensor.clone().with_scale(scale),
            Self::Encoded(matrix) => matrix.scale = scale,
        }
    }

    /// The tensors that hold it, in order.
    pub fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Dense(tensor) => vec![tensor.clone()],
            Self::Encoded(matrix) => matrix.tensors(),
        }
    }

    /// The same weight, in the tensors that `copy` makes of its own.
    pub fn with_tensors(&self, mut copy: impl FnMut(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(copy(tensor)),
            Self::Encoded(matrix) => Self::Encoded(matrix.with_tensors(copy)),
        }
    }
}

impl Kernels {
    /// The weight as a tensor. That of an encoded one is a copy, which must not be kept.
    pub fn operand(&mut self, weight: &WeightValues) -> Tensor {
        match weight {
            WeightValues::Dense(tensor) => tensor.clone(),
            WeightValues::Encoded(matrix) => self.decode(matrix),
        }
    }

    /// [`matmul`](Self::matmul) with a weight as the second operand.
    pub fn multiply_by_weight(
        &mut self,
        order: MatmulOrder,
        a: &Tensor,
        weight: &WeightValues,
        addend: Addend,
        c: &Tensor,
    ) {
        let addends = match addend {
            Addend::Nothing => Some(&[][..]),
            Addend::Tensors(tensors) => Some(tensors),
            Addend::Output | Addend::OutputUsing(_) => None,
        };
        let samples = self.sampling.is_some() && order == MatmulOrder::Nt;
        match (weight, addends.filter(|_| samples)) {
            (WeightValues::Encoded(matrix), Some(addends)) => {
                self.multiply_for_sampling(a, matrix, addends, c);
            }
            _ => {
                let b = self.operand(weight);
                self.matmul(order, a, &b, addend, c);
            }
        }
    }

    /// A few tokens read the matrix as it is. For more, it is decoded a block of rows at a time.
    fn multiply_for_sampling(
        &mut self,
        x: &Tensor,
        matrix: &EncodedMatrix,
        addends: &[Tensor],
        y: &Tensor,
    ) {
        if self.takes_rows_singly(MatmulOrder::Nt, x, 1) {
            return self.matvec(x, matrix, None, addends, y);
        }
        let [all_rows, cols] = matrix.shape();
        for rows in blocks(all_rows, rows_decoded_for_sampling(cols)) {
            let b = self.decode(&matrix.slice_rows(&rows));
            let addends: Vec<_> = addends.iter().map(|addend| addend.slice_cols(&rows)).collect();
            self.matmul(MatmulOrder::Nt, x, &b, Addend::Tensors(&addends), &y.slice_cols(&rows));
        }
    }

    /// The rows of `table` for each token, in f32. Only those rows are read, so the table may lie
    /// in the host's memory.
    pub fn look_up(&mut self, tokens: &Tokens, table: &WeightValues) -> Tensor {
        match table {
            WeightValues::Dense(tensor) => self.embed(tokens, tensor),
            WeightValues::Encoded(matrix) => {
                let y = self.per_token(Dtype::F32, tokens.count(), table.cols());
                self.look_up_encoded(tokens, matrix, &y);
                y
            }
        }
    }
}
