//! Walking a tape back, and the weight gradients that it sets aside.

use rustc_hash::FxHashMap;

use super::{Parameter, Weights};
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Axis, Kernels, Norm, Tokens};

/// The backward pass of one operation.
pub(super) type BackwardOperation = Box<dyn FnOnce(&mut BackwardPass)>;

/// Work that W does for one parameter.
struct DeferredWork {
    parameter: Parameter,
    gradient: Tensor,
    add_to_gradient: GradientWork,
}

/// Adds to the gradient that it is given.
type GradientWork = Box<dyn FnOnce(&mut Kernels, &Tensor)>;

/// The value that a layer was given.
pub(super) struct RecordedInput {
    pub id: usize,
    pub axis: Axis,
}

/// What I needs of one layer's forward pass.
pub struct Recorded {
    pub(super) operations: Vec<BackwardOperation>,
    pub(super) input: Option<RecordedInput>,
    /// The id of the value that the layer returned.
    pub(super) output: Option<usize>,
    /// The backward pass of an end that ran in pieces. It comes before all `operations`.
    pub(super) ending: Option<BackwardOperation>,
}

/// What one layer's I leaves: the work of W, and the losses of its heads.
#[derive(Default)]
pub struct Deferred {
    work: Vec<DeferredWork>,
    used: Vec<Parameter>,
    losses: Vec<Tensor>,
}

/// The state of I as it walks a tape back.
pub(super) struct BackwardPass<'a> {
    pub kernels: &'a mut Kernels,
    pub tokens: &'a Tokens,
    /// The gradient of each trained token's loss.
    pub seed: f32,
    pub weights: &'a Weights,
    /// The gradient so far of each value, by its id.
    gradients: FxHashMap<usize, Tensor>,
    deferred: Deferred,
}

impl Recorded {
    /// Runs I, which takes the gradient of the layer's output to that of its input. The last layer
    /// has no output, and the first has no input.
    pub fn input_gradient(
        self,
        kernels: &mut Kernels,
        weights: &Weights,
        tokens: &Tokens,
        seed: f32,
        output_gradient: Option<Tensor>,
    ) -> (Option<Tensor>, Deferred) {
        let gradients = self.output.zip(output_gradient).into_iter().collect();
        let mut pass = BackwardPass {
            kernels,
            tokens,
            seed,
            weights,
            gradients,
            deferred: Deferred::default(),
        };
        if let Some(ending) = self.ending {
            ending(&mut pass);
        }
        // Each operation is dropped once it has run, which frees its tensors for the next.
        for operation in self.operations.into_iter().rev() {
            operation(&mut pass);
            pass.kernels.sites.next_operation();
        }
        let gradient = self.input.map(|RecordedInput { id, axis }| match pass.take_gradient(id) {
            Some(gradient) => pass.kernels.convert(&gradient, Dtype::F32),
            None => pass.kernels.zeros_per_token(tokens.count(), axis.stored()),
        });
        (gradient, pass.deferred)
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
        self.work.iter().any(|work| work.parameter == parameter)
    }

    /// Runs W.
    pub fn run(self, kernels: &mut Kernels) {
        for work in self.work {
            (work.add_to_gradient)(kernels, &work.gradient);
        }
    }
}

impl BackwardPass<'_> {
    /// Removes the gradient that a value has so far.
    pub fn take_gradient(&mut self, value: usize) -> Option<Tensor> {
        self.gradients.remove(&value)
    }

    /// Adds to a value's gradient. This never works in place, because W or another value may hold
    /// the same tensor.
    pub fn add_gradient(&mut self, value: usize, gradient: Tensor) {
        let sum = match self.take_gradient(value) {
            Some(earlier) => self.kernels.add(&earlier, &gradient),
            None => gradient,
        };
        self.gradients.insert(value, sum);
    }

    /// Keeps the statistics of a loss that F left for I to compute.
    pub fn add_loss(&mut self, stats: Tensor) {
        self.deferred.losses.push(stats);
    }

    /// A parameter's gradient, for an operation that adds to it during I. None if it is frozen.
    pub fn gradient_of(&mut self, parameter: Parameter) -> Option<Tensor> {
        let gradient = self.weights[&parameter].gradient.clone()?;
        self.deferred.used.push(parameter);
        Some(gradient)
    }

    /// Notes that a nested pass has added to the gradients of `parameters`.
    pub fn note_used(&mut self, parameters: &[Parameter]) {
        self.deferred.used.extend(parameters);
    }

    /// Leaves the gradient of a bias to W. That is the sum of `dy` over all tokens.
    pub fn defer_bias(&mut self, bias: Parameter, dy: &Tensor) {
        self.defer_sum(bias, |kernels| kernels.bias_partial_sums(dy));
    }

    /// Leaves the gradient of a norm's gain to W, given the `stats` of the norm's backward pass.
    pub fn defer_gain(&mut self, gain: Parameter, dy: &Tensor, norm: &Norm, stats: &Tensor) {
        self.defer_sum(gain, |kernels| kernels.gain_partial_sums(dy, norm, stats));
    }

    /// Unless `vector` is frozen, makes its partial sums now and leaves adding them up to W.
    fn defer_sum(&mut self, vector: Parameter, partial_sums: impl FnOnce(&mut Kernels) -> Tensor) {
        if self.weights[&vector].gradient.is_some() {
            let partials = partial_sums(self.kernels);
            self.defer(vector, move |kernels, sum| kernels.sum_rows(&partials, sum));
        }
    }

    /// Leaves `work`, which adds to the parameter's gradient, to W.
    pub fn defer(
        &mut self,
        parameter: Parameter,
        work: impl FnOnce(&mut Kernels, &Tensor) + 'static,
    ) {
        if let Some(gradient) = self.gradient_of(parameter) {
            self.deferred.work.push(DeferredWork {
                parameter,
                gradient,
                add_to_gradient: Box::new(work),
            });
        }
    }
}
