//! The learning rate, as a function of the updates applied.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// How the learning rate falls after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Decay {
    /// The rate stays at its peak.
    Constant,
    /// The rate falls in a straight line.
    Linear,
    /// The rate falls along half a cosine.
    Cosine,
}

/// A rate that rises in a line to its peak, and then decays towards its floor.
#[derive(Clone, Copy, Debug)]
pub struct RateSchedule {
    pub peak: f64,
    pub floor: f64,
    /// The number of updates until the peak.
    pub warmup: u64,
    /// The number of updates in the run, including the warm-up.
    pub total: u64,
    pub decay: Decay,
}

impl RateSchedule {
    /// The rate of an update, counted from 1. Even the last one has a rate above the floor.
    pub fn at(&self, update: u64) -> f64 {
        if update <= self.warmup {
            return self.peak * update as f64 / self.warmup as f64;
        }
        let length = self.total.saturating_sub(self.warmup).max(1);
        let done = ((update - self.warmup - 1) as f64 / length as f64).min(1.0);
        let left = match self.decay {
            Decay::Constant => return self.peak,
            Decay::Linear => 1.0 - done,
            Decay::Cosine => (1.0 + (PI * done).cos()) / 2.0,
        };
        self.floor + (self.peak - self.floor) * left
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_warms_up_then_falls_towards_its_floor() {
        let rates = |decay| {
            let schedule = RateSchedule { peak: 10.0, floor: 2.0, warmup: 2, total: 6, decay };
            (1..=8).map(|update| (schedule.at(update) * 100.0).round() / 100.0).collect::<Vec<_>>()
        };
        assert_eq!(rates(Decay::Constant), [5.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0]);
        assert_eq!(rates(Decay::Linear), [5.0, 10.0, 10.0, 8.0, 6.0, 4.0, 2.0, 2.0]);
        assert_eq!(rates(Decay::Cosine), [5.0, 10.0, 10.0, 8.83, 6.0, 3.17, 2.0, 2.0]);
    }
}
