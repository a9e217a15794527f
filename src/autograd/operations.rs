//! The operations of a tape, each with its backward pass beside it.

use std::time::Duration;

use super::tape::check_axis;
use super::{Parameter, Purpose, Tape, Value, Weight};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::matmul::{Addend, Order};
use crate::kernels::{Function, Head, Heads, Norm, Rotary};

impl<'a> Tape<'a> {
    /// Each token's row of `table`. The row of `padding_id` is not trained.
    pub fn embed(&mut self, table: Parameter, padding_id: Option<u32>) -> Result<Value> {
        let weight = self.vocabulary_matrix("embed", table)?;
        let y = self.kernels.embed(&self.batch.tokens, &weight.working);
        Ok(self.derive(y, weight.cols, move |reverse, dy| {
            let tokens = reverse.tokens.clone();
            reverse.defer(table, move |kernels, d_table| {
                kernels.embed_backward(&tokens, &dy, padding_id, d_table);
            });
        }))
    }

    /// `x` times the transpose of `matrix`.
    pub fn linear(&mut self, x: &Value, matrix: Parameter) -> Result<Value> {
        self.product(x, matrix, None)
    }

    /// The same plus `residual`, in one pass and in f32.
    pub fn linear_onto(&mut self, x: &Value, matrix: Parameter, residual: &Value) -> Result<Value> {
        self.product(x, matrix, Some(residual))
    }

    fn product(&mut self, x: &Value, matrix: Parameter, residual: Option<&Value>) -> Result<Value> {
        let weight = self.matrix("linear", matrix)?;
        check_axis("the input of linear", x, weight.cols)?;
        residual.map_or(Ok(()), |residual| check_axis("the residual", residual, weight.rows))?;
        let (operands, w) = (self.kernels.operands, weight.working.clone());
        let (input, x) = (x.id, self.kernels.convert(&x.tensor, operands));
        let (dtype, addend) = match residual {
            Some(residual) => (Dtype::F32, Addend::Residual(&residual.tensor)),
            None => (operands, Addend::Nothing),
        };
        let y = self.kernels.per_token(dtype, x.rows(), w.rows());
        self.kernels.matmul(Order::Nt, &x, &w, addend, &y);

        let residual = residual.map(|residual| residual.id);
        Ok(self.derive(y, weight.rows, move |reverse, dy| {
            residual.into_iter().for_each(|residual| reverse.give(residual, dy.clone()));
            let dy = reverse.kernels.convert(&dy, operands);
            let dx = reverse.kernels.per_token(operands, x.rows(), x.cols());
            reverse.kernels.matmul(Order::Nn, &dy, &w, Addend::Nothing, &dx);
            reverse.give(input, dx);
            reverse.defer(matrix, move |kernels, dw| {
                kernels.matmul(Order::Tn, &dy, &x, Addend::Output, dw)
            });
        }))
    }

    /// RMSNorm, with the vector `gain` as its weight.
    pub fn rms_norm(&mut self, x: &Value, gain: Parameter, eps: f32) -> Result<Value> {
        let weight = self.weight("rms_norm", gain)?;
        if weight.working.rows() != 1 {
            return Err(Error::input("rms_norm needs a vector, and was given a matrix"));
        }
        check_axis("the input of rms_norm", x, weight.cols)?;
        let norm =
            Norm { x: x.tensor.clone(), weight: weight.working.clone(), width: x.width(), eps };
        let (input, y) = (x.id, self.kernels.rms_norm(&norm));
        Ok(self.derive(y, x.axis, move |reverse, dy| {
            let earlier = reverse.take(input);
            let (dx, partials) = reverse.kernels.rms_norm_backward(&norm, &dy, earlier.as_ref());
            reverse.give(input, dx);
            reverse.defer(gain, move |kernels, d_gain| kernels.sum_rows(&partials, d_gain));
        }))
    }

