//! Multiplying by a constant, with its backward pass.

use super::tape::check_axis;
use super::{Tape, Value};
use crate::error::Result;
use crate::gpu::{Dtype, Tensor};
use crate::kernels::Kernels;

impl Tape<'_> {
    /// `factor * x`. A factor of one costs nothing.
    pub(crate) fn scale(&mut self, x: Value, factor: f32) -> Value {
        if factor == 1.0 {
            return x;
        }
        let input = x.id;
        let dtype = x.tensor.dtype();
        let y = scaled(self.kernels, factor, &x.tensor, dtype);
        self.derive(y, x.axis, move |pass, dy| {
            let dx = scaled(pass.kernels, factor, &dy, dtype);
            pass.add_gradient(input, dx);
        })
    }

    /// `residual + factor * x`, in f32.
    pub(crate) fn add_scaled(&mut self, residual: &Value, factor: f32, x: &Value) -> Result<Value> {
        check_axis("the residual", residual, x.axis)?;
        let added = residual.id;
        let input = x.id;
        let dtype = x.tensor.dtype();
        let y = self.kernels.per_token(Dtype::F32, x.tensor.rows(), x.tensor.cols());
        self.kernels.combine_scaled(factor, &x.tensor, Some(&residual.tensor), &y);
        Ok(self.derive(y, x.axis, move |pass, dy| {
            let dx = scaled(pass.kernels, factor, &dy, dtype);
            pass.add_gradient(input, dx);
            pass.add_gradient(added, dy);
        }))
    }
}

fn scaled(kernels: &mut Kernels, factor: f32, x: &Tensor, dtype: Dtype) -> Tensor {
    let y = kernels.per_token(dtype, x.rows(), x.cols());
    kernels.combine_scaled(factor, x, None, &y);
    y
}
