//! What actions cost in time and memory. Units are the caller's.

use super::{Action, Work};
use crate::error::{Error, Result};
use crate::setting::{
    BACKWARD_INPUT, BACKWARD_WEIGHT, FORWARD, LATENCY, MEMORY_FORWARD, MEMORY_LIMIT, MEMORY_WEIGHT,
    Setting,
};

/// Costs must lie in this range, which is wide enough for any unit, and narrow enough that sums and
/// ratios stay finite.
const SMALLEST_COST: f64 = 1e-30;
const LARGEST_COST: f64 = 1e30;

/// A sum of memory may pass its limit by this share, so that 3 × 0.1 fits in 0.3.
const ROUNDING: f64 = 1e-10;

/// What one microbatch costs on one device. Several stages on the device split this evenly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceCosts {
    pub forward: f64,
    pub backward_input: f64,
    pub backward_weight: f64,
    /// The memory that is held from F to I.
    pub memory_forward: f64,
    /// The memory that is held from I to W.
    pub memory_weight: f64,
    /// The most memory that the device may hold. It may be infinite.
    pub memory_limit: f64,
}

/// Everything that decides which schedule is best.
#[derive(Clone, Debug, PartialEq)]
pub struct Costs {
    pub devices: Vec<DeviceCosts>,
    /// The delay of a message between two devices.
    pub latency: f64,
    /// With a barrier between steps, a step takes the makespan. Without one, each device starts
    /// its next step when it is done, and a step takes at most the longest span of any.
    pub barrier: bool,
}

impl Costs {
    /// Describes equal devices without limits, latency or a barrier, on which F, I and W take
    /// equally long.
    pub fn uniform(devices: usize) -> Self {
        let device = DeviceCosts {
            forward: 1.0,
            backward_input: 1.0,
            backward_weight: 1.0,
            memory_forward: 1.0,
            memory_weight: 0.5,
            memory_limit: f64::INFINITY,
        };
        Self { devices: vec![device; devices], latency: 0.0, barrier: false }
    }

    /// Refuses a cost that is out of range, and names its setting.
    pub(super) fn check(&self) -> Result<()> {
        let require = |setting: Setting, value: f64, least: f64, most: f64| {
            let wanted = match value {
                _ if (least..=most).contains(&value) => return Ok(()),
                _ if value > 0.0 => format!("between {least:e} and {most:e}"),
                _ if least > 0.0 => "a number above 0".into(),
                _ => "a number, 0 or more".into(),
            };
            Err(Error::input(format!("{setting} must be {wanted}, not {value:?}")))
        };
        for device in &self.devices {
            require(FORWARD, device.forward, SMALLEST_COST, LARGEST_COST)?;
            // A first stage has no input gradient, and a frozen one no weight gradient.
            require(BACKWARD_INPUT, device.backward_input, 0.0, LARGEST_COST)?;
            require(BACKWARD_WEIGHT, device.backward_weight, 0.0, LARGEST_COST)?;
            require(MEMORY_FORWARD, device.memory_forward, 0.0, LARGEST_COST)?;
            require(MEMORY_WEIGHT, device.memory_weight, 0.0, LARGEST_COST)?;
            require(MEMORY_LIMIT, device.memory_limit, SMALLEST_COST, f64::INFINITY)?;
        }
        require(LATENCY, self.latency, 0.0, LARGEST_COST)
    }
}

/// The costs of each stage, which are all that the simulator and the search know of the hardware.
#[derive(Clone, Debug, PartialEq)]
pub struct PipelineCosts {
    pub stages: Vec<StageCosts>,
    /// The most memory that each device may hold.
    pub memory_limits: Vec<f64>,
    pub microbatches: usize,
    pub barrier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StageCosts {
    pub device: usize,
    /// The time of each `Work`.
    durations: [f64; 4],
    /// The memory that each `Work` takes, or frees if negative.
    growths: [f64; 4],
    /// The delay of a message to or from the next stage.
    delay: f64,
}

impl StageCosts {
    /// `times` are those of F, I and W. `memory` is what is held from F to I, and from I to W.
    pub fn new(device: usize, times: [f64; 3], memory: [f64; 2], delay: f64) -> Self {
        let [forward, input, weight] = times;
        let [until_input, until_weight] = memory;
        Self {
            device,
            durations: [forward, input, weight, input + weight],
            growths: [until_input, until_weight - until_input, -until_weight, -until_input],
            delay,
        }
    }

