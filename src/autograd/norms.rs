//! Norms, each with its backward pass beside it.

use std::ops::Range;

use super::backward::BackwardPass;
use super::tape::check_axis;
use super::{Parameter, Tape, Value};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Axis, Gain, Heads, Norm};

/// The RMS norms between attention's projections and its rotation.
#[derive(Clone, Copy)]
pub struct HeadNorms {
    /// A gain as wide as one head gives each head a norm of its own.
    pub queries: Gain<Parameter>,
    pub keys: Gain<Parameter>,
    /// Whether each head's values get a norm without a weight.
    pub has_value_norm: bool,
    /// Whether the input has no values, so that its keys serve as both.
    pub values_from_keys: bool,
    pub eps: f32,
}

/// What [`Tape::head_norms`] does to the queries, the keys or the values.
struct NormedColumns {
    from: Range<usize>,
    to: Range<usize>,
    /// Without one they are copied.
    norm: Option<Norm>,
    gain: Option<Parameter>,
}

impl Tape<'_> {
    /// RMSNorm, with the vector `gain` as its weight.
    pub fn rms_norm(&mut self, x: &Value, gain: Parameter, eps: f32) -> Result<Value> {
        self.rms_norm_with(x, Gain::Plain(gain), eps, None)
    }

    /// RMSNorm with any kind of gain. If there is a `residual`, the result is added to it, in f32.
    pub(crate) fn rms_norm_with(
        &mut self,
        x: &Value,
        gain: Gain<Parameter>,
        eps: f32,
        residual: Option<&Value>,
    ) -> Result<Value> {
        self.norm(x, gain, None, eps, residual)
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
        self.norm(x, Gain::Plain(gain), Some(bias), eps, None)
    }

    /// A norm of `x` as kernels take it. Nothing runs yet.
    pub(super) fn norm_of(
        &self,
        x: &Value,
        gain: Gain<Parameter>,
        bias: Option<Parameter>,
        eps: f32,
    ) -> Result<Norm> {
        let vector = |parameter| {
            let weight = self.vector("a norm", parameter)?;
            check_axis("the input of a norm", x, weight.cols)
                .map(|()| weight.working.dense().clone())
        };
        Ok(Norm {
            x: x.tensor.clone(),
            gain: gain.try_map(vector)?,
            bias: bias.map(vector).transpose()?,
            width: x.width(),
            eps,
        })
    }

    fn norm(
        &mut self,
        x: &Value,
        gain: Gain<Parameter>,
        bias: Option<Parameter>,
        eps: f32,
        residual: Option<&Value>,
    ) -> Result<Value> {
        residual.map_or(Ok(()), |residual| check_axis("the residual", residual, x.axis))?;
        let norm = self.norm_of(x, gain, bias, eps)?;
        let input = x.id;
        let added = residual.map(|residual| residual.id);
        let [tokens, cols] = x.tensor.shape();
        let dtype = residual.map_or(self.kernels.operands, |_| Dtype::F32);
        let y = self.kernels.per_token(dtype, tokens, cols);
        self.kernels.norm_onto(&norm, residual.map(|residual| &residual.tensor), &y);
        Ok(self.derive(y, x.axis, move |pass, dy| {
            if let Some(residual) = added {
                pass.add_gradient(residual, dy.clone());
            }
            let earlier = pass.take_gradient(input);
            let dx = pass.kernels.per_token(norm.x.dtype(), tokens, cols);
            backward(pass, &norm, gain.weight().copied(), &dy, earlier.as_ref(), &dx);
            if let Some(bias) = bias {
                pass.defer_bias(bias, &dy);
            }
            pass.add_gradient(input, dx);
        }))
    }

    /// Applies `norms` to the stacked projections `x`, and gives queries, keys and values.
    pub(crate) fn head_norms(
        &mut self,
        x: &Value,
        heads: Heads,
        norms: HeadNorms,
    ) -> Result<Value> {
        let kinds = if norms.values_from_keys { 1 } else { 2 };
        let axis = Axis::heads(heads.queries + kinds * heads.keys, heads.dim);
        check_axis("the input of the heads' norms", x, axis)?;
        let input = x.id;
        let x = &x.tensor;
        let [tokens, cols] = x.shape();
        let queries = 0..heads.query_axis().stored();
        let keys = queries.end..queries.end + heads.key_axis().stored();
        let values = keys.end..heads.qkv_cols();

        let mut parts = Vec::new();
        let value_gain = norms.has_value_norm.then_some(Gain::One { cols: heads.head_cols() });
        for (gain, from, to) in [
            (Some(norms.queries), queries.clone(), queries),
            (Some(norms.keys), keys.clone(), keys),
            (value_gain, cols - values.len()..cols, values),
        ] {
            let norm = |gain: Gain<Parameter>| -> Result<Norm> {
                let weights = gain.try_map(|parameter| self.vector("a norm", parameter))?;
                Ok(Norm {
                    x: x.slice_cols(&from),
                    width: weights.weight().map_or(heads.dim, |weight| weight.cols.size()),
                    gain: weights
                        .try_map(|weight| Ok::<_, Error>(weight.working.dense().clone()))?,
                    bias: None,
                    eps: norms.eps,
                })
            };
            let norm = gain.map(norm).transpose()?;
            let gain = gain.and_then(|gain| gain.weight().copied());
            parts.push(NormedColumns { from, to, norm, gain });
        }
        let y = self.kernels.per_token(x.dtype(), tokens, heads.qkv_cols());
        for NormedColumns { from, to, norm, .. } in &parts {
            match norm {
                Some(norm) => self.kernels.norm(norm, &y.slice_cols(to)),
                None => self.kernels.combine(&x.slice_cols(from), None, &y.slice_cols(to)),
            }
        }

        Ok(self.derive(y, heads.qkv_axis(), move |pass, dy| {
            let dx = pass.kernels.per_token(dy.dtype(), tokens, cols);
            let mut d_keys = None;
            for (index, NormedColumns { from, to, norm, gain }) in parts.into_iter().enumerate() {
                let dy = dy.slice_cols(&to);
                let addend = d_keys.take();
                // Keys that serve twice keep their own gradient apart, to be added to the values'.
                let dx = if norms.values_from_keys && index == 1 {
                    d_keys.insert(pass.kernels.per_token(Dtype::F32, tokens, from.len())).clone()
                } else {
                    dx.slice_cols(&from)
                };
                match norm {
                    Some(norm) => backward(pass, &norm, gain, &dy, addend.as_ref(), &dx),
                    None => pass.kernels.combine(&dy, addend.as_ref(), &dx),
                }
            }
            pass.add_gradient(input, dx);
        }))
    }
}

fn backward(
    pass: &mut BackwardPass,
    norm: &Norm,
    gain: Option<Parameter>,
    dy: &Tensor,
    addend: Option<&Tensor>,
    dx: &Tensor,
) {
    let stats = pass.kernels.norm_backward(norm, dy, addend, dx);
    if let Some(gain) = gain {
        pass.defer_gain(gain, dy, norm, &stats);
    }
}
