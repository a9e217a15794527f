//! Times one kind of layer on one device, as a step would run it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::layer_kind::sample_batch;
use crate::autograd::Weights;
use crate::error::Result;
use crate::kernels::{Kernels, Tuning};
use crate::model::Model;
use crate::planner::PassTime;
use crate::statistics::median_high;

/// Small layers are timed in a stack of this many numbers. One alone would stay in the device's
/// caches, as none does in a step, and would pay for a whole wait on the device.
const STACK_NUMBERS: usize = 1 << 21;
/// The tokens that all layers of a stack take together, which bounds its memory.
const MOST_TOKENS: usize = 4096;
/// The timings of each size: at least the first number, and more while the budget lasts.
const ROUNDS: std::ops::RangeInclusive<usize> = 3..=15;
const BUDGET: Duration = Duration::from_secs(3);

/// The time of one layer on one device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerMeasurement {
    /// For F, I and W: the seconds of any pass, and those that each token adds.
    seconds: [[f64; 2]; 3],
}

impl LayerMeasurement {
    /// The times of F, I and W for one of `sharers` workers that keep the device busy together.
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

pub struct LayerTimer<'a> {
    model: &'a Model,
    /// The stack that is timed. Its layers are all of one kind.
    pub layers: &'a [usize],
    /// The tokens of the larger timing: as many as take a moment on the device.
    /// Time grows in a line from there.
    tokens: usize,
    /// The tokens of one example.
    length: usize,
}

impl<'a> LayerTimer<'a> {
    pub fn new(model: &'a Model, alike: &'a [usize], device: &Tuning, length: usize) -> Self {
        let specs = model.layers[alike[0]].parameters.iter().map(|&own| model.spec(own));
        let numbers = specs.map(|spec| spec.stored_len()).sum::<usize>().max(1);
        let affordable = device.gpu().limits.flops / numbers;
        let tokens = 1 << affordable.clamp(64, length.clamp(256, MOST_TOKENS)).ilog2();
        let stack = (STACK_NUMBERS / numbers).min(MOST_TOKENS / tokens).clamp(1, alike.len());
        Self { model, layers: &alike[..stack], tokens, length }
    }

    pub fn run(&self, device: &Arc<Tuning>) -> Result<LayerMeasurement> {
        let kernels = &mut Kernels::new(device);
        let mut weights = Weights::new();
        for &parameter in self.layers.iter().flat_map(|&at| &self.model.layers[at].parameters) {
            weights.insert(parameter, self.model.spec(parameter).allocate(kernels, true));
        }
        let few = self.tokens / 4;
        let many = self.tokens;
        // The first run compiles shaders, so it does not count.
        self.time(kernels, &weights, few)?;
        let start = Instant::now();
        let mut rounds = Vec::new();
        while rounds.len() < *ROUNDS.start()
            || (rounds.len() < *ROUNDS.end() && start.elapsed() < BUDGET)
        {
            rounds.push([self.time(kernels, &weights, few)?, self.time(kernels, &weights, many)?]);
        }
        // The best round would promise a speed that a shared or throttled device does not hold.
        let median = |size: usize, pass: usize| {
            median_high(rounds.iter().map(|round| round[size][pass])).expect("a round")
        };
        let line = |pass: usize| {
            let short = median(0, pass);
            let long = median(1, pass);
            let slope = ((long - short) / (many - few) as f64).clamp(0.0, long / many as f64);
            [long - slope * many as f64, slope]
        };
        Ok(LayerMeasurement { seconds: [0, 1, 2].map(line) })
    }

    /// The seconds of F, I and W, for one layer of the stack.
    fn time(&self, kernels: &mut Kernels, weights: &Weights, tokens: usize) -> Result<[f64; 3]> {
        let Self { model, layers, length, .. } = *self;
        let mut batch = sample_batch(model, kernels, tokens, length);
        let rows = |kernels: &mut Kernels| kernels.zeros_per_token(tokens, model.width.stored());
        let mut lap = Instant::now();
        let mut end_lap = |kernels: &mut Kernels| -> Result<f64> {
            kernels.stream.finish()?;
            let seconds = std::mem::replace(&mut lap, Instant::now()).elapsed().as_secs_f64();
            Ok(seconds / layers.len() as f64)
        };
        end_lap(kernels)?;

        let kind = &model.layers[layers[0]];
        let mut tapes = Vec::new();
        let mut deferred = Vec::new();
        for &layer in layers {
            let input = kind.has_input.then(|| rows(kernels));
            tapes.push(model.forward(layer, kernels, weights, &mut batch, input)?.recorded);
        }
        let forward = end_lap(kernels)?;
        for tape in tapes.into_iter().rev() {
            let gradient = kind.has_output.then(|| rows(kernels));
            deferred.push(tape.input_gradient(kernels, weights, &batch.tokens, 1.0, gradient).1);
        }
        let input = end_lap(kernels)?;
        deferred.into_iter().for_each(|deferred| deferred.run(kernels));
        Ok([forward, input, end_lap(kernels)?])
    }
}
