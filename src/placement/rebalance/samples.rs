//! Gathers steps into samples, each long enough to say something about a device's speed.

use super::evidence::{WINDOW, recent};
use super::timing::DeviceTiming;
use crate::statistics::median_high;

/// At the least patience, a sample is the fewest steps that take this long.
const SAMPLE_SECONDS: f64 = 8.0;
/// The samples that are kept, from which noise is judged.
const KEPT_SAMPLES: usize = 3 * WINDOW;

/// One or more steps in a row, under one plan.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub steps: u32,
    pub seconds: f64,
    pub tokens: u64,
    /// For each device on offer.
    pub devices: Vec<DeviceTiming>,
}

impl Sample {
    /// Each device's slowdown, or its `fallback` if it had no work.
    pub fn slowdowns(&self, fallback: &[f64]) -> Vec<f64> {
        let devices = self.devices.iter().zip(fallback);
        devices.map(|(timing, &fallback)| timing.slowdown().unwrap_or(fallback)).collect()
    }

    fn add(&mut self, later: &Self) {
        self.steps += later.steps;
        self.seconds += later.seconds;
        self.tokens += later.tokens;
        self.devices.resize(later.devices.len(), DeviceTiming::default());
        for (sum, &timing) in self.devices.iter_mut().zip(&later.devices) {
            sum.add(timing);
        }
    }
}

#[derive(Default)]
pub struct SampleLog {
    /// The oldest first. Speeds do not depend on the plan, so they are kept through its changes.
    closed: Vec<Sample>,
    /// The one that is still gathering steps.
    open: Sample,
    /// How many have been closed under the present plan.
    count_under_plan: usize,
    /// Whether the present plan's first step has passed.
    is_warm: bool,
}

impl SampleLog {
    /// Adds a step, and returns the sample that this completes, if any. `patience` multiplies a
    /// sample's length.
    pub fn add(&mut self, step: &Sample, patience: u32) -> Option<&Sample> {
        // A plan's first step makes buffers, compiles shaders and fills the pipeline.
        if !std::mem::replace(&mut self.is_warm, true) {
            return None;
        }
        self.open.add(step);
        if self.open.steps < patience || self.open.seconds < f64::from(patience) * SAMPLE_SECONDS {
            return None;
        }
        if self.closed.len() == KEPT_SAMPLES {
            self.closed.remove(0);
        }
        self.closed.push(std::mem::take(&mut self.open));
        self.count_under_plan += 1;
        self.closed.last()
    }

    /// The next step runs under another plan.
    pub fn begin_plan(&mut self) {
        *self = Self { closed: std::mem::take(&mut self.closed), ..Self::default() };
    }

    pub fn count_under_plan(&self) -> usize {
        self.count_under_plan
    }

    pub fn all(&self) -> &[Sample] {
        &self.closed
    }

    /// A device's median slowdown in the last window, unless it hardly worked then.
    pub fn estimate(&self, device: usize) -> Option<f64> {
        let window = recent(&self.closed).iter();
        let seen: Vec<_> = window.filter_map(|own| own.devices[device].slowdown()).collect();
        if 2 * seen.len() > WINDOW { median_high(seen) } else { None }
    }
}