    /// Adds to the memory that is held from F to I.
    pub fn hold_after_forward(&mut self, bytes: f64) {
        self.growths[Work::Forward as usize] += bytes;
        self.growths[Work::Input as usize] -= bytes;
        self.growths[Work::Backward as usize] -= bytes;
    }

    pub fn duration(&self, work: Work) -> f64 {
        self.durations[work as usize]
    }

    pub fn growth(&self, work: Work) -> f64 {
        self.growths[work as usize]
    }
}

impl PipelineCosts {
    /// `placement` gives the device of each stage.
    pub fn new(costs: &Costs, placement: &[usize], microbatches: usize) -> Self {
        let mut stage_counts = vec![0.0; costs.devices.len()];
        for &device in placement {
            stage_counts[device] += 1.0;
        }
        let stage_on = |(stage, &device): (usize, &usize)| {
            let whole = &costs.devices[device];
            let part = |cost: f64| cost / stage_counts[device];
            let crosses = placement.get(stage + 1).is_some_and(|&next| next != device);
            StageCosts::new(
                device,
                [whole.forward, whole.backward_input, whole.backward_weight].map(part),
                [whole.memory_forward, whole.memory_weight].map(part),
                if crosses { costs.latency } else { 0.0 },
            )
        };
        Self {
            stages: placement.iter().enumerate().map(stage_on).collect(),
            memory_limits: costs.devices.iter().map(|device| device.memory_limit).collect(),
            microbatches,
            barrier: costs.barrier,
        }
    }

    pub fn devices(&self) -> usize {
        self.memory_limits.len()
    }

    pub fn device(&self, action: Action) -> usize {
        self.stages[action.stage.0].device
    }

    pub fn duration(&self, action: Action) -> f64 {
        self.stages[action.stage.0].duration(action.work)
    }

    pub fn growth(&self, action: Action) -> f64 {
        self.stages[action.stage.0].growth(action.work)
    }

    /// How long a message between the neighbouring stages of two actions travels.
    pub fn delay(&self, from: Action, to: Action) -> f64 {
        self.delay_after(from.stage.min(to.stage).0)
    }

    /// The delay between a stage and the next, if there is one.
    pub fn delay_after(&self, stage: usize) -> f64 {
        self.stages[stage].delay
    }

    /// The length of a table with an entry for every action.
    pub fn slots(&self) -> usize {
        3 * self.stages.len() * self.microbatches
    }

    /// An action's index in such a table. I and B share one.
    pub fn slot(&self, action: Action) -> usize {
        (3 * action.stage.0 + action.work.phase()) * self.microbatches + action.microbatch.0
    }

    /// The sum of `cost` over the stages of each device.
    pub fn per_device(&self, cost: impl Fn(&StageCosts) -> f64) -> Vec<f64> {
        let mut sums = vec![0.0; self.devices()];
        for stage in &self.stages {
            sums[stage.device] += cost(stage);
        }
        sums
    }

    /// How long each device computes in a step, whatever the order.
    pub fn busy(&self) -> Vec<f64> {
        let pass =
            |stage: &StageCosts| stage.duration(Work::Forward) + stage.duration(Work::Backward);
        self.per_device(|stage| pass(stage) * self.microbatches as f64)
    }

    /// The memory held after each action of a device's row.
    pub fn memory_along(&self, row: &[Action]) -> impl Iterator<Item = f64> {
        row.iter().scan(0.0, |held, &action| {
            *held += self.growth(action);
            Some(*held)
        })
    }

    pub fn peak_memory(&self, row: &[Action]) -> f64 {
        self.memory_along(row).fold(0.0, f64::max)
    }

    pub fn fits(&self, device: usize, memory: f64) -> bool {
        memory <= self.memory_limits[device] * (1.0 + ROUNDING)
    }

    /// The first device whose row passes its memory limit, and the memory that it needs.
    pub fn overflow(&self, rows: &[Vec<Action>]) -> Option<(usize, f64)> {
        let peaks = rows.iter().map(|row| self.peak_memory(row));
        peaks.enumerate().find(|&(device, peak)| !self.fits(device, peak))
    }
}
