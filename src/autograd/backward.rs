//! Walking a tape back, and the weight gradients that it sets aside.

use rustc_hash::FxHashMap;

use super::{Parameter, Weights};
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Axis, Kernels, Norm, Tokens};

pub(super) type Node = Box<dyn FnOnce(&mut Reverse)>;
type WeightJob = Box<dyn FnOnce(&mut Kernels, &Tensor)>;

/// What I needs of one layer's forward pass.
pub struct Recorded {
    pub(super) nodes: Vec<Node>,
    pub(super) input: Option<(usize, Axis)>,
    pub(super) output: Option<usize>,
}

/// What one layer's I leaves: the work of W, and the losses of its heads.
#[derive(Default)]
pub struct Deferred {
    jobs: Vec<(Parameter, Tensor, WeightJob)>,
    used: Vec<Parameter>,
    losses: Vec<Tensor>,
}

/// The state of a walk back.
pub(super) struct Reverse<'a> {
    pub kernels: &'a mut Kernels,
    pub tokens: &'a Tokens,
    /// The gradient of each trained token's loss.
    pub seed: f32,
    weights: &'a Weights,
    gradients: FxHashMap<usize, Tensor>,
    deferred: Deferred,
}

impl Recorded {
    /// I: from the gradient of the layer's output to that of its input, where it has them.
    pub fn input_gradient(
        self,
        kernels: &mut Kernels,
        weights: &Weights,
        tokens: &Tokens,
        seed: f32,
        output_gradient: Option<Tensor>,
    ) -> (Option<Tensor>, Deferred) {
        let gradients = self.output.zip(output_gradient).into_iter().collect();
        let mut reverse =
            Reverse { kernels, tokens, seed, weights, gradients, deferred: Deferred::default() };
        // Each node is dropped once it has run, which frees its tensors for the next.
        for node in self.nodes.into_iter().rev() {
            node(&mut reverse);
            reverse.kernels.sites.next_operation();
        }
        let gradient = self.input.map(|(id, axis)| match reverse.take(id) {
            Some(gradient) => reverse.kernels.convert(&gradient, Dtype::F32),
            None => reverse.kernels.zeros_per_token(tokens.count(), axis.stored()),
        });
        (gradient, reverse.deferred)
    }
}

impl Deferred {
    /// The parameters that have a gradient from this pass, already or after W.
    pub fn used(&self) -> &[Parameter] {
        &self.used
    }

    /// The losses that only I computes, as statistics that `total_loss` adds up.
    pub fn take_losses(&mut self) -> Vec<Tensor> {
        std::mem::take(&mut self.losses)
    }

    /// Whether W will add to this parameter's gradient.
    pub fn owes(&self, parameter: Parameter) -> bool {
        self.jobs.iter().any(|(owed, ..)| *owed == parameter)
    }

    /// W.
    pub fn run(self, kernels: &mut Kernels) {
        self.jobs.into_iter().for_each(|(_, gradient, job)| job(kernels, &gradient));
    }
}

impl Reverse<'_> {
    /// Removes the gradient that a value has so far.
    pub fn take(&mut self, value: usize) -> Option<Tensor> {
        self.gradients.remove(&value)
    }

    /// Adds to a value's gradient. Never in place: W or another value may hold the same tensor.
    pub fn give(&mut self, value: usize, gradient: Tensor) {
        let sum = match self.take(value) {
            Some(earlier) => self.kernels.add(&earlier, &gradient),
            None => gradient,
        };
        self.gradients.insert(value, sum);
    }

    /// Hands in the statistics of a loss that F left out.
    pub fn add_loss(&mut self, stats: Tensor) {
        self.deferred.losses.push(stats);
    }

    /// A parameter's gradient, for an operation that adds to it during I. None if it is frozen.
    pub fn gradient_of(&mut self, parameter: Parameter) -> Option<Tensor> {
        let gradient = self.weights[&parameter].gradient.clone()?;
        self.deferred.used.push(parameter);
        Some(gradient)
    }

    /// Leaves to W the sum of `dy` over all tokens, for a bias or, with a norm, for its gain.
    pub fn defer_sum(&mut self, vector: Parameter, dy: &Tensor, normed: Option<(&Norm, &Tensor)>) {
        if self.weights[&vector].gradient.is_some() {
            let partials = self.kernels.partial_sums(dy, normed);
            self.defer(vector, move |kernels, sum| kernels.sum_rows(&partials, sum));
        }
    }

    /// Leaves `job`, which adds to the parameter's gradient, to W.
    pub fn defer(
        &mut self,
        parameter: Parameter,
        job: impl FnOnce(&mut Kernels, &Tensor) + 'static,
    ) {
        if let Some(gradient) = self.gradient_of(parameter) {
            self.deferred.jobs.push((parameter, gradient, Box::new(job)));
        }
    }
}
