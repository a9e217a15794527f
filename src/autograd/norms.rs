//! Norms, each with its backward pass beside it.

use super::backward::BackwardPass;
use super::tape::check_axis;
use super::{Parameter, Tape, Value};
use crate::error::{Error, Result};
use crate::gpu::Tensor;
use crate::kernels::{Axis, Heads, Norm};

impl Tape<'_> {
    /// RMSNorm, with the vector `gain` as its weight.
    pub fn rms_norm(&mut self, x: &Value, gain: Parameter, eps: f32) -> Result<Value> {
        self.norm(x, gain, None, eps)
    }

    /// LayerNorm, with the vectors `gain` and `bias`.
    pub fn layer_norm(
        &mut self,
        x: &Value,
        gain: Parameter,
        bias: Parameter,
        eps: f32,
    ) -> Result<Value> {
        if !x.axis.fits(x.width().into()) {
            return Err(Error::input(format!("layer_norm cannot take rows of {}", x.axis)));
        }
        self.norm(x, gain, Some(bias), eps)
    }

    fn norm(
        &mut self,
        x: &Value,
        gain: Parameter,
        bias: Option<Parameter>,
        eps: f32,
    ) -> Result<Value> {
        let vector = |parameter| {
            let weight = self.vector("a norm", parameter)?;
            check_axis("the input of a norm", x, weight.cols)
                .map(|()| weight.working.dense().clone())
        };
        let norm = Norm {
            x: x.tensor.clone(),
            gain: vector(gain)?,
            bias: bias.map(vector).transpose()?,
            width: x.width(),
            eps,
        };
        let input = x.id;
        let [tokens, cols] = x.tensor.shape();
        let y = self.kernels.per_token(self.kernels.operands, tokens, cols);
        self.kernels.norm(&norm, &y);
        Ok(self.derive(y, x.axis, move |pass, dy| {
            let earlier = pass.take_gradient(input);
            let dx = pass.kernels.per_token(norm.x.dtype(), tokens, cols);
            backward(pass, &norm, gain, &dy, earlier.as_ref(), &dx);
            if let Some(bias) = bias {
                pass.defer_bias(bias, &dy);
            }
            pass.add_gradient(input, dx);
        }))
    }

    /// RMSNorm on each query head and each key head of `qkv`, with one gain for each kind.
    pub(crate) fn head_norms(
        &mut self,
        qkv: &Value,
        heads: Heads,
        gains: [Parameter; 2],
        eps: f32,
    ) -> Result<Value> {
        check_axis("the input of the heads' norms", qkv, heads.qkv_axis())?;
        let input = qkv.id;
        let x = &qkv.tensor;
        let [tokens, cols] = qkv.tensor.shape();
        let keys = heads.query_axis().stored();
        let values = cols - heads.key_axis().stored();
        let y = self.kernels.per_token(x.dtype(), tokens, cols);
        let mut norms = Vec::new();
        for (gain, columns) in gains.into_iter().zip([0..keys, keys..values]) {
            let weight = self.vector("a norm", gain)?;
            assert_eq!(weight.cols, Axis::heads(1, heads.dim));
            let norm = Norm {
                x: x.slice_cols(&columns),
                gain: weight.working.dense().clone(),
                bias: None,
                width: heads.dim,
                eps,
            };
            self.kernels.norm(&norm, &y.slice_cols(&columns));
            norms.push((norm, gain, columns));
        }
        let values = values..cols;
        self.kernels.combine(&x.slice_cols(&values), None, &y.slice_cols(&values));
        Ok(self.derive(y, qkv.axis, move |pass, dy| {
            let dx = pass.kernels.per_token(dy.dtype(), tokens, cols);
            for (norm, gain, columns) in norms {
                backward(
                    pass,
                    &norm,
                    gain,
                    &dy.slice_cols(&columns),
                    None,
                    &dx.slice_cols(&columns),
                );
            }
            pass.kernels.combine(&dy.slice_cols(&values), None, &dx.slice_cols(&values));
            pass.add_gradient(input, dx);
        }))
    }
}

fn backward(
    pass: &mut BackwardPass,
    norm: &Norm,
    gain: Parameter,
    dy: &Tensor,
    addend: Option<&Tensor>,
    dx: &Tensor,
) {
    let stats = pass.kernels.norm_backward(norm, dy, addend, dx);
    pass.defer_gain(gain, dy, norm, &stats);
}
