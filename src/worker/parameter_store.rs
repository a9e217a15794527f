//! The parameters on one device: the working weights and gradients of the layers that it holds, and
//! the master weights and optimizer state of the shards that it owns.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use sha2::{Digest, Sha256};

use super::context::WorkerContext;
use super::protocol::Verdict;
use super::setup::Setup;
use super::weight_server::{StartingValues, WeightRequest};
use crate::autograd::{Parameter, Weights};
use crate::error::Result;
use crate::gpu::{Dtype, Scale, Tensor};
use crate::kernels::{Kernels, Scales, Site};
use crate::model::Role;
use crate::optim::{Fragment, Shards, Update};
use crate::ranges::blocks;

/// How many numbers are read back at a time for a hash, which bounds the staging memory.
const HASH_CHUNK_LEN: usize = 4 << 20;

pub(super) struct ParameterStore {
    weights: Weights,
    shards: Shards,
    loss_scale: f32,
    /// The update that the working weights already hold, although its verdict has not come yet.
    guess: Option<Update>,
}

/// What applying a verdict means for the rest of the worker.
pub(super) struct VerdictEffects {
    /// The forward passes since the guess ran on the wrong weights, and must run again.
    pub guess_was_wrong: bool,
    /// The other replicas need this worker's shards of the working weights again.
    pub weights_changed: bool,
}

impl ParameterStore {
    /// Makes a store without parameters.
    pub fn new(setup: &Setup) -> Self {
        Self {
            weights: Weights::new(),
            shards: Shards::new(setup.rule, !setup.plan.barrier),
            loss_scale: setup.first_scale,
            guess: None,
        }
    }

    /// Uploads a segment of a parameter, with the optimizer state that this worker owns of it. The
    /// first segment allocates the whole parameter.
    pub fn load(
        &mut self,
        context: &mut WorkerContext,
        request: &WeightRequest,
        start: &StartingValues,
    ) -> Result<()> {
        let &WeightRequest { parameter, ref segment, .. } = request;
        if !self.weights.contains_key(&parameter) {
            self.allocate(context, parameter, start.scale_exponent);
        }
        let spec = context.assignment.setup.model.spec(parameter);
        let kernels = &mut context.kernels;
        let master =
            spec.upload(kernels, parameter, &self.weights[&parameter], segment, &start.values)?;
        let first = spec.stored_range_of(segment).start;
        for (numbers, moments) in request.owned.iter().zip(&start.moments) {
            let master = master.as_ref().expect("a weight that is trained is dense");
            let mut tensors =
                vec![bytemuck::cast_slice(&master[numbers.start - first..][..numbers.len()])];
            tensors.extend(moments.iter().map(|bytes| &bytes[..]));
            let part = Fragment { parameter, numbers: numbers.clone() };
            self.shards.load(kernels, &part, &tensors, start.updates);
        }
        Ok(())
    }

