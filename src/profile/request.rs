//! What a device is measured for, and what comes of it.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cache::{device_key, measure_once};
use super::layer_kind::layer_kind;
use super::layer_timing::{LayerMeasurement, LayerTimer};
use super::links::{TransferTimes, staging_times};
use super::throughput;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{Choice, KernelMode, Tuning};
use crate::model::Model;
use crate::optim::Rule;

/// Devices of one kind whose speeds differ by less than this share count as equal.
const TIMING_NOISE: f64 = 0.15;

/// The job that a device is tuned and measured for. It travels to other hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProfileRequest {
    #[serde(with = "crate::model::blueprint")]
    pub model: Model,
    pub operands: Dtype,
    /// The type of gradients between workers.
    pub wire: Dtype,
    pub rule: Rule,
    /// The tokens of a typical example.
    pub length: usize,
    /// The tokens of a likely microbatch, which kernels are tuned for.
    pub tokens: usize,
    pub kernels: KernelMode,
}

/// One device's answer to a [`ProfileRequest`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Measurements {
    device_and_driver: String,
    /// The kernel variants that it was measured with.
    pub choices: Vec<Choice>,
    /// One for each layer of the model.
    pub layers: Vec<LayerMeasurement>,
    /// The time of the optimizer for one number.
    pub update_seconds: f64,
    /// The device's time for one number that it shares with another replica.
    pub exchange_seconds: f64,
    /// The time that it takes to copy a byte to or from its host's memory.
    pub bus_seconds: f64,
    pub staging: TransferTimes,
}

impl Measurements {
    /// Whether both are of equal devices, and differ only by noise.
    pub fn is_like(&self, other: &Self) -> bool {
        let seconds =
            |own: &Self| own.layers.iter().map(LayerMeasurement::token_seconds).sum::<f64>();
        self.device_and_driver == other.device_and_driver
            && (seconds(self) - seconds(other)).abs() <= TIMING_NOISE * seconds(self)
    }
}

impl ProfileRequest {
    /// Measures a device that has been tuned, as far as the cache does not know it.
    pub fn measure(&self, device: &Arc<Tuning>) -> Result<Measurements> {
        let Self { operands, wire, rule, .. } = *self;
        let info = &device.gpu().info;
        let update_key = format!("{} queued updates {}", device_key(device), rule == Rule::Sgd);
        let exchange_key = format!("{} queued exchanges {operands:?} {wire:?}", device_key(device));
        let bus_key = format!("{} bus", device_key(device));
        Ok(Measurements {
            device_and_driver: format!("{} {}", info.name, info.driver),
            choices: device.choices().to_vec(),
            layers: self.measure_layers(device)?,
            update_seconds: measure_once(&update_key, || throughput::update_seconds(device, rule))?,
            exchange_seconds: measure_once(&exchange_key, || {
                throughput::exchange_seconds(device, operands, wire)
            })?,
            bus_seconds: measure_once(&bus_key, || throughput::bus_seconds(device))?,
            staging: staging_times(device)?,
        })
    }

    /// Layers that are alike are measured once.
    fn measure_layers(&self, device: &Arc<Tuning>) -> Result<Vec<LayerMeasurement>> {
        let model = &self.model;
        // Rounded, so that nearly equal jobs share their measurements. A model of the user's own
        // does not say how many positions it has, so its length cannot be raised.
        let length = match &model.origin {
            Some(origin) => self.length.next_power_of_two().min(origin.config.max_positions),
            None => self.length,
        };
        let kinds: Vec<_> = model.layers.iter().map(|layer| layer_kind(model, layer)).collect();
        let mut known = HashMap::new();
        for kind in &kinds {
            if let Entry::Vacant(entry) = known.entry(kind) {
                let alike: Vec<_> = (0..kinds.len()).filter(|&at| kinds[at] == *kind).collect();
                let timer = LayerTimer::new(model, &alike, device, length);
                let stack = timer.layers.len();
                let choices = device.choices();
                let key = format!("{} {choices:?} {stack} {kind} {length}", device_key(device));
                entry.insert(measure_once(&key, || timer.run(device))?);
            }
        }
        Ok(kinds.iter().map(|kind| known[kind]).collect())
    }
}
