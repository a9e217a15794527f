//! The speed of whole training steps on one device, and where their time goes.

use std::fmt;
use std::time::Instant;

use bytesize::ByteSize;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::cluster::layout::Layout;
use crate::cluster::problem::Lengths;
use crate::cluster::{Settings, Trainer};
use crate::data::Example;
use crate::error::Result;
use crate::gpu::{DeviceInfo, Dtype, Profile};
use crate::kernels::bench::best_product;
use crate::model::{Model, Role};
use crate::optim::Decay;

const WARM_UP_STEPS: usize = 2;

#[derive(Serialize)]
pub struct StepFigures {
    device: DeviceInfo,
    precision: Dtype,
    tokens_per_step: u64,
    steady_steps: usize,
    /// Of the median step.
    tokens_per_second: f64,
    /// Counts the causal half of attention, and nothing that is computed twice.
    model_gflops: f64,
    /// Of the device's chosen matrix product alone, timed after the steps.
    product_gflops: f64,
    /// Of all buffers for tensors and readbacks, from loading the weights on.
    peak_bytes: u64,
    /// The time that the host takes to record a step.
    host_seconds_per_step: f64,
    dispatches_per_step: f64,
    submissions_per_step: f64,
    /// Buffers and shaders made after the warm-up.
    steady_creations: u64,
    /// Opening the model, tuning unless that is cached, planning and loading.
    seconds_to_first_step: f64,
    /// It also compiles and checks shaders.
    first_step_seconds: f64,
    /// Of one more step. Empty on a device without timestamps.
    kernels: Profile,
}

/// Times `steps` steps on random tokens, `length` of them going in for each example. The command `started`
/// before it opened the model.
pub fn train(
    model: Model,
    settings: &Settings,
    length: usize,
    steps: usize,
    started: Instant,
) -> Result<StepFigures> {
    let settings =
        Settings { lr_schedule: Decay::Constant, initial_loss_scale: 256.0, ..settings.clone() };
    settings.check()?;
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut example = || {
        Example::new(
            &(0..=length)
                .map(|_| random.random_range(0..model.vocabulary as u32))
                .collect::<Vec<_>>(),
        )
    };
    let batch: Vec<_> = (0..settings.batch_size).map(|_| example()).collect();
    let flops_per_token = flops_per_token(&model, length);

    let layout = Layout::choose(&model, &settings, Lengths { mean: length as f64, most: length })?;
    let device = layout.devices[0].here().expect("a device of this host");
    let gpu = device.gpu();
    gpu.forget_peak();
    let mut trainer = Trainer::start(model, &settings, &layout, None, |mesh| mesh)?;
    let seconds_to_first_step = started.elapsed().as_secs_f64();
    // A step's update comes after its record, and reading a weight waits for that.
    let mut run = |steps| -> Result<_> {
        let records = (0..steps).map(|_| trainer.step(&batch)).collect::<Result<Vec<_>>>()?;
        trainer.weight(&trainer.model().tensors()[1].0)?;
        Ok((records, gpu.usage()))
    };
    let (first, warm) = run(WARM_UP_STEPS)?;
    let (mut records, steady) = run(steps)?;
    let [made_before, made] =
        [&first, &records].map(|steps| steps[steps.len() - 1].reports[0].creations);
    // The first of them had no update to wait for.
    records.remove(0);
    records.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let median = &records[records.len() / 2];
    gpu.start_profile();
    run(1)?;
    let kernels = gpu.end_profile();
    drop(trainer);

    let per_step = |total: f64| total / steps as f64;
    Ok(StepFigures {
        device: gpu.info.clone(),
        precision: layout.operands,
        steady_steps: steps,
        tokens_per_step: median.tokens,
        tokens_per_second: median.tokens_per_second,
        model_gflops: median.tokens_per_second * flops_per_token / 1e9,
        product_gflops: best_product(device)?,
        peak_bytes: steady.peak_bytes,
        host_seconds_per_step: per_step(steady.host_seconds - warm.host_seconds),
        dispatches_per_step: per_step((steady.dispatches - warm.dispatches) as f64),
        submissions_per_step: per_step((steady.submissions - warm.submissions) as f64),
        steady_creations: made - made_before,
        seconds_to_first_step,
        first_step_seconds: first[0].seconds,
        kernels,
    })
}

/// A product is two operations for each weight, once forward and twice back.
fn flops_per_token(model: &Model, length: usize) -> f64 {
    let multiplied =
        model.layers.iter().filter(|layer| layer.has_input).flat_map(|layer| &layer.parameters);
    let matrices =
        multiplied.map(|&parameter| model.spec(parameter)).filter(|spec| spec.role == Role::Matrix);
    let weights: usize = matrices.map(|spec| spec.rows().size() * spec.cols.size()).sum();
    let config = model.origin.as_ref().map(|origin| &origin.config);
    6.0 * (weights
        + config.map_or(0, |config| config.layers * config.heads * config.head_dim * length))
        as f64
}

impl fmt::Display for StepFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            device, tokens_per_step, tokens_per_second, model_gflops, product_gflops, ..
        } = self;
        let (precision, share) = (self.precision.name(), 100.0 * model_gflops / product_gflops);
        writeln!(
            f,
            "{} ({}), {precision}, {tokens_per_step} tokens a step",
            device.name, device.driver
        )?;
        writeln!(f, "speed   {tokens_per_second:.1} tokens/s, {model_gflops:.1} GFLOP/s")?;
        writeln!(f, "        {share:.0}% of the best matrix product, {product_gflops:.1} GFLOP/s")?;
        writeln!(f, "memory  {} at the peak", ByteSize(self.peak_bytes))?;
        writeln!(
            f,
            "host    {:.1} ms a step, for {:.0} dispatches in {:.0} submissions",
            1e3 * self.host_seconds_per_step,
            self.dispatches_per_step,
            self.submissions_per_step
        )?;
        writeln!(
            f,
            "made    {} buffers and shaders in {} steady steps",
            self.steady_creations, self.steady_steps
        )?;
        writeln!(
            f,
            "start   {:.1} s to the first step, which took {:.1} s\n",
            self.seconds_to_first_step, self.first_step_seconds
        )?;
        let mut kernels: Vec<_> = self.kernels.iter().collect();
        kernels.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        let total: f64 = kernels.iter().map(|(_, totals)| totals.seconds).sum();
        kernels.into_iter().try_for_each(|(name, totals)| {
            let (amount, unit) =
                if totals.flops > 0 { (totals.flops, "GFLOP/s") } else { (totals.bytes, "GB/s") };
            let (share, rate) =
                (100.0 * totals.seconds / total, amount as f64 / totals.seconds / 1e9);
            writeln!(
                f,
                "{share:5.1}% {:10.3} ms {:5}× {rate:9.1} {unit:8} {name}",
                1e3 * totals.seconds,
                totals.launches
            )
        })
    }
}
