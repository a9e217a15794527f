//! Times one kind of layer on one device, as a step would run it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::problem::head_workspace;
use crate::autograd::{Batch, Place, Purpose, Weights};
use crate::error::Result;
use crate::kernels::{Kernels, Packed, Tuning};
use crate::model::Model;
use crate::planner::{LayerMemory, PassTime, Workspace};

/// Small layers are timed in a stack of this many numbers. One alone would stay in the device's
/// caches, as none does in a step, and would pay for a whole wait on the device.
const STACK_NUMBERS: usize = 1 << 21;
/// Over all layers of a stack, which bounds its memory.
const MOST_TOKENS: usize = 4096;
const ROUNDS: std::ops::RangeInclusive<usize> = 3..=15;
const BUDGET: Duration = Duration::from_secs(3);

/// One layer on one device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerFigures {
    /// For F, I and W: the seconds of any pass, and those that each token adds.
    seconds: [[f64; 2]; 3],
    pub memory: LayerMemory,
}

impl LayerFigures {
    /// For one of `sharers` workers that keep the device busy together.
    pub fn times(&self, sharers: f64) -> [PassTime; 3] {
        self.seconds.map(|[fixed, token]| PassTime {
            fixed_seconds: fixed * sharers,
            token_seconds: token * sharers,
        })
    }

    pub fn token_seconds(&self) -> f64 {
        self.seconds.iter().map(|[_, token]| token).sum()
    }
}

pub struct Trial<'a> {
    model: &'a Model,
    /// All of one kind.
    pub layers: &'a [usize],
    /// As many as take a moment on the device. Time and memory grow in a line from there.
    tokens: usize,
    /// Of an example.
    length: usize,
}

/// For one layer of the stack.
struct Passes {
    /// Of F, I and W.
    seconds: [f64; 3],
    memory: LayerMemory,
}

impl<'a> Trial<'a> {
    pub fn new(model: &'a Model, alike: &'a [usize], device: &Tuning, length: usize) -> Self {
        let specs = model.layers[alike[0]].parameters.iter().map(|&own| model.spec(own));
        let numbers = specs.map(|spec| spec.stored_len()).sum::<usize>().max(1);
        let affordable = device.gpu().limits.flops / numbers;
        let tokens = 1 << affordable.clamp(64, length.clamp(256, MOST_TOKENS)).ilog2();
        let stack = (STACK_NUMBERS / numbers).min(MOST_TOKENS / tokens).clamp(1, alike.len());
        Self { model, layers: &alike[..stack], tokens, length }
    }

    pub fn run(&self, device: &Arc<Tuning>) -> Result<LayerFigures> {
        let (kernels, mut weights) = (&mut Kernels::new(device), Weights::new());
        for &parameter in self.layers.iter().flat_map(|&at| &self.model.layers[at].parameters) {
            weights.insert(parameter, self.model.spec(parameter).allocate(kernels, true));
        }
        let (few, many) = (self.tokens / 4, self.tokens);
        // This one compiles.
        self.time(kernels, &weights, few)?;
        let (start, mut rounds) = (Instant::now(), Vec::new());
        while rounds.len() < *ROUNDS.start()
            || (rounds.len() < *ROUNDS.end() && start.elapsed() < BUDGET)
        {
            rounds.push([self.time(kernels, &weights, few)?, self.time(kernels, &weights, many)?]);
        }
        // The best round would promise a speed that a shared or throttled device does not hold.
        let median = |size: usize, pass: usize| {
            let mut all: Vec<_> = rounds.iter().map(|round| round[size].seconds[pass]).collect();
            *all.select_nth_unstable_by(rounds.len() / 2, f64::total_cmp).1
        };
        let line = |pass: usize| {
            let (short, long) = (median(0, pass), median(1, pass));
            let slope = ((long - short) / (many - few) as f64).clamp(0.0, long / many as f64);
            [long - slope * many as f64, slope]
        };
        Ok(LayerFigures { seconds: [0, 1, 2].map(line), memory: rounds[0][1].memory })
    }

