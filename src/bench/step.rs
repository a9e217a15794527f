//! The speed of whole training steps on one device, and where their time goes.

use std::fmt;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::config::Settings;
use crate::data::Example;
use crate::error::Result;
use crate::events::StepRecord;
use crate::gpu::{DeviceInfo, Dtype, Profile, Usage};
use crate::kernels::bench::BestProduct;
use crate::model::{Layer, Model, Role};
use crate::optim::Decay;
use crate::placement::{Lengths, Placer, PlanRequest};
use crate::statistics;
use crate::train::{StartOptions, Trainer};

pub(super) const WARM_UP_STEPS: usize = 2;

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
    /// Of the device's chosen matrix product alone, timed after each step.
    product_gflops: f64,
    /// The median of each step's GFLOP/s over those of the product after it.
    share_of_product: f64,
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

/// The figures of one step, and of the product after it.
struct Sample {
    tokens_per_second: f64,
    product_gflops: f64,
    usage_before: Usage,
    usage_after: Usage,
}

pub(super) struct TimedStep {
    pub record: StepRecord,
    /// Its update included.
    pub time: Duration,
}

/// Times `steps` steps on random tokens, `length` of them going in for each example. The command
/// `started` before it opened the model.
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
    let layout =
        Placer::on_this_host(PlanRequest::new(&model, &settings, Lengths::uniform(length)))?;
    let batch = random_batch(&model, settings.batch_size, length);
    let flops_per_token = flops_per_token(&model, length);

    let device = layout.devices[0].local().expect("a device of this host");
    let gpu = device.gpu();
    gpu.forget_peak();
    let mut trainer = Trainer::start(model, &settings, &layout, StartOptions::default())?;
    let seconds_to_first_step = started.elapsed().as_secs_f64();
    let warm_up = (0..WARM_UP_STEPS).map(|_| timed_step(&mut trainer, &batch));
    let warm_up = warm_up.collect::<Result<Vec<_>>>()?;
    let peak_bytes = gpu.usage().peak_bytes;
    let compiled = gpu.compiled();

    // In turns with the product, because a device's speed drifts with heat and with neighbours.
    let mut product = BestProduct::find(device)?;
    let mut made = warm_up[WARM_UP_STEPS - 1].record.workers[0].creations;
    // Shaders are counted for the whole device, and the product's are not the steps'.
    made += (gpu.compiled() - compiled) as u64;
    let mut samples = Vec::new();
    let mut steady_creations = 0;
    for _ in 0..steps {
        let usage_before = gpu.usage();
        let TimedStep { record, time } = timed_step(&mut trainer, &batch)?;
        let usage_after = gpu.usage();
        steady_creations += record.workers[0].creations - made;
        made = record.workers[0].creations;
        samples.push(Sample {
            tokens_per_second: record.tokens as f64 / time.as_secs_f64(),
            product_gflops: product.gflops_for(time / 2)?,
            usage_before,
            usage_after,
        });
    }
    gpu.start_profile();
    timed_step(&mut trainer, &batch)?;
    let kernels = gpu.end_profile();
    drop(trainer);

    let median = |figure: &dyn Fn(&Sample) -> f64| {
        statistics::median(samples.iter().map(figure)).expect("a step")
    };
    let model_gflops = |sample: &Sample| sample.tokens_per_second * flops_per_token / 1e9;
    let growth = |total: fn(&Usage) -> f64| {
        median(&|sample: &Sample| total(&sample.usage_after) - total(&sample.usage_before))
    };
    Ok(StepFigures {
        device: gpu.info.clone(),
        precision: layout.operands,
        steady_steps: steps,
        tokens_per_step: warm_up[0].record.tokens,
        tokens_per_second: median(&|sample| sample.tokens_per_second),
        model_gflops: median(&model_gflops),
        product_gflops: median(&|sample| sample.product_gflops),
        share_of_product: median(&|sample| model_gflops(sample) / sample.product_gflops),
        peak_bytes,
        host_seconds_per_step: growth(|usage| usage.host_seconds),
        dispatches_per_step: growth(|usage| usage.dispatches as f64),
        submissions_per_step: growth(|usage| usage.submissions as f64),
        steady_creations,
        seconds_to_first_step,
        first_step_seconds: warm_up[0].time.as_secs_f64(),
        kernels,
    })
}

/// `length` tokens go into the model for each example.
pub(super) fn random_batch(model: &Model, examples: usize, length: usize) -> Vec<Example> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut example = || {
        let ids = (0..=length).map(|_| random.random_range(0..model.vocabulary as u32));
        Example::new(&ids.collect::<Vec<_>>())
    };
    (0..examples).map(|_| example()).collect()
}

/// A step's update comes after its record, and reading a small weight waits for that.
pub(super) fn timed_step(trainer: &mut Trainer, batch: &[Example]) -> Result<TimedStep> {
    let tensors = trainer.model().tensors().into_iter();
    let smallest = tensors.min_by_key(|(_, shape)| shape.iter().product::<usize>());
    let start = Instant::now();
    let record = trainer.step(batch)?;
    trainer.weight(&smallest.expect("a model has weights").0)?;
    Ok(TimedStep { record, time: start.elapsed() })
}

/// A product is two operations for each weight, once forward, and twice back unless it is frozen.
fn flops_per_token(model: &Model, length: usize) -> f64 {
    let of_layer = |layer: &Layer| {
        let product = |&parameter| {
            let spec = model.spec(parameter);
            let passes = match spec.role {
                Role::Matrix if spec.frozen => 2,
                Role::Matrix => 3,
                Role::Gain | Role::Bias => 0,
            };
            (passes * spec.rows().size() * spec.cols.size()) as f64
                * layer.cost.active_share(parameter)
        };
        2.0 * layer.parameters.iter().map(product).sum::<f64>()
            + 3.0 * layer.cost.mixing.flops(length as f64)
    };
    model.layers.iter().filter(|layer| layer.has_input).map(of_layer).sum()
}

impl fmt::Display for StepFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            device, tokens_per_step, tokens_per_second, model_gflops, product_gflops, ..
        } = self;
        let precision = self.precision.name();
        let share = 100.0 * self.share_of_product;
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
        write_profile(f, &self.kernels)
    }
}

/// A line for each kernel, the one with the most time first.
pub(super) fn write_profile(f: &mut fmt::Formatter<'_>, profile: &Profile) -> fmt::Result {
    let mut kernels: Vec<_> = profile.iter().collect();
    kernels.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let total: f64 = kernels.iter().map(|(_, totals)| totals.seconds).sum();
    kernels.into_iter().try_for_each(|(name, totals)| {
        let (amount, unit) =
            if totals.flops > 0 { (totals.flops, "GFLOP/s") } else { (totals.bytes, "GB/s") };
        let share = 100.0 * totals.seconds / total;
        let rate = amount as f64 / totals.seconds / 1e9;
        writeln!(
            f,
            "{share:5.1}% {:10.3} ms {:5}× {rate:9.1} {unit:8} {name}",
            1e3 * totals.seconds,
            totals.launches
        )
    })
}