    /// Causal attention with rotary positions, within each example. `qkv` comes from a
    /// [stack](crate::Model::stack) of the queries', keys' and values' matrices.
    pub fn attention(&mut self, qkv: &Value, heads: Heads, rotary: &Rotary) -> Result<Value> {
        heads.check()?;
        if rotary.head_dim() != heads.dim {
            let pairs = rotary.head_dim() / 2;
            return Err(Error::input(format!("{pairs} rotary frequencies do not suit {heads:?}")));
        }
        check_axis("the input of attention", qkv, heads.qkv_axis())?;
        let angles = self.batch.angles(self.kernels, rotary);
        let turned = self.kernels.rotate(&qkv.tensor, &angles, heads);
        let attended = self.kernels.attend(&turned, &self.batch.tokens, heads);
        let input = qkv.id;
        Ok(self.derive(attended.out.clone(), heads.query_axis(), move |reverse, d_out| {
            let d_turned = reverse.kernels.attend_backward(&attended, &d_out);
            let d_qkv = reverse.kernels.rotate_backward(&d_turned, &angles, heads);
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

    /// `a + b`.
    pub fn add(&mut self, a: &Value, b: &Value) -> Result<Value> {
        check_axis("the second input of add", b, a.axis)?;
        let (inputs, sum) = ([a.id, b.id], self.kernels.add(&a.tensor, &b.tensor));
        Ok(self.derive(sum, a.axis, move |reverse, dy| {
            inputs.into_iter().for_each(|input| reverse.give(input, dy.clone()));
        }))
    }

    /// Adds to each trained token's loss the cross-entropy of the logits `x` times the transpose of
    /// `matrix`. The matrix gets its gradient during I, from the same recomputed logits as `x`.
    pub fn cross_entropy(&mut self, x: &Value, matrix: Parameter) -> Result<()> {
        let weight = self.vocabulary_matrix("cross_entropy", matrix)?;
        check_axis("the input of cross_entropy", x, weight.cols)?;
        let (input, x) = (x.id, self.kernels.convert(&x.tensor, self.kernels.operands));
        let head = Head { x, weight: weight.working.clone(), vocabulary: weight.rows.size() };
        if self.purpose() == Purpose::Predict {
            self.logits = Some(self.kernels.last_logits(&head));
            return Ok(());
        }
        let stats = self.kernels.cross_entropy(&head, &self.batch.tokens);
        self.losses.push(stats.clone());
        self.record(move |reverse| {
            let (d_matrix, tokens, seed) =
                (reverse.gradient_of(matrix), reverse.tokens, reverse.seed);
            let dx = reverse.kernels.cross_entropy_backward(&head, tokens, &stats, seed, &d_matrix);
            reverse.give(input, dx);
        });
        Ok(())
    }

    /// Adds to each trained token's loss `weight` times the sum of its row of `x`. Any layer may.
    ///
    /// A step's loss is the mean over all trained tokens of its batch, so nothing needs dividing
    /// by a number of microbatches or replicas, or multiplying by a loss scale.
    pub fn add_loss(&mut self, x: &Value, weight: f32) {
        let stats = self.kernels.sum_loss(&x.tensor, &self.batch.tokens, weight);
        self.losses.push(stats);
        let (input, axis) = (x.id, x.axis);
        self.record(move |reverse| {
            let dx = reverse.kernels.sum_loss_backward(axis, reverse.tokens, weight * reverse.seed);
            reverse.give(input, dx);
        });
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

    fn matrix(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let weight = self.weight(operation, parameter)?;
        match weight.working.rows() {
            1 => Err(Error::input(format!("{operation} needs a matrix, and was given a vector"))),
            _ => Ok(weight),
        }
    }

    /// A matrix that has a row for every id and target of the microbatch.
    fn vocabulary_matrix(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let (weight, largest) =
            (self.matrix(operation, parameter)?, self.batch.tokens.packed.largest_id());
        let rows = weight.rows;
        match rows.fits(rows.size().into()) && (largest as usize) < rows.size() {
            true => Ok(weight),
            false => Err(Error::input(format!(
                "{operation} has {rows} rows, none for the token id {largest}"
            ))),
        }
    }
}
