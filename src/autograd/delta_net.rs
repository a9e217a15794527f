//! The operations of a gated delta net and of gated attention, each with its backward pass beside it.

use super::tape::check_axis;
use super::{Parameter, Purpose, Tape, Value};
use crate::error::Result;
use crate::gpu::Tensor;
use crate::kernels::{Convolution, DeltaHeads, DeltaRule, Gain, Gate, Heads, Kernels, Norm};

/// The two vectors, with a number for each value head, that make a decay from a gate.
#[derive(Clone, Copy, Debug)]
pub struct Decay {
    pub log_rate: Parameter,
    pub bias: Parameter,
}

impl Tape<'_> {
    /// SiLU of the causal convolution of each channel with its row of `filter`, within each example.
    pub(crate) fn convolution(&mut self, x: &Value, filter: Parameter) -> Result<Value> {
        let weight = self.matrix("a convolution", filter)?;
        check_axis("the input of a convolution", x, weight.rows)?;
        let convolution = Convolution {
            x: x.tensor.clone(),
            weights: weight.working.dense().clone(),
            taps: weight.cols.size(),
            tokens: self.batch.tokens.clone(),
        };
        if self.purpose() == Purpose::Predict {
            let y = self.with_state(|kernels, tail| kernels.convolve_on(&convolution, tail));
            return Ok(self.value(y, x.axis));
        }
        let input = x.id;
        let y = self.kernels.convolve(&convolution);
        let Convolution { x: rows, taps, .. } = convolution;
        Ok(self.derive(y, x.axis, move |pass, dy| {
            let weight = &pass.weights[&filter];
            let weights = weight.working.dense().clone();
            let convolution = Convolution { x: rows, weights, taps, tokens: pass.tokens.clone() };
            let [d_sum, dx] = pass.kernels.convolve_backward(&convolution, &dy);
            pass.add_gradient(input, dx);
            if weight.gradient.is_some() {
                let partials = pass.kernels.filter_partial_sums(&convolution, &d_sum);
                pass.defer(filter, move |kernels, sum| {
                    kernels.sum_rows(&partials, &sum.reshaped(1))
                });
            }
        }))
    }

    /// The gated delta rule within each example. It normalises the queries and the keys itself.
    pub(crate) fn delta_rule(
        &mut self,
        qkv: &Value,
        gates: &Value,
        heads: DeltaHeads,
        decay: Decay,
    ) -> Result<Value> {
        check_axis("the input of the delta rule", qkv, heads.qkv_axis())?;
        check_axis("the gates of the delta rule", gates, heads.gates_axis())?;
        let vector = |parameter| {
            self.vector("the delta rule", parameter).map(|weight| weight.working.dense().clone())
        };
        let rule = DeltaRule {
            heads,
            qkv: qkv.tensor.clone(),
            gates: gates.tensor.clone(),
            log_rate: vector(decay.log_rate)?,
            bias: vector(decay.bias)?,
            tokens: self.batch.tokens.clone(),
        };
        if self.purpose() == Purpose::Predict {
            let out = self.with_state(|kernels, state| kernels.delta_rule_on(&rule, state));
            return Ok(self.value(out, heads.value_axis()));
        }
        let [qkv_id, gates_id] = [qkv.id, gates.id];
        let [out, kept] = self.kernels.delta_rule(&rule);
        Ok(self.derive(out, heads.value_axis(), move |pass, d_out| {
            let gradients = pass.kernels.delta_rule_backward(&rule, &kept, &d_out);
            pass.defer_bias(decay.log_rate, &gradients.log_rate);
            pass.defer_bias(decay.bias, &gradients.bias);
            pass.add_gradient(qkv_id, gradients.qkv);
            pass.add_gradient(gates_id, gradients.gates);
        }))
    }

    /// RMSNorm of each head of `x`, which is as wide as `gain`, times `silu(gate)`.
    pub(crate) fn gated_rms_norm(
        &mut self,
        x: &Value,
        gate: &Value,
        gain: Parameter,
        eps: f32,
    ) -> Result<Value> {
        check_axis("the gate of a norm", gate, x.axis)?;
        let weight = self.vector("a norm", gain)?;
        let norm = Norm {
            x: x.tensor.clone(),
            gain: Gain::Plain(weight.working.dense().clone()),
            bias: None,
            width: weight.cols.size(),
            eps,
        };
        let [input, gate_id] = [x.id, gate.id];
        let gate = gate.tensor.clone();
        let normalise = |kernels: &mut Kernels, norm: &Norm| {
            let y = kernels.per_token(kernels.operands, norm.x.rows(), norm.x.cols());
            kernels.norm(norm, &y);
            y
        };
        let normalised = normalise(self.kernels, &norm);
        let y = self.kernels.gate(Gate::Silu, &normalised, &gate);
        Ok(self.derive(y, x.axis, move |pass, dy| {
            // This is cheap to make again, so F does not keep it.
            let normalised = normalise(pass.kernels, &norm);
            let [d_normalised, d_gate] =
                pass.kernels.gate_backward(Gate::Silu, &normalised, &gate, &dy);
            let dx = pass.kernels.per_token(norm.x.dtype(), dy.rows(), dy.cols());
            let stats = pass.kernels.norm_backward(&norm, &d_normalised, None, &dx);
            pass.defer_gain(gain, &d_normalised, &norm, &stats);
            pass.add_gradient(input, dx);
            pass.add_gradient(gate_id, d_gate);
        }))
    }

    /// `x * sigmoid(gate)`.
    pub(crate) fn sigmoid_gate(&mut self, x: &Value, gate: &Value) -> Result<Value> {
        check_axis("a gate", gate, x.axis)?;
        let inputs = [x.id, gate.id];
        let axis = x.axis;
        let [x, gate] = [x, gate].map(|value| value.tensor.clone());
        let y = self.kernels.gate(Gate::Sigmoid, &x, &gate);
        Ok(self.derive(y, axis, move |pass, dy| {
            let gradients = pass.kernels.gate_backward(Gate::Sigmoid, &x, &gate, &dy);
            for (input, gradient) in inputs.into_iter().zip(gradients) {
                pass.add_gradient(input, gradient);
            }
        }))
    }

    /// Splits a projection in which each query head is followed by its gate into attention's input
    /// and the gates. The loss must depend on both, or on neither.
    pub(crate) fn split_query_gates(&mut self, mixed: &Value, heads: Heads) -> Result<[Value; 2]> {
        let axis = heads.query_axis().then(heads.qkv_axis()).expect("heads of one size");
        check_axis("the input of gated attention", mixed, axis)?;
        let input = mixed.id;
        let [qkv, gates] = self.kernels.split_query_gates(&mixed.tensor, heads);
        let gates = self.value(gates, heads.query_axis());
        let gates_id = gates.id;
        let qkv = self.derive(qkv, heads.qkv_axis(), move |pass, d_qkv| {
            let d_gates = pass.take_gradient(gates_id).expect("the gates are used too");
            let d_mixed = pass.kernels.join_query_gates(&d_qkv, &d_gates, heads);
            pass.add_gradient(input, d_mixed);
        });
        Ok([qkv, gates])
    }

    /// In a prediction, runs `step` on what this operation kept of the text's earlier tokens.
    fn with_state(
        &mut self,
        step: impl FnOnce(&mut Kernels, &mut Option<Tensor>) -> Tensor,
    ) -> Tensor {
        let mut state = self.batch.past_states.pop_front();
        let out = step(self.kernels, &mut state);
        self.batch.present_states.extend(state);
        out
    }
}
