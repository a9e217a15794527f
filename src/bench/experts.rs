//! The time of a layer of experts, beside that of a dense MLP which does the same arithmetic.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::autograd::{Batch, PassInfo, Purpose, Weights};
use crate::error::Result;
use crate::gpu::{DeviceInfo, DeviceKind, Dtype, Gpu, Tensor};
use crate::kernels::{KernelMode, Kernels, Packed, Router};
use crate::model::{ExpertMlp, Model};
use crate::profile::tune;
use crate::statistics;

const ROUTER: Router = Router { experts: 16, chosen: 2, normalizes: true };
const ROUNDS: usize = 9;

#[derive(Serialize)]
pub struct ExpertFigures {
    device: DeviceInfo,
    #[serde(flatten)]
    sizes: Sizes,
    precisions: Vec<Comparison>,
}

#[derive(Clone, Copy, Serialize)]
struct Sizes {
    tokens: usize,
    width: usize,
    /// Of one expert. The dense MLP is as wide as all that a token chooses.
    inner: usize,
}

/// The times of F, I and W together. Each is the median of its rounds.
#[derive(Serialize)]
struct Comparison {
    precision: Dtype,
    dense_seconds: f64,
    expert_seconds: f64,
    times_dense: f64,
}

pub fn experts(gpu: &Arc<Gpu>, mode: KernelMode) -> Result<ExpertFigures> {
    let sizes = match gpu.info.kind {
        DeviceKind::Software => Sizes { tokens: 1024, width: 512, inner: 256 },
        _ => Sizes { tokens: 4096, width: 2048, inner: 768 },
    };
    let models = [dense_mlp(sizes), expert_mlp(sizes)];
    // Tensor cores may take only f16.
    let precisions =
        [Dtype::F32, Dtype::F16].into_iter().filter(|&own| mode.check(gpu, own).is_ok());
    mode.check(gpu, Dtype::F16)?;
    let compare = |precision| {
        let passes = |kernels: &mut Kernels| {
            models.iter().try_for_each(|model| model.dry_run(kernels, sizes.tokens, sizes.tokens))
        };
        compare(&mut Kernels::new(&tune(gpu, precision, mode, passes)?), &models, sizes)
    };
    let precisions = precisions.map(compare).collect::<Result<_>>()?;
    Ok(ExpertFigures { device: gpu.info.clone(), sizes, precisions })
}

fn dense_mlp(sizes: Sizes) -> Model {
    let mut model = Model::new(1, sizes.width);
    let inner = (ROUTER.chosen * sizes.inner).into();
    let gate_up = model.stack(&[("gate", inner), ("up", inner)], sizes.width);
    let down = model.matrix("down", sizes.width, inner);
    model.layer("dense", &[gate_up, down], move |tape, x| {
        let h = tape.linear(&x, gate_up)?;
        let h = tape.swiglu(&h)?;
        tape.linear_onto(&h, down, &x)
    });
    model
}

fn expert_mlp(sizes: Sizes) -> Model {
    let mut model = Model::new(1, sizes.width);
    let mlp = ExpertMlp::new(&mut model, "layer", ROUTER, sizes.inner.into());
    let parameters: Vec<_> = model.all_parameters().collect();
    model.layer("experts", &parameters, move |tape, x| mlp.apply(tape, &x, Some(&x)));
    model
}

fn compare(kernels: &mut Kernels, models: &[Model; 2], sizes: Sizes) -> Result<Comparison> {
    // With random rows and weights, the tokens spread over all experts.
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let rows: Vec<f32> =
        (0..sizes.tokens * sizes.width).map(|_| random.random_range(-1.0..1.0)).collect();
    let rows = kernels.stream.tensor_from(Dtype::F32, sizes.width, &rows);
    let weights = [random_weights(kernels, &models[0])?, random_weights(kernels, &models[1])?];

    // They take turns, because a device's speed drifts. The first round compiles shaders.
    let mut rounds = Vec::new();
    for _ in 0..=ROUNDS {
        let mut time = |which: usize| seconds(kernels, &models[which], &weights[which], &rows);
        rounds.push([time(0)?, time(1)?]);
    }
    let median = |figure: fn(&[f64; 2]) -> f64| {
        statistics::median(rounds[1..].iter().map(figure)).expect("a round")
    };
    Ok(Comparison {
        precision: kernels.operands,
        dense_seconds: median(|[dense, _]| *dense),
        expert_seconds: median(|[_, experts]| *experts),
        times_dense: median(|[dense, experts]| experts / dense),
    })
}

fn random_weights(kernels: &mut Kernels, model: &Model) -> Result<Weights> {
    let mut weights = Weights::new();
    for parameter in model.all_parameters() {
        let mut weight = model.load(kernels, parameter, 0)?;
        let [rows, cols] = weight.working.shape();
        weight.gradient = Some(kernels.stream.zeros(Dtype::F32, rows, cols));
        weights.insert(parameter, weight);
    }
    Ok(weights)
}

/// Runs the model's only layer, with `rows` as its input and as the gradient of its output.
fn seconds(kernels: &mut Kernels, model: &Model, weights: &Weights, rows: &Tensor) -> Result<f64> {
    let packed = Packed::continuing(0, &vec![0; rows.rows()]);
    let mut batch = Batch::upload(kernels, &packed, Purpose::Train, PassInfo::default());
    kernels.stream.finish()?;
    let start = Instant::now();
    let recorded = model.forward(0, kernels, weights, &mut batch, Some(rows.clone()))?.recorded;
    let (_, deferred) =
        recorded.input_gradient(kernels, weights, &batch.tokens, 1.0, Some(rows.clone()));
    deferred.run(kernels);
    kernels.stream.finish()?;
    Ok(start.elapsed().as_secs_f64())
}

impl fmt::Display for ExpertFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sizes { tokens, width, inner } = self.sizes;
        let Router { experts, chosen, .. } = ROUTER;
        writeln!(
            f,
            "{} ({}), F, I and W of {tokens} tokens, {width} wide",
            self.device.name, self.device.driver
        )?;
        for Comparison { precision, dense_seconds, expert_seconds, times_dense } in &self.precisions
        {
            writeln!(
                f,
                "{}  {chosen} of {experts} experts of {inner}: {:.1} ms   a dense MLP of {}: {:.1} ms   {times_dense:.2}×",
                precision.name(),
                1e3 * expert_seconds,
                chosen * inner,
                1e3 * dense_seconds,
            )?;
        }
        Ok(())
    }
}
