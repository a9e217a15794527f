//! What decoding a quantised base adds to a LoRA step.

use std::fmt;

use serde::Serialize;

use super::step::{WARM_UP_STEPS, random_batch, timed_step};
use crate::config::Settings;
use crate::error::Result;
use crate::gpu::{DeviceInfo, Dtype};
use crate::model::{Lora, Model};
use crate::optim::Decay;
use crate::placement::{Lengths, Placer, PlanRequest};
use crate::quant::Quantize;
use crate::statistics::median_high;
use crate::train::{StartOptions, Trainer};

const RANK: usize = 16;
/// The others are compared with the first.
const BASES: [(&str, Quantize); 3] =
    [("dense", Quantize::Off), ("nf4", Quantize::Nf4), ("q8", Quantize::Q8)];

#[derive(Serialize)]
pub struct QuantizedFigures {
    device: DeviceInfo,
    precision: Dtype,
    tokens_per_step: usize,
    bases: Vec<BaseFigures>,
}

#[derive(Serialize)]
struct BaseFigures {
    base: &'static str,
    /// Of the median step.
    seconds: f64,
    /// The median of each step's time over that of the dense base's step in the same round.
    time_ratio: f64,
    device_bytes: u64,
}

/// Takes `rounds` steps on each base in turns, all under one layout, on one example of `length` tokens.
pub fn quantized(
    model: Model,
    settings: &Settings,
    length: usize,
    rounds: usize,
) -> Result<QuantizedFigures> {
    let settings = Settings {
        lr_schedule: Decay::Constant,
        initial_loss_scale: 256.0,
        batch_size: 1,
        ..settings.clone()
    };
    let model = model.with_lora(&Lora::new(RANK))?;
    let layout =
        Placer::on_this_host(PlanRequest::new(&model, &settings, Lengths::uniform(length)))?;
    let batch = random_batch(&model, 1, length);

    let mut trainers = Vec::new();
    for (_, choice) in BASES {
        let model = model.clone().quantized(choice)?;
        trainers.push(Trainer::start(model, &settings, &layout, StartOptions::default())?);
    }
    let mut timed = Vec::new();
    for _ in 0..WARM_UP_STEPS + rounds {
        let round = trainers.iter_mut().map(|trainer| timed_step(trainer, &batch));
        timed.push(round.collect::<Result<Vec<_>>>()?);
    }
    let timed = &timed[WARM_UP_STEPS..];

    let figures = |(index, (base, _)): (usize, (&'static str, Quantize))| BaseFigures {
        base,
        seconds: median_high(timed.iter().map(|round| round[index].time.as_secs_f64()))
            .expect("a round"),
        time_ratio: median_high(
            timed.iter().map(|round| round[index].time.div_duration_f64(round[0].time)),
        )
        .expect("a round"),
        device_bytes: timed[0][index].record.workers[0].allocated_bytes,
    };
    Ok(QuantizedFigures {
        device: layout.devices[0].info().clone(),
        precision: layout.operands,
        tokens_per_step: length,
        bases: BASES.into_iter().enumerate().map(figures).collect(),
    })
}

impl fmt::Display for QuantizedFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, precision, tokens_per_step, bases } = self;
        writeln!(
            f,
            "{} ({}), {precision}, {tokens_per_step} tokens a step",
            device.name, device.driver
        )?;
        for BaseFigures { base, seconds, time_ratio, device_bytes } in bases {
            let memory = bytesize::ByteSize(*device_bytes);
            writeln!(f, "{base:6} {seconds:8.3} s  {time_ratio:.3} of dense  {memory}")?;
        }
        Ok(())
    }
}