    /// In f16, a frozen weight takes the scale with `frozen_exponent`, which suits its values. A
    /// trained one takes the job's scale for it, which follows the weight as it changes.
    fn allocate(
        &mut self,
        context: &mut WorkerContext,
        parameter: Parameter,
        frozen_exponent: Option<i32>,
    ) {
        let WorkerContext { assignment, kernels, .. } = context;
        let spec = assignment.setup.model.spec(parameter);
        let mut weight = spec.allocate_in(assignment.weight_residence(parameter), kernels, true);
        if spec.working_dtype(kernels.operands) == Dtype::F16 {
            weight.working.set_scale(match frozen_exponent {
                Some(exponent) => Scale::power_of_two(exponent),
                None => kernels.sites.scale_of(Site::Weight(parameter.0)),
            });
        }
        let decay = if spec.role == Role::Matrix { assignment.setup.weight_decay } else { 0.0 };
        for fragment in assignment.owned_fragments(parameter) {
            self.shards.own(
                kernels,
                fragment,
                &weight,
                assignment.state_residence(parameter),
                decay,
            );
        }
        self.weights.insert(parameter, weight);
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    pub fn shards(&self) -> &Shards {
        &self.shards
    }

    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    /// Whether the working weights hold a guessed update that no verdict has confirmed yet.
    pub fn awaits_verdict(&self) -> bool {
        self.guess.is_some()
    }

    pub fn working_weights(&self, fragments: &[Fragment]) -> Vec<Tensor> {
        let working = |fragment: &Fragment| {
            self.weights[&fragment.parameter].working.dense().flat(&fragment.numbers)
        };
        fragments.iter().map(working).collect()
    }

    pub fn gradient(&self, fragment: &Fragment) -> Tensor {
        let gradient = self.weights[&fragment.parameter].gradient.as_ref();
        gradient.expect("a bucket holds only trained weights").flat(&fragment.numbers)
    }

    /// Puts a guessed update into the working weights. The master weights and the optimizer state
    /// stay as they are, so a verdict can undo it.
    pub fn apply_guess(&mut self, context: &mut WorkerContext, guess: &Update) {
        let start = Instant::now();
        self.shards.preview(&mut context.kernels, guess);
        context.submit("provisional update", start);
        self.guess = Some(guess.clone());
    }

    /// Ends a step: undoes a wrong guess, commits the verdict's update, and clears the gradients.
    pub fn apply_verdict(
        &mut self,
        context: &mut WorkerContext,
        verdict: &Verdict,
    ) -> VerdictEffects {
        let start = Instant::now();
        let kernels = &mut context.kernels;
        let guess = self.guess.take();
        let guess_was_wrong =
            guess.is_some() && (guess != verdict.update || verdict.scales.is_some());
        if guess_was_wrong {
            // Overflows that happened on the wrong weights mean nothing.
            drop(kernels.stream.take_flags());
        }
        let is_rescaled = match &verdict.scales {
            Some(scales) => self.adopt_scales(kernels, scales.clone()),
            None => false,
        };
        // A step without an update rewrites the working weights too. That raises the overflow flag
        // again for any weight that still does not fit its scale.
        if guess_was_wrong || is_rescaled || verdict.update.is_none() {
            self.shards.restore(kernels);
        }
        if let Some(update) = &verdict.update {
            self.shards.commit(kernels, update);
        }
        for gradient in self.weights.values().filter_map(|weight| weight.gradient.as_ref()) {
            kernels.stream.clear(gradient);
        }
        context.submit("update", start);
        self.loss_scale = verdict.next_scale;

        // The weights of a guess that was right have been handed out already.
        let is_new_update = guess.is_none() && verdict.update.is_some();
        VerdictEffects {
            guess_was_wrong,
            weights_changed: guess_was_wrong || is_rescaled || is_new_update,
        }
    }

    /// Changes the scales of f16 tensors between two steps, for an evaluation. Returns whether the
    /// other replicas need this worker's shards of the working weights again.
    pub fn set_scales(&mut self, kernels: &mut Kernels, scales: Arc<Scales>) -> bool {
        let is_rescaled = self.adopt_scales(kernels, scales);
        if is_rescaled {
            self.shards.restore(kernels);
        }
        is_rescaled
    }

    /// Takes up the scales that the coordinator chose. Returns whether any weight of the job has a
    /// new scale, in which case all workers must rewrite their working weights and hand them out.
    fn adopt_scales(&mut self, kernels: &mut Kernels, scales: Arc<Scales>) -> bool {
        let sites = &mut kernels.sites;
        let weights_differ = sites.scales.weights_differ(&scales);
        sites.scales = scales;
        for (&parameter, weight) in &mut self.weights {
            // A frozen weight keeps the scale that it was loaded with.
            if weight.gradient.is_some() && weight.working.dense().dtype() == Dtype::F16 {
                let scale = sites.scale_of(Site::Weight(parameter.0));
                weight.working.set_scale(scale);
                self.shards.set_scale(parameter, scale);
            }
        }
        weights_differ
    }

    /// Multiplies the gradient of `parameter` by `factor`, for those of `numbers` that this worker
    /// owns.
    pub fn multiply_gradient(
        &self,
        kernels: &mut Kernels,
        parameter: Parameter,
        numbers: &Range<usize>,
        factor: f32,
    ) {
        for (fragment, _) in
            self.shards.fragments().filter(|(fragment, _)| fragment.parameter == parameter)
        {
            let start = numbers.start.max(fragment.numbers.start);
            let end = numbers.end.min(fragment.numbers.end);
            if start < end {
                let gradient = self.gradient(&Fragment { parameter, numbers: start..end });
                kernels.post_divide(&gradient, 1.0, None, factor);
            }
        }
    }

    /// The SHA-256 of each working weight. This waits for the device.
    pub fn hashes(&self, context: &mut WorkerContext) -> Result<Vec<(Parameter, [u8; 32])>> {
        let mut hashes = Vec::new();
        for (&parameter, weight) in &self.weights {
            let mut hash = Sha256::new();
            for tensor in weight.working.tensors() {
                for numbers in blocks(tensor.rows() * tensor.cols(), HASH_CHUNK_LEN) {
                    let chunk = tensor.flat(&numbers);
                    hash.update(context.kernels.stream.download(&[chunk]).wait()?);
                }
            }
            hashes.push((parameter, hash.finalize().into()));
        }
        Ok(hashes)
    }
}