    fn time(&self, kernels: &mut Kernels, weights: &Weights, tokens: usize) -> Result<Passes> {
        let Self { model, layers, length, .. } = *self;
        let mut packed = Packed::default();
        for start in (0..tokens).step_by(length) {
            let ids = (start..tokens.min(start + length)).map(|at| (at % model.vocabulary) as u32);
            let ids: Vec<_> = ids.collect();
            packed.push(&ids, &vec![Some(0); ids.len()]);
        }
        let mut batch = Batch::upload(kernels, &packed, Purpose::Train, Place::default());
        let rows = |kernels: &mut Kernels| kernels.zeros_per_token(tokens, model.width.stored());
        let before = kernels.stream.held_bytes();
        let mut lap = Instant::now();
        let mut end_lap = |kernels: &mut Kernels| -> Result<_> {
            kernels.stream.finish()?;
            let seconds = std::mem::replace(&mut lap, Instant::now()).elapsed().as_secs_f64();
            Ok((seconds, kernels.stream.held_bytes() - before))
        };
        end_lap(kernels)?;

        let (kind, mut tapes, mut deferred) = (&model.layers[layers[0]], Vec::new(), Vec::new());
        let mut workspace = Workspace::default();
        for &layer in layers {
            let input = kind.has_input.then(|| rows(kernels));
            let traced = model.forward(layer, kernels, weights, &mut batch, input)?;
            let heads = traced.heads.iter().map(|&blocks| head_workspace(blocks, kernels.operands));
            workspace = heads.fold(workspace, Workspace::covering);
            tapes.push(traced.recorded);
        }
        let forward = end_lap(kernels)?;
        for tape in tapes.into_iter().rev() {
            let gradient = kind.has_output.then(|| rows(kernels));
            deferred.push(tape.input_gradient(kernels, weights, &batch.tokens, 1.0, gradient).1);
        }
        let input = end_lap(kernels)?;
        deferred.into_iter().for_each(|deferred| deferred.run(kernels));
        let weight = end_lap(kernels)?;

        let (stack, tokens) = (layers.len() as u64, tokens as u64);
        let counted = forward.1.max(input.1) + workspace.bytes(tokens);
        let scratch = (kernels.stream.allocated_bytes() - before).saturating_sub(counted);
        Ok(Passes {
            seconds: [forward.0, input.0, weight.0].map(|seconds| seconds / stack as f64),
            memory: LayerMemory {
                forward_bytes: forward.1.div_ceil(stack * tokens),
                weight_bytes: input.1.div_ceil(stack * tokens),
                scratch_bytes: scratch.div_ceil(tokens),
                workspace,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Dtype;
    use crate::kernels::testing::{gpu, shared_tuning};

    #[test]
    fn the_heads_memory_in_a_short_trial_holds_for_more_tokens_than_a_block() {
        let mut model = Model::new(1024, 8);
        let head = model.matrix("head", 1024, 8);
        model.output_layer("head", &[head], move |tape, x| tape.cross_entropy(&x, head));
        let device = shared_tuning(gpu(), Dtype::F32);
        let run = |tokens| {
            let mut kernels = Kernels::new(&device);
            let weights = Weights::from([(head, model.spec(head).allocate(&mut kernels, true))]);
            let before = kernels.stream.allocated_bytes();
            let trial = Trial { model: &model, layers: &[0], tokens, length: 64 };
            let memory = trial.time(&mut kernels, &weights, tokens).unwrap().memory;
            (memory, kernels.stream.allocated_bytes() - before)
        };
        let (memory, _) = run(256);
        let tokens = 3 * memory.workspace.most_tokens;
        let (_, needed) = run(tokens as usize);
        let predicted =
            tokens * (memory.forward_bytes + memory.scratch_bytes) + memory.workspace.bytes(tokens);
        assert!(predicted.abs_diff(needed) < needed / 20, "{predicted} for {needed}");
    }
}
