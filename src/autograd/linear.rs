//! Matrix products and biases, each with its backward pass beside it.

use super::tape::check_axis;
use super::{Parameter, Tape, Value};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::Axis;
use crate::kernels::matmul::{Addend, MOST_ADDENDS, Order};

/// The low-rank change to a stack of matrices: `scale B A` for each adapted one.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// The stack of all the A.
    pub down: Parameter,
    /// For each matrix of the stack, its rows and its B if it has one.
    pub up: Vec<(Axis, Option<Parameter>)>,
    pub scale: f32,
}

impl Tape<'_> {
    /// `x` times the transpose of `matrix`.
    pub fn linear(&mut self, x: &Value, matrix: Parameter) -> Result<Value> {
        self.product(x, matrix, Vec::new(), self.kernels.operands)
    }

    /// The same plus `residual`, in one pass and in f32.
    pub fn linear_onto(&mut self, x: &Value, matrix: Parameter, residual: &Value) -> Result<Value> {
        self.product(x, matrix, vec![residual.clone()], Dtype::F32)
    }

    /// A vector as every token's row, to be added to something. It takes no memory.
    pub fn repeat(&mut self, vector: Parameter) -> Result<Value> {
        let weight = self.vector("repeat", vector)?;
        let rows = weight.working.repeat(self.batch.tokens.count());
        Ok(self.derive(rows, weight.cols, move |reverse, dy| reverse.defer_sum(vector, &dy, None)))
    }

    pub(crate) fn operands(&self) -> Dtype {
        self.kernels.operands
    }

    /// The product plus `addends`, as many as it can take on its way out.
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
        let (operands, w) = (self.kernels.operands, weight.working.clone());
        let (input, x) = (x.id, self.kernels.convert(&x.tensor, operands));
        let y = self.kernels.per_token(dtype, x.rows(), w.rows());
        self.kernels.matmul(Order::Nt, &x, &w, Addend::Tensors(&onto), &y);

        // A frozen matrix needs no input kept.
        let x = weight.gradient.as_ref().map(|_| x);
        Ok(self.derive(y, weight.rows, move |reverse, dy| {
            added.into_iter().for_each(|addend| reverse.give(addend, dy.clone()));
            let dy = reverse.kernels.convert(&dy, operands);
            let dx = reverse.kernels.per_token(operands, dy.rows(), w.cols());
            reverse.kernels.matmul(Order::Nn, &dy, &w, Addend::Nothing, &dx);
            reverse.give(input, dx);
            if let Some(x) = x {
                reverse.defer(matrix, move |kernels, dw| {
                    kernels.matmul(Order::Tn, &dy, &x, Addend::Output, dw)
                });
            }
        }))
    }

    /// The change that `adapter` makes to a product of `x` with the output `axis`, in f32.
    pub(crate) fn low_rank(&mut self, x: &Value, adapter: &LowRank, axis: Axis) -> Result<Value> {
        let (operands, scale, narrow) =
            (self.kernels.operands, adapter.scale, self.linear(x, adapter.down)?);
        let (input, [tokens, ranks]) = (narrow.id, narrow.tensor.shape());
        let h = self.kernels.per_token(operands, tokens, ranks);
        self.kernels.combine_scaled(scale, &narrow.tensor, None, &h);

        let y = self.kernels.zeros_per_token(tokens, axis.stored());
        let (mut parts, mut rank, mut col) = (Vec::new(), 0, 0);
        for &(rows, up) in &adapter.up {
            if let Some(up) = up {
                let b = self.matrix("an adapter", up)?.working.clone();
                let (in_h, in_y) = (rank..rank + b.cols(), col..col + b.rows());
                self.kernels.matmul(
                    Order::Nt,
                    &h.slice_cols(&in_h),
                    &b,
                    Addend::Nothing,
                    &y.slice_cols(&in_y),
                );
                rank = in_h.end;
                parts.push((up, b, in_h, in_y));
            }
            col += rows.stored();
        }
        Ok(self.derive(y, axis, move |reverse, dy| {
            let dy = reverse.kernels.convert(&dy, operands);
            let [dh, scaled] =
                [Dtype::F32, operands].map(|dtype| reverse.kernels.per_token(dtype, tokens, ranks));
            for (up, b, in_h, in_y) in parts {
                let (dy, h) = (dy.slice_cols(&in_y), h.slice_cols(&in_h));
                reverse.kernels.matmul(Order::Nn, &dy, &b, Addend::Nothing, &dh.slice_cols(&in_h));
                reverse.defer(up, move |kernels, db| {
                    kernels.matmul(Order::Tn, &dy, &h, Addend::Output, db)
                });
            }
            reverse.kernels.combine_scaled(scale, &dh, None, &scaled);
            reverse.give(input, scaled);
        }))
    }
}
