//! What is believed of each device's speed, and when the samples say otherwise.
//!
//! Differences of speed are logarithms of ratios, so 0.05 is about 5%.

use itertools::Itertools;

use super::evidence::is_clearly_above;
use super::problem::Problem;
use super::samples::{Sample, SampleLog};
use crate::events::DeviceSpeed;
use crate::schedule::Plan;
use crate::statistics::median_high;

/// A device counts as changed once it has gained or lost this much against the others.
const LEAST_DRIFT: f64 = 0.05;

/// Each list has an entry for each device on offer.
pub struct Speeds {
    pub slowdowns: Vec<f64>,
    /// Whether the slowdown comes from the device's own steps. The others have the median of those.
    pub is_measured: Vec<bool>,
}

impl Speeds {
    pub fn assumed(slowdowns: Vec<f64>) -> Self {
        Self { is_measured: vec![false; slowdowns.len()], slowdowns }
    }

    /// The devices whose steps have shown their slowdown, each with it.
    pub fn measured(&self) -> impl Iterator<Item = (usize, f64)> {
        self.slowdowns.iter().copied().enumerate().filter(|&(device, _)| self.is_measured[device])
    }

    pub fn set_measured(&mut self, device: usize, slowdown: f64) {
        self.slowdowns[device] = slowdown;
        self.is_measured[device] = true;
    }

    /// Whether some device has clearly gained or lost speed against the mean of the others.
    pub fn have_drifted(&self, samples: &SampleLog) -> bool {
        let drifts_in = |sample: &Sample| -> Vec<f64> {
            let now = sample.slowdowns(&self.slowdowns).into_iter().zip(&self.slowdowns);
            let changes: Vec<_> = now.map(|(now, before)| (now / before).ln()).collect();
            let sum: f64 = changes.iter().sum();
            let others = (changes.len() - 1).max(1) as f64;
            changes.iter().map(|own| own - (sum - own) / others).collect()
        };
        let drifts: Vec<_> = samples.all().iter().map(drifts_in).collect();
        (0..self.slowdowns.len()).any(|device| {
            [1.0, -1.0].into_iter().any(|sign| {
                let series: Vec<_> = drifts.iter().map(|sample| sign * sample[device]).collect();
                is_clearly_above(&series, LEAST_DRIFT)
            })
        })
    }

    /// The speeds that the recent samples show. If the profile is off for all devices that work, it
    /// will be for the others too.
    pub fn updated(&self, samples: &SampleLog) -> Self {
        let of_device = |device: usize| {
            samples.estimate(device).or(self.is_measured[device].then_some(self.slowdowns[device]))
        };
        let measured: Vec<_> = (0..self.slowdowns.len()).map(of_device).collect();
        let usual = median_high(measured.iter().flatten().copied()).unwrap_or(1.0);
        Self {
            slowdowns: measured.iter().map(|own| own.unwrap_or(usual)).collect(),
            is_measured: measured.iter().map(Option::is_some).collect(),
        }
    }

    /// The slowdowns if every slow device that is idle under `plan` were back to normal, which is the
    /// speed of the least slowed device that works.
    pub fn hoped(&self, problem: &Problem, plan: &Plan) -> Vec<f64> {
        let works = problem.working(plan);
        let devices = 0..self.slowdowns.len();
        let of_working = devices.clone().filter(|&own| works[own]).map(|own| self.slowdowns[own]);
        let normal = of_working.fold(f64::INFINITY, f64::min).max(1.0);
        // If only one adapter has been measured, its slowdown says little of the others.
        let measured_adapters = self.measured().map(|(device, _)| problem.adapters[device]);
        let has_one_measure = measured_adapters.unique().count() == 1;
        let hope = |device: usize| {
            let slowdown = self.slowdowns[device];
            let normal = if has_one_measure && !self.is_measured[device] { 1.0 } else { normal };
            if !works[device] && (slowdown / normal).ln() > LEAST_DRIFT { normal } else { slowdown }
        };
        devices.map(hope).collect()
    }

    /// The adapters that are measured to differ from their profiles, from the one that differs most.
    pub fn unusual(&self, problem: &Problem) -> Vec<DeviceSpeed> {
        let is_unusual = |&(device, slowdown): &(usize, f64)| {
            problem.adapters[device] == device && slowdown.ln().abs() > LEAST_DRIFT
        };
        let speed = |(device, slowdown): (usize, f64)| DeviceSpeed {
            device: problem.hardware.devices[device].name.clone(),
            speed: slowdown.recip(),
        };
        let mut speeds: Vec<_> = self.measured().filter(is_unusual).map(speed).collect();
        speeds.sort_by(|a, b| b.speed.ln().abs().total_cmp(&a.speed.ln().abs()));
        speeds
    }
}
