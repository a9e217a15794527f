//! The speed of whole training steps on one device, and where their time goes.

use std::fmt;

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
use crate::model::{Model, Role};
use crate::optim::Decay;

const WARM_UP_STEPS: usize = 2;
const TIMED_STEPS: usize = 5;

#[derive(Serialize)]
pub struct StepFigures {
    device: DeviceInfo,
    precision: Dtype,
    tokens_per_step: u64,
    /// Of the median step.
    tokens_per_second: f64,
    /// Counts the causal half of attention, and nothing that is computed twice.
    model_gflops: f64,
    device_bytes: u64,
    /// Buffers and shaders made after the warm-up.
    steady_creations: u64,
    /// Of one more step. Empty on a device without timestamps.
    kernels: Profile,
}

/// Trains on random tokens, `length` of them going in for each example.
pub fn train(model: Model, settings: &Settings, length: usize) -> Result<StepFigures> {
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
    let mut trainer = Trainer::start(model, &settings, &layout, None, |mesh| mesh)?;
    let mut records = (0..WARM_UP_STEPS + TIMED_STEPS)
        .map(|_| trainer.step(&batch))
        .collect::<Result<Vec<_>>>()?;
    let [warm, last] =
        [WARM_UP_STEPS - 1, records.len() - 1].map(|step| records[step].reports[0].clone());
    records.drain(..WARM_UP_STEPS);
    records.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let median = &records[TIMED_STEPS / 2];

    // A step's update comes after its record, so each end waits for one.
    let gpu = layout.devices[0].here().expect("a device of this host").gpu();
    trainer.weight(&trainer.model().tensors()[1].0)?;
    gpu.start_profile();
    trainer.step(&batch)?;
    trainer.weight(&trainer.model().tensors()[1].0)?;
    Ok(StepFigures {
        device: gpu.info.clone(),
        precision: layout.operands,
        tokens_per_step: median.tokens,
        tokens_per_second: median.tokens_per_second,
        model_gflops: median.tokens_per_second * flops_per_token / 1e9,
        device_bytes: last.allocated_bytes,
        steady_creations: last.creations - warm.creations,
        kernels: gpu.end_profile(),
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
            device, tokens_per_step, tokens_per_second, model_gflops, steady_creations, ..
        } = self;
        writeln!(
            f,
            "{} ({}), {}, {tokens_per_step} tokens a step",
            device.name,
            device.driver,
            self.precision.name()
        )?;
        writeln!(
            f,
            "{tokens_per_second:.1} tokens/s, {model_gflops:.1} GFLOP/s, {}",
            ByteSize(self.device_bytes)
        )?;
        writeln!(f, "{steady_creations} buffers and shaders made in {TIMED_STEPS} steady steps\n")?;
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
