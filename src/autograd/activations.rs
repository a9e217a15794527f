//! Operations without parameters, each with its backward pass beside it.

use super::tape::check_axis;
use super::{Parameter, Purpose, Tape, Value};
use crate::error::{Error, Result};
use crate::kernels::{Activation, Attention, Axis, Function, Rotary};

impl Tape<'_> {
    /// Causal attention within each example, with rotary positions if there are any. `qkv` comes
    /// from a [stack](crate::Model::stack) of the queries', keys' and values' matrices. `attention`
    /// is plain [`Heads`](crate::Heads), or an [`Attention`] with a sliding window or a scale.
    pub fn attention(
        &mut self,
        qkv: &Value,
        attention: impl Into<Attention>,
        rotary: Option<&Rotary>,
    ) -> Result<Value> {
        let attention = attention.into();
        let heads = attention.heads;
        attention.check()?;
        rotary.map_or(Ok(()), |rotary| rotary.check(heads))?;
        check_axis("the input of attention", qkv, heads.qkv_axis())?;
        let angles = rotary.map(|rotary| self.batch.angles(self.kernels, rotary));
        if self.purpose() == Purpose::Predict {
            let mut past = self.batch.past.pop_front();
            let tokens = &self.batch.tokens;
            let out =
                self.kernels.attend_on(&qkv.tensor, angles.as_ref(), tokens, attention, &mut past);
            self.batch.present.extend(past);
            return Ok(self.value(out, heads.query_axis()));
        }
        let rotated = match &angles {
            Some(angles) => self.kernels.rotate(&qkv.tensor, angles, heads),
            None => self.kernels.convert(&qkv.tensor, self.kernels.operands),
        };
        let input = qkv.id;
        let attended = self.kernels.attend(&rotated, &self.batch.tokens, attention);
        Ok(self.derive(attended.out.clone(), heads.query_axis(), move |pass, d_out| {
            let mut d_qkv = pass.kernels.attend_backward(&attended, &d_out);
            if let Some(angles) = angles {
                d_qkv = pass.kernels.rotate_backward(&d_qkv, &angles, heads);
            }
            pass.add_gradient(input, d_qkv);
        }))
    }

    /// `silu(gate) * up`, where `x` comes from a [stack](crate::Model::stack) of the two matrices.
    pub fn swiglu(&mut self, x: &Value) -> Result<Value> {
        self.glu(x, Activation::Silu)
    }

    /// Like [`swiglu`](Self::swiglu), with any activation.
    pub(crate) fn glu(&mut self, x: &Value, activation: Activation) -> Result<Value> {
        let axis = gated_axis(x.axis)?;
        let input = x.id;
        let x = x.tensor.clone();
        let y = self.kernels.glu(activation, &x);
        Ok(self.derive(y, axis, move |pass, dy| {
            let dx = pass.kernels.glu_backward(activation, &x, &dy);
            pass.add_gradient(input, dx);
        }))
    }

    /// `function` of every number.
    pub fn map(&mut self, x: &Value, function: Function) -> Value {
        let input = x.id;
        let axis = x.axis;
        let x = x.tensor.clone();
        let y = self.kernels.map(function, &x, axis);
        self.derive(y, axis, move |pass, dy| {
            let dx = pass.kernels.map_backward(function, &x, axis, &dy);
            pass.add_gradient(input, dx);
        })
    }

    /// `function` of every pair of numbers.
    pub fn zip(&mut self, a: &Value, b: &Value, function: Function) -> Result<Value> {
        check_axis("the second input of zip", b, a.axis)?;
        let inputs = [a.id, b.id];
        let axis = a.axis;
        let a = a.tensor.clone();
        let b = b.tensor.clone();
        let y = self.kernels.zip(function, &a, &b, axis);
        Ok(self.derive(y, axis, move |pass, dy| {
            let gradients = pass.kernels.zip_backward(function, &a, &b, axis, &dy);
            for (input, dx) in inputs.into_iter().zip(gradients) {
                pass.add_gradient(input, dx);
            }
        }))
    }

    /// `a + b`.
    pub fn add(&mut self, a: &Value, b: &Value) -> Result<Value> {
        check_axis("the second input of add", b, a.axis)?;
        let inputs = [a.id, b.id];
        let sum = self.kernels.add(&a.tensor, &b.tensor);
        Ok(self.derive(sum, a.axis, move |pass, dy| {
            for input in inputs {
                pass.add_gradient(input, dy.clone());
            }
        }))
    }

    /// Passes `x` on unchanged, and in F, I and W only calls `wait`, with that one of `passes` and
    /// the number of tokens. Benchmarks of the executor use it.
    pub(crate) fn idle<Pass: 'static>(
        &mut self,
        x: &Value,
        parameter: Parameter,
        passes: [Pass; 3],
        wait: impl Fn(Pass, usize) + 'static,
    ) -> Value {
        let input = x.id;
        let tokens = x.tensor.rows();
        let [forward, backward, weight] = passes;
        wait(forward, tokens);
        self.derive(x.tensor.clone(), x.axis, move |pass, dy| {
            wait(backward, tokens);
            pass.add_gradient(input, dy);
            pass.defer(parameter, move |_, _| wait(weight, tokens));
        })
    }
}

/// The axis of a gated unit's output, for an `input` that has the gates and then the values.
pub(super) fn gated_axis(input: Axis) -> Result<Axis> {
    input.half().ok_or_else(|| {
        Error::input("the input of swiglu must come from a stack of two equal matrices")
    })
}
