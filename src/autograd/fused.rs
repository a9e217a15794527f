//! A product that also does the norm before it and the gated unit after it. Sampling takes it for
//! single tokens, where each of those would cost more to launch than to compute.

use super::tape::check_axis;
use super::{Parameter, Tape, Value};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{Activation, Fusion, Gain};

/// A value that may still have to go through an RMS norm, so that a product can do that for it.
#[derive(Clone, Copy)]
pub struct LayerInput<'v> {
    pub x: &'v Value,
    pub norm: Option<RmsNorm>,
}

#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub gain: Gain<Parameter>,
    pub eps: f32,
}

impl Tape<'_> {
    /// The input after its norm, if it has one.
    pub(crate) fn normed(&mut self, input: LayerInput) -> Result<Value> {
        match input.norm {
            Some(RmsNorm { gain, eps }) => self.rms_norm_with(input.x, gain, eps, None),
            None => Ok(input.x.clone()),
        }
    }

    /// Whether [`fused_product`](Self::fused_product) takes these two. It never does in training.
    pub(crate) fn can_fuse(&self, x: &Value, matrix: Parameter) -> Result<bool> {
        Ok(self.kernels.can_fuse(&x.tensor, &self.matrix("linear", matrix)?.working))
    }

    /// The normed `input` times the transpose of `matrix`, plus `addends`. With an `activation`, the
    /// result is the [gated unit](Self::glu) of that.
    pub(crate) fn fused_product(
        &mut self,
        input: LayerInput,
        matrix: Parameter,
        addends: Vec<Value>,
        activation: Option<Activation>,
    ) -> Result<Value> {
        let LayerInput { x, norm } = input;
        let weight = self.matrix("linear", matrix)?;
        check_axis("the input of linear", x, weight.cols)?;
        let axis = match activation {
            Some(_) => super::activations::gated_axis(weight.rows)?,
            None => weight.rows,
        };
        let norm =
            norm.map(|RmsNorm { gain, eps }| self.norm_of(x, gain, None, eps)).transpose()?;
        let addends: Vec<_> = addends.into_iter().map(|addend| addend.tensor).collect();
        let y = self.kernels.per_token(Dtype::F32, x.tensor.rows(), axis.stored());
        let fusion = Fusion { norm, activation };
        self.kernels.fused_matvec(&x.tensor, &weight.working, &addends, &fusion, &y);
        Ok(self.value(y, axis))
    }
}
