//! A gated delta net as the token mixer of a decoder's block.

use super::decoder::{Block, Sublayer};
use crate::autograd::{Decay, LayerInput, Parameter, Tape, Value};
use crate::error::Result;
use crate::kernels::{Axis, DeltaHeads};
use crate::model::linear::Linear;
use crate::model::{Mixing, ParameterSpec, Role};

/// transformers draws each head's initial rate of decay evenly from between these.
const INITIAL_RATES: [f32; 2] = [0.01, 16.0];

pub struct DeltaNet {
    heads: DeltaHeads,
    qkv: Linear,
    filter: Parameter,
    gates: Linear,
    decay: Decay,
    output_gate: Linear,
    gain: Parameter,
    eps: f32,
    out: Linear,
}

impl DeltaNet {
    /// `taps` is the length of its convolution.
    pub fn new(block: &mut Block, heads: DeltaHeads, taps: usize) -> Self {
        let width = block.width();
        let each_head = Axis::from(heads.values);
        let qkv = block.linear(&[("linear_attn.in_proj_qkv", heads.qkv_axis())], width, false);
        let gates = [("linear_attn.in_proj_b", each_head), ("linear_attn.in_proj_a", each_head)];
        let gates = block.linear(&gates, width, false);
        let output_gate =
            block.linear(&[("linear_attn.in_proj_z", heads.value_axis())], width, false);
        let out = block.linear(&[("linear_attn.out_proj", width)], heads.value_axis(), false);

        let name = |tensor| format!("{}.linear_attn.{tensor}", block.name);
        let channels = vec![(name("conv1d.weight"), heads.qkv_axis())];
        let mut filter = ParameterSpec::new(Role::Matrix, channels, taps.into());
        filter.is_filter = true;
        let filter = block.model.declare(filter);
        let log_rate = block.model.bias(&name("A_log"), each_head);
        block.model.parameters[log_rate.0].log_of_uniform = Some(INITIAL_RATES);
        // This bias starts from ones, like a gain.
        let decay = Decay { log_rate, bias: block.model.gain(&name("dt_bias"), each_head) };
        // This norm multiplies by its plain weight, whatever the family's others do.
        let gain = block.model.gain(&name("norm.weight"), heads.value_head_axis());

        block.cost.mixing = Mixing::Recurrent { flops: heads.flops_per_token() as f64 };
        block.cost.settings.push(format!("{heads:?}"));
        let eps = block.config.norm_eps;
        Self { heads, qkv, filter, gates, decay, output_gate, gain, eps, out }
    }
}

impl Sublayer for DeltaNet {
    fn apply(&self, tape: &mut Tape, input: LayerInput, residual: Option<&Value>) -> Result<Value> {
        let x = &tape.normed(input)?;
        let qkv = self.qkv.apply(tape, x, None)?;
        let qkv = tape.convolution(&qkv, self.filter)?;
        let gates = self.gates.apply(tape, x, None)?;
        let h = tape.delta_rule(&qkv, &gates, self.heads, self.decay)?;
        let output_gate = self.output_gate.apply(tape, x, None)?;
        let h = tape.gated_rms_norm(&h, &output_gate, self.gain, self.eps)?;
        self.out.apply(tape, &h, residual)
    }
}
