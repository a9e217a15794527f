//! The record of one layer's forward pass.

use std::collections::VecDeque;
use std::marker::PhantomData;

use super::backward::{Node, Reverse};
use super::{Parameter, Recorded, Weight, Weights};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Tensor};
use crate::ids::{Microbatch, Replica, Step};
use crate::kernels::{Axis, HeadBlocks, Kernels, Packed, Past, Rotary, Tokens};

/// What a forward pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Train,
    Evaluate,
    /// The head gives the last token's logits instead of a loss.
    Predict,
}

/// Where in a job a forward pass is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// The step under way, or in an evaluation the last one done.
    pub step: Step,
    /// The replica that runs the pass.
    pub replica: Replica,
    /// Which of the replica's passes this is.
    pub microbatch: Microbatch,
}

/// A microbatch on a device, and what its layers share.
pub struct Batch {
    pub tokens: Tokens,
    purpose: Purpose,
    place: Place,
    angles: Vec<(Rotary, Tensor)>,
    /// For a prediction, what each attention has seen of the text, in the order of their use.
    pub past: VecDeque<Past>,
    /// The same with this batch's tokens added.
    pub present: VecDeque<Past>,
}

impl Batch {
    pub fn upload(kernels: &mut Kernels, packed: &Packed, purpose: Purpose, place: Place) -> Self {
        kernels.reserve_tokens(packed.ids().len());
        let (angles, past, present) = Default::default();
        Self { tokens: kernels.upload_tokens(packed), purpose, place, angles, past, present }
    }

    pub(super) fn angles(&mut self, kernels: &mut Kernels, rotary: &Rotary) -> Tensor {
        if let Some((_, angles)) = self.angles.iter().find(|(known, _)| known.is(rotary)) {
            return angles.clone();
        }
        let angles = kernels.angles(rotary, &self.tokens);
        self.angles.push((rotary.clone(), angles.clone()));
        angles
    }
}

/// A row of numbers for each token of a microbatch. It means something only on its own tape.
#[derive(Clone)]
pub struct Value {
    pub(super) id: usize,
    pub(super) tensor: Tensor,
    pub(super) axis: Axis,
    /// Keeps a layer from handing it to another through a lock, where its gradient would be lost.
    not_send: PhantomData<*const ()>,
}

impl Value {
    /// The numbers in a row.
    pub fn width(&self) -> usize {
        self.axis.size()
    }
}

/// What a layer's forward pass leaves.
pub struct Traced {
    /// The residual stream, in f32. None after the last layer.
    pub output: Option<Tensor>,
    /// For each loss, statistics that `total_loss` adds up. In training, a head's come from I.
    pub losses: Vec<Tensor>,
    /// The heads that I will run.
    pub heads: Vec<HeadBlocks>,
    pub logits: Option<Tensor>,
    pub recorded: Recorded,
}

/// The operations that a layer is written in. Each records what its gradients need, so a model is
/// written forward only and runs under every layout and schedule.
pub struct Tape<'a> {
    pub(super) kernels: &'a mut Kernels,
    pub(super) batch: &'a mut Batch,
    pub(super) losses: Vec<Tensor>,
    pub(super) heads: Vec<HeadBlocks>,
    pub(super) logits: Option<Tensor>,
    weights: &'a Weights,
    declared: &'a [Parameter],
    nodes: Vec<Node>,
    values: usize,
}

impl<'a> Tape<'a> {
    /// Runs `layer`, which may use only the `declared` parameters. Its input and its output, where
    /// it has them, lie along `stream`.
    pub(crate) fn trace(
        kernels: &'a mut Kernels,
        (weights, declared): (&'a Weights, &'a [Parameter]),
        batch: &'a mut Batch,
        (input, stream): (Option<Tensor>, Axis),
        layer: impl FnOnce(&mut Tape, Option<Value>) -> Result<Option<Value>>,
    ) -> Result<Traced> {
        let mut tape = Self {
            kernels,
            batch,
            losses: Vec::new(),
            heads: Vec::new(),
            logits: None,
            weights,
            declared,
            nodes: Vec::new(),
            values: 0,
        };
        let input = input.map(|tensor| tape.value(tensor, stream));
        let input_id = input.as_ref().map(|value| value.id);
        let output = layer(&mut tape, input)?;
        if let Some(output) = &output {
            check_axis("the layer's output", output, stream)?;
        }
        let recorded = Recorded {
            nodes: tape.nodes,
            input: input_id.map(|id| (id, stream)),
            output: output.as_ref().map(|value| value.id),
        };
        // It may have to travel, which a repeated row or a slice of columns cannot.
        let output = output.map(|Value { tensor, .. }| match tensor.is_contiguous() {
            true => tape.kernels.convert(&tensor, Dtype::F32),
            false => tape.kernels.copy(&tensor, Dtype::F32),
        });
        Ok(Traced { output, losses: tape.losses, heads: tape.heads, logits: tape.logits, recorded })
    }

    /// Where in the job this pass is. A layer may branch on it.
    pub fn place(&self) -> Place {
        self.batch.place
    }

    /// The ids of the microbatch, its examples end to end. A layer may branch on them.
    pub fn token_ids(&self) -> &[u32] {
        self.batch.tokens.packed.ids()
    }

    /// For each of those, the id that should follow it, or `None` where nothing is trained.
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
        let wrong = || Error::input(format!("{operation} needs a matrix, and was given a vector"));
        Some(self.weight(operation, parameter)?)
            .filter(|weight| weight.working.rows() > 1)
            .ok_or_else(wrong)
    }

    pub(super) fn vector(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let wrong = || Error::input(format!("{operation} needs a vector, and was given a matrix"));
        Some(self.weight(operation, parameter)?)
            .filter(|weight| weight.working.rows() == 1)
            .ok_or_else(wrong)
    }

    fn weight(&self, operation: &str, parameter: Parameter) -> Result<&'a Weight> {
        let declared = self.declared.contains(&parameter);
        self.weights.get(&parameter).filter(|_| declared).ok_or_else(|| {
            Error::input(format!("{operation} uses a parameter that its layer does not list"))
        })
    }

    /// Keeps `backward`, and with it the tensors that it holds, unless nothing is trained.
    pub(super) fn record(&mut self, backward: impl FnOnce(&mut Reverse) + 'static) {
        if self.purpose() == Purpose::Train {
            self.nodes.push(Box::new(backward));
        }
    }

    /// A new value. `backward` gets its gradient, and never runs if no loss depends on it.
    pub(super) fn derive(
        &mut self,
        tensor: Tensor,
        axis: Axis,
        backward: impl FnOnce(&mut Reverse, Tensor) + 'static,
    ) -> Value {
        let value = self.value(tensor, axis);
        let id = value.id;
        self.record(move |reverse| {
            if let Some(gradient) = reverse.take(id) {
                backward(reverse, gradient);
            }
        });
        value
    }
}

pub(super) fn check_axis(what: &str, value: &Value, expected: Axis) -> Result<()> {
    match value.axis.fits(expected) {
        true => Ok(()),
        false => {
            let hint = match value.axis.size() == expected.size() {
                true => {
                    ". For attention, declare matrices with `query_axis` and `key_axis` of Heads"
                }
                false => "",
            };
            Err(Error::input(format!(
                "{what} is {} wide, where {expected} is needed{hint}",
                value.axis
            )))
        }
    }
}
