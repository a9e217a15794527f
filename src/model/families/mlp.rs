//! The gated MLP of a decoder's block.

use super::decoder::{Block, Sublayer};
use crate::autograd::{LayerInput, Tape, Value};
use crate::error::Result;
use crate::kernels::{Activation, Axis};
use crate::model::config::Config;
use crate::model::linear::Linear;

#[derive(Clone, Copy)]
pub struct MlpOptions {
    /// The width between its two products.
    pub inner: usize,
    pub activation: Activation,
    /// Whether files hold the gate's and the up matrix as one, `gate_up_proj`.
    pub is_fused: bool,
}

impl MlpOptions {
    /// Llama's MLP, in the size that `config` gives.
    pub fn of(config: &Config) -> Self {
        Self { inner: config.intermediate_size, activation: Activation::Silu, is_fused: false }
    }
}

pub struct GatedMlp {
    gate_up: Linear,
    activation: Activation,
    down: Linear,
}

impl GatedMlp {
    pub fn new(block: &mut Block, options: MlpOptions) -> Self {
        let width = block.width();
        let inner = Axis::from(options.inner);
        let both = inner.then(inner).expect("an axis is like itself");
        let bias = block.config.biases.mlp;
        let gate_up = if options.is_fused {
            block.linear(&[("mlp.gate_up_proj", both)], width, bias)
        } else {
            block.linear(&[("mlp.gate_proj", inner), ("mlp.up_proj", inner)], width, bias)
        };
        let down = block.linear(&[("mlp.down_proj", width)], inner, bias);
        block.model.set_widest_row(both.stored());
        Self { gate_up, activation: options.activation, down }
    }
}

impl Sublayer for GatedMlp {
    fn apply(&self, tape: &mut Tape, input: LayerInput, residual: Option<&Value>) -> Result<Value> {
        let h = self.gate_up.apply_fused(tape, input, Some(self.activation))?; // [tokens, inner]
        self.down.apply(tape, &h, residual)
    }
}
