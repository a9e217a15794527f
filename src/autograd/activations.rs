//! Operations without parameters, each with its backward pass beside it.

use std::time::Duration;

use super::tape::check_axis;
use super::{Parameter, Purpose, Tape, Value};
use crate::error::{Error, Result};
use crate::kernels::{Function, Heads, Rotary};

impl Tape<'_> {
    /// Causal attention within each example, with rotary positions if there are any. `qkv` comes
    /// from a [stack](crate::Model::stack) of the queries', keys' and values' matrices.
    pub fn attention(
        &mut self,
        qkv: &Value,
        heads: Heads,
        rotary: Option<&Rotary>,
    ) -> Result<Value> {
        heads.check()?;
        if let Some(pairs) =
            rotary.map(|rotary| rotary.head_dim() / 2).filter(|pairs| 2 * pairs != heads.dim)
        {
            return Err(Error::input(format!("{pairs} rotary frequencies do not suit {heads:?}")));
        }
        check_axis("the input of attention", qkv, heads.qkv_axis())?;
        let angles = rotary.map(|rotary| self.batch.angles(self.kernels, rotary));
        let turned = match &angles {
            Some(angles) => self.kernels.rotate(&qkv.tensor, angles, heads),
            None => self.kernels.convert(&qkv.tensor, self.kernels.operands),
        };
        if self.purpose() == Purpose::Predict {
            let mut past = self.batch.past.pop_front();
            let out = self.kernels.attend_on(&turned, &self.batch.tokens, heads, &mut past);
            self.batch.present.extend(past);
            return Ok(self.value(out, heads.query_axis()));
        }
        let (input, attended) = (qkv.id, self.kernels.attend(&turned, &self.batch.tokens, heads));
        Ok(self.derive(attended.out.clone(), heads.query_axis(), move |reverse, d_out| {
            let mut d_qkv = reverse.kernels.attend_backward(&attended, &d_out);
            if let Some(angles) = angles {
                d_qkv = reverse.kernels.rotate_backward(&d_qkv, &angles, heads);
            }
            reverse.give(input, d_qkv);
        }))
    }

    /// `silu(gate) * up`, where `x` comes from a [stack](crate::Model::stack) of the two matrices.
    pub fn swiglu(&mut self, x: &Value) -> Result<Value> {
        let axis = x.axis.half().ok_or_else(|| {
            Error::input("the input of swiglu must come from a stack of two equal matrices")
        })?;
        let (input, x) = (x.id, x.tensor.clone());
        let y = self.kernels.swiglu(&x);
        Ok(self.derive(y, axis, move |reverse, dy| {
            let dx = reverse.kernels.swiglu_backward(&x, &dy);
            reverse.give(input, dx);
        }))
    }

    /// `function` of every number.
    pub fn map(&mut self, x: &Value, function: Function) -> Value {
        let (input, axis, x) = (x.id, x.axis, x.tensor.clone());
        let y = self.kernels.map(function, &x, axis);
        self.derive(y, axis, move |reverse, dy| {
            let dx = reverse.kernels.map_backward(function, &x, axis, &dy);
            reverse.give(input, dx);
        })
    }

    /// `function` of every pair of numbers.
    pub fn zip(&mut self, a: &Value, b: &Value, function: Function) -> Result<Value> {
        check_axis("the second input of zip", b, a.axis)?;
        let (inputs, axis, both) = ([a.id, b.id], a.axis, [a.tensor.clone(), b.tensor.clone()]);
        let y = self.kernels.zip(function, both.each_ref(), axis);
        Ok(self.derive(y, axis, move |reverse, dy| {
            let gradients = reverse.kernels.zip_backward(function, both.each_ref(), axis, &dy);
            inputs.into_iter().zip(gradients).for_each(|(input, dx)| reverse.give(input, dx));
        }))
    }

    /// `a + b`.
    pub fn add(&mut self, a: &Value, b: &Value) -> Result<Value> {
        check_axis("the second input of add", b, a.axis)?;
        let (inputs, sum) = ([a.id, b.id], self.kernels.add(&a.tensor, &b.tensor));
        Ok(self.derive(sum, a.axis, move |reverse, dy| {
            inputs.into_iter().for_each(|input| reverse.give(input, dy.clone()));
        }))
    }

    /// Passes `x` on, and in place of F, I and W only waits. Benchmarks of the executor use it.
    pub(crate) fn idle(&mut self, x: &Value, parameter: Parameter, times: [Duration; 3]) -> Value {
        let (input, [forward, backward, weight]) = (x.id, times);
        std::thread::sleep(forward);
        self.derive(x.tensor.clone(), x.axis, move |reverse, dy| {
            std::thread::sleep(backward);
            reverse.give(input, dy);
            reverse.defer(parameter, move |_, _| std::thread::sleep(weight));
        })
    }
}
