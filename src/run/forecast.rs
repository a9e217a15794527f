//! The plan that a run would take, without taking it.

use std::path::Path;

use super::data_source::{self, OwnExamples};
use super::model_source;
use crate::config::RunSettings;
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::gpu::Dtype;
use crate::placement::{Lengths, Placer, PlanRequest, forecast_described};
use crate::planner::{Forecast, RunLength};
use crate::setting::{CLUSTER, DEVICES, MEMORY, PLAN};
use crate::train::{Batches, read_options, warn_of_notices};

/// For this host, or for the hardware that the file `cluster` describes. Also returns the precision.
pub fn forecast(settings: &RunSettings, cluster: Option<&Path>) -> Result<(Forecast, Dtype)> {
    settings.check()?;
    settings.check_eval_every()?;
    let training = &settings.training;
    let names_devices =
        !training.devices.is_empty() || !training.memory.is_empty() || training.plan.is_some();
    if cluster.is_some() && names_devices {
        return Err(Error::input(format!(
            "with {CLUSTER}, its file gives the devices and their memory: leave out {DEVICES}, \
             {MEMORY} and {PLAN}"
        )));
    }
    let mut model = model_source::open(settings)?;
    warn_of_notices(&model);
    let mut batches = None;
    let lengths = if settings.data.is_empty() {
        // Only to check the length against the model's positions.
        let config = &model.origin.as_ref().expect("an opened model").config;
        read_options(config, training.seq_len, &settings.rows, model.adapter.is_some())?;
        model =
            training.choose_objective(model, false)?.quantized_for_training(training.quantize)?;
        Lengths::uniform(training.resolved_seq_len(&model))
    } else {
        let data = data_source::open(settings, model, OwnExamples::default(), None)?;
        model = data.model;
        let lengths = data_source::lengths(&data.training, data.held_out.as_ref());
        batches = Some(Batches::new(data.training, training, settings.last_epoch(), false));
        lengths
    };

    let request = PlanRequest::new(&model, training, lengths);
    if cluster.is_none() && settings.cluster.issues_ticket() {
        events::warn(Warning::ForecastForOneHost);
    }
    let (mut forecast, operands) = match cluster {
        Some(file) => forecast_described(file, request)?,
        None => Placer::forecast_on_this_host(request.with_checkpoints())?,
    };
    forecast.run = batches.map(|batches| {
        let steps = batches.steps();
        RunLength { steps, seconds: steps as f64 * forecast.step_seconds }
    });
    Ok((forecast, operands))
}
