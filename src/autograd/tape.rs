//! The record of one layer's forward pass.

use std::marker::PhantomData;

use super::backward::{BackwardOperation, BackwardPass, RecordedInput};
use super::{Batch, Parameter, PassInfo, Purpose, Recorded, Weight, Weights};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Axis, HeadBlocks, Kernels};

/// A row of numbers for each token of a microbatch. It means something only on its own tape.
#[derive(Clone)]
pub struct Value {
    pub(super) id: usize,
    pub(super) tensor: Tensor,
    pub(super) axis: Axis,
    /// This keeps a layer from handing a value to another layer through a lock, where its gradient
    /// would be lost.
    not_send: PhantomData<*const ()>,
}

impl Value {
    /// How many numbers a row has.
    pub fn width(&self) -> usize {
        self.axis.size()
    }
}

/// What a layer's forward pass leaves.
pub struct Traced {
    /// The residual stream, in f32. The last layer has none.
    pub output: Option<Tensor>,
    /// For each loss, statistics that `total_loss` adds up. In training, those of an output head
    /// come from I instead.
    pub losses: Vec<Tensor>,
    /// In a batch of pairs, each head's statistics go here instead, in training too.
    pub pair_stats: Vec<Tensor>,
    /// The heads that I will run.
    pub heads: Vec<HeadBlocks>,
    /// The last token's logits, in a prediction.
    pub logits: Option<Tensor>,
    pub recorded: Recorded,
}

/// The operations that a layer is written in. Each records what its gradients need, so a model is
/// written forward only and runs under every layout and schedule.
pub struct Tape<'a> {
    pub(super) kernels: &'a mut Kernels,
    pub(super) batch: &'a mut Batch,
    pub(super) losses: Vec<Tensor>,
    pub(super) pair_stats: Vec<Tensor>,
    pub(super) heads: Vec<HeadBlocks>,
    pub(super) logits: Option<Tensor>,
    pub(super) weights: &'a Weights,
    pub(super) declared: &'a [Parameter],
    operations: Vec<BackwardOperation>,
    pub(super) ending: Option<BackwardOperation>,
    /// How many values it has made, which is also the id of the last.
    values: usize,
}

impl<'a> Tape<'a> {
    /// Runs `layer`, which may use only the `declared` parameters. Its input and its output, where
    /// it has them, have the axis `stream` of the residual stream.
    pub(crate) fn trace(
        kernels: &'a mut Kernels,
        weights: &'a Weights,
        declared: &'a [Parameter],
        batch: &'a mut Batch,
        input: Option<Tensor>,
        stream: Axis,
        layer: impl FnOnce(&mut Tape, Option<Value>) -> Result<Option<Value>>,
    ) -> Result<Traced> {
        let mut tape = Self {
            kernels,
            batch,
            losses: Vec::new(),
            pair_stats: Vec::new(),
            heads: Vec::new(),
            logits: None,
            weights,
            declared,
            operations: Vec::new(),
            ending: None,
            values: 0,
        };
        let input = input.map(|tensor| tape.value(tensor, stream));
        let input_id = input.as_ref().map(|value| value.id);
        let output = layer(&mut tape, input)?;
        if let Some(output) = &output {
            check_axis("the layer's output", output, stream)?;
        }
        let recorded = Recorded {
            operations: tape.operations,
            ending: tape.ending,
            input: input_id.map(|id| RecordedInput { id, axis: stream }),
            output: output.as_ref().map(|value| value.id),
        };
        // The output may have to go to another worker, so a repeated row or a slice of columns is
        // copied into a contiguous tensor.
        let output = output.map(|Value { tensor, .. }| {
            if tensor.is_contiguous() {
                tape.kernels.convert(&tensor, Dtype::F32)
            } else {
                tape.kernels.copy(&tensor, Dtype::F32)
            }
        });
        let Tape { losses, pair_stats, heads, logits, .. } = tape;
        Ok(Traced { output, losses, pair_stats, heads, logits, recorded })
    }

    /// Where in the job this pass is. A layer may branch on it.
    pub fn place(&self) -> PassInfo {
        self.batch.place
    }

    /// The ids of the microbatch, its examples end to end. A layer may branch on them.
    pub fn token_ids(&self) -> &[u32] {
        self.batch.tokens.packed.ids()
    }

    /// For each token, the id that should follow it, or `None` where nothing is trained.
    pub fn targets(&self) -> &[Option<u32>] {
        self.batch.tokens.packed.targets()
    }

    pub(super) fn purpose(&self) -> Purpose {
        self.batch.purpose
    }

    pub(super) fn value(&mut self, tensor: Tensor, axis: Axis) -> Value {
        self.values += 1;
        self.kernels.sites.next_operation();
        Value { id: self.values, tensor, axis, not_send: PhantomData }
    }

    pub(super) fn matrix(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let weight = self.weight(operation, parameter)?;
        if weight.working.rows() <= 1 {
            return Err(Error::input(format!(
                "{operation} needs a matrix, and was given a vector"
            )));
        }
        Ok(weight)
    }

    pub(super) fn vector(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let weight = self.weight(operation, parameter)?;
        if weight.working.rows() != 1 {
            return Err(Error::input(format!(
                "{operation} needs a vector, and was given a matrix"
            )));
        }
        Ok(weight)
    }

    fn weight(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let declared = self.declared.contains(&parameter);
        self.weights.get(&parameter).filter(|_| declared).ok_or_else(|| {
            Error::input(format!("{operation} uses a parameter that its layer does not list"))
        })
    }

    /// Keeps `backward`, and with it the tensors that it holds, unless nothing is trained.
    pub(super) fn record(&mut self, backward: impl FnOnce(&mut BackwardPass) + 'static) {
        if self.purpose() == Purpose::Train {
            self.operations.push(Box::new(backward));
        }
    }

    /// Makes a new value and records its backward pass. `backward` gets the value's gradient, and
    /// never runs if no loss depends on it.
    pub(super) fn derive(
        &mut self,
        tensor: Tensor,
        axis: Axis,
        backward: impl FnOnce(&mut BackwardPass, Tensor) + 'static,
    ) -> Value {
        let value = self.value(tensor, axis);
        let id = value.id;
        self.record(move |pass| {
            if let Some(gradient) = pass.take_gradient(id) {
                backward(pass, gradient);
            }
        });
        value
    }
}

pub(super) fn check_axis(what: &str, value: &Value, expected: Axis) -> Result<()> {
    if value.axis.fits(expected) {
        return Ok(());
    }
    let hint = if value.axis.size() == expected.size() {
        ". For attention, declare matrices with `query_axis` and `key_axis` of Heads"
    } else {
        ""
    };
    Err(Error::input(format!("{what} is {} wide, where {expected} is needed{hint}", value.axis)))
}
