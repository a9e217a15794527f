//! Matrix products and biases, each with its backward pass beside it.

use std::ops::Range;

use super::tape::check_axis;
use super::{Parameter, Tape, Value};
use crate::error::Result;
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Addend, Axis, MOST_ADDENDS, MatmulOrder};

/// The low-rank change to a stack of matrices: `scale B A` for each adapted one.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// The A of all adapted matrices, stacked into one.
    pub down: Parameter,
    /// One for each matrix of the stack.
    pub up: Vec<LowRankUp>,
    /// For each adapted one, what tells its dropout from that of all others.
    pub module_keys: Vec<u32>,
    pub scale: f32,
}

/// One matrix of a stack, and its B if it is adapted.
#[derive(Clone, Copy, Debug)]
pub struct LowRankUp {
    pub rows: Axis,
    pub parameter: Option<Parameter>,
}

/// One B of a [`LowRank`] in a forward pass.
struct UpProduct {
    parameter: Parameter,
    b: Tensor,
    /// The columns of `A x` that it reads.
    in_h: Range<usize>,
    /// The columns of the output that it writes.
    in_y: Range<usize>,
}

impl Tape<'_> {
    /// `x` times the transpose of `matrix`.
    pub fn linear(&mut self, x: &Value, matrix: Parameter) -> Result<Value> {
        self.product(x, matrix, Vec::new(), self.kernels.operands)
    }

    /// [`linear`](Self::linear) plus `residual`, in one pass and in f32.
    pub fn linear_onto(&mut self, x: &Value, matrix: Parameter, residual: &Value) -> Result<Value> {
        self.product(x, matrix, vec![residual.clone()], Dtype::F32)
    }

    /// A vector as every token's row, to be added to something. It takes no memory.
    pub fn repeat(&mut self, vector: Parameter) -> Result<Value> {
        let weight = self.vector("repeat", vector)?;
        let rows = weight.working.dense().repeat(self.batch.tokens.count());
        Ok(self.derive(rows, weight.cols, move |pass, dy| pass.defer_bias(vector, &dy)))
    }

    pub(crate) fn operands(&self) -> Dtype {
        self.kernels.operands
    }

    /// `x` times the transpose of `matrix`, plus `addends`. The product adds as many of them as it
    /// can while it stores its result.
    pub(crate) fn product(
        &mut self,
        x: &Value,
        matrix: Parameter,
        mut addends: Vec<Value>,
        dtype: Dtype,
    ) -> Result<Value> {
        let weight = self.matrix("linear", matrix)?;
        check_axis("the input of linear", x, weight.cols)?;
        addends.iter().try_for_each(|addend| check_axis("the residual", addend, weight.rows))?;
        while addends.len() > MOST_ADDENDS {
            let first = addends.remove(0);
            addends[0] = self.add(&first, &addends[0])?;
        }
        let (added, onto): (Vec<_>, Vec<_>) =
            addends.into_iter().map(|addend| (addend.id, addend.tensor)).unzip();
        let operands = self.kernels.operands;
        let w = &weight.working;
        let input = x.id;
        let x = self.kernels.convert(&x.tensor, operands);
        let y = self.kernels.per_token(dtype, x.rows(), w.rows());
        self.kernels.multiply_by_weight(MatmulOrder::Nt, &x, w, Addend::Tensors(&onto), &y);

        // The input is kept only for the matrix's gradient, which a frozen matrix does not have.
        let x = weight.gradient.as_ref().map(|_| x);
        Ok(self.derive(y, weight.rows, move |pass, dy| {
            for addend in added {
                pass.add_gradient(addend, dy.clone());
            }
            let dy = pass.kernels.convert(&dy, operands);
            // The matrix is looked up again, since F's may have been a copy fetched for that pass.
            let w = &pass.weights[&matrix].working;
            let dx = pass.kernels.per_token(operands, dy.rows(), w.cols());
            pass.kernels.multiply_by_weight(MatmulOrder::Nn, &dy, w, Addend::Nothing, &dx);
            pass.add_gradient(input, dx);
            if let Some(x) = x {
                pass.defer(matrix, move |kernels, dw| {
                    kernels.matmul(MatmulOrder::Tn, &dy, &x, Addend::Output, dw)
                });
            }
        }))
    }

    /// The change that `adapter` makes to a product of `x` with the output `axis`, in f32.
    pub(crate) fn low_rank(&mut self, x: &Value, adapter: &LowRank, axis: Axis) -> Result<Value> {
        let operands = self.kernels.operands;
        let mut scale = adapter.scale;
        let narrow = match self.batch.dropout.clone() {
            Some(dropout) => {
                scale /= (1.0 - dropout.rate) as f32;
                self.product_with_dropout(x, adapter.down, &adapter.module_keys, dropout)?
            }
            None => self.linear(x, adapter.down)?,
        };
        let input = narrow.id;
        let [tokens, ranks] = narrow.tensor.shape();
        let h = self.kernels.per_token(operands, tokens, ranks);
        self.kernels.combine_scaled(scale, &narrow.tensor, None, &h);

        let y = if adapter.up.iter().all(|up| up.parameter.is_some()) {
            self.kernels.per_token(Dtype::F32, tokens, axis.stored())
        } else {
            self.kernels.zeros_per_token(tokens, axis.stored())
        };
        let mut parts = Vec::new();
        let mut rank = 0;
        let mut col = 0;
        for &LowRankUp { rows, parameter } in &adapter.up {
            if let Some(parameter) = parameter {
                let b = self.matrix("an adapter", parameter)?.working.dense().clone();
                let in_h = rank..rank + b.cols();
                let in_y = col..col + b.rows();
                self.kernels.matmul(
                    MatmulOrder::Nt,
                    &h.slice_cols(&in_h),
                    &b,
                    Addend::Nothing,
                    &y.slice_cols(&in_y),
                );
                rank = in_h.end;
                parts.push(UpProduct { parameter, b, in_h, in_y });
            }
            col += rows.stored();
        }
        Ok(self.derive(y, axis, move |pass, dy| {
            let dy = pass.kernels.convert(&dy, operands);
            let [dh, scaled] =
                [Dtype::F32, operands].map(|dtype| pass.kernels.per_token(dtype, tokens, ranks));
            for UpProduct { parameter, b, in_h, in_y } in parts {
                let dy = dy.slice_cols(&in_y);
                let h = h.slice_cols(&in_h);
                pass.kernels.matmul(
                    MatmulOrder::Nn,
                    &dy,
                    &b,
                    Addend::Nothing,
                    &dh.slice_cols(&in_h),
                );
                pass.defer(parameter, move |kernels, db| {
                    kernels.matmul(MatmulOrder::Tn, &dy, &h, Addend::Output, db)
                });
            }
            pass.kernels.combine_scaled(scale, &dh, None, &scaled);
            pass.add_gradient(input, scaled);
        }))
    }
}
