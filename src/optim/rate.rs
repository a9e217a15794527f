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
    /// Warm-up, stable, decay: the rate stays at its peak, and falls in a line over the last updates.
    Wsd,
}

/// A rate that rises in a line to its peak, may stay there, and then decays towards its floor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateSchedule {
    pub peak: f64,
    pub floor: f64,
    /// The number of updates until the peak.
    pub warmup: u64,
    /// The number of updates before the decay, including the warm-up.
    pub decay_start: u64,
    /// The number of updates in the run.
    pub total: u64,
    pub decay: Decay,
    pub rewarming: Option<Rewarming>,
}

/// A second warm-up, from the rate that a resumed run had to the higher curve of its new settings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewarming {
    /// The last update under the old settings.
    pub after: u64,
    /// The rate of that update.
    pub from: f64,
    /// The number of updates that stay below the curve.
    pub updates: u64,
}

impl RateSchedule {
    /// The length of the warm-up for this many steps, unless the user chooses one.
    pub fn usual_warmup(steps: u64) -> u64 {
        (steps / 20).min(100)
    }

    /// The rate of an update, counted from 1. Even the last one has a rate above the floor.
    pub fn at(&self, update: u64) -> f64 {
        let curve = self.curve_at(update);
        match self.rewarming {
            Some(Rewarming { after, from, updates })
                if (after..=after + updates).contains(&update) =>
            {
                let share = (update - after) as f64 / (updates + 1) as f64;
                curve.min(from + (curve - from) * share)
            }
            _ => curve,
        }
    }

    /// The last step of a stable part, from which a longer run can go on.
    pub fn stable_end(&self) -> Option<u64> {
        Some(self.decay_start).filter(|&step| self.decay == Decay::Wsd && step > 0)
    }

    fn curve_at(&self, update: u64) -> f64 {
        if update <= self.warmup {
            return self.peak * update as f64 / self.warmup as f64;
        }
        let length = self.total.saturating_sub(self.decay_start).max(1);
        let Some(decayed) = update.checked_sub(self.decay_start + 1) else { return self.peak };
        let done = (decayed as f64 / length as f64).min(1.0);
        let left = match self.decay {
            Decay::Constant => return self.peak,
            Decay::Linear | Decay::Wsd => 1.0 - done,
            Decay::Cosine => (1.0 + (PI * done).cos()) / 2.0,
        };
        self.floor + (self.peak - self.floor) * left
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINEAR: RateSchedule = RateSchedule {
        peak: 10.0,
        floor: 2.0,
        warmup: 2,
        decay_start: 2,
        total: 6,
        decay: Decay::Linear,
        rewarming: None,
    };

    fn rates(schedule: RateSchedule) -> Vec<f64> {
        (1..=8).map(|update| (schedule.at(update) * 100.0).round() / 100.0).collect()
    }

    #[test]
    fn the_rate_warms_up_then_falls_towards_its_floor() {
        let under = |decay| rates(RateSchedule { decay, ..LINEAR });
        assert_eq!(under(Decay::Constant), [5.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0]);
        assert_eq!(under(Decay::Linear), [5.0, 10.0, 10.0, 8.0, 6.0, 4.0, 2.0, 2.0]);
        assert_eq!(under(Decay::Cosine), [5.0, 10.0, 10.0, 8.83, 6.0, 3.17, 2.0, 2.0]);
        let wsd = RateSchedule { decay: Decay::Wsd, decay_start: 4, total: 8, ..LINEAR };
        assert_eq!(rates(wsd), [5.0, 10.0, 10.0, 10.0, 10.0, 8.0, 6.0, 4.0]);
    }

    #[test]
    fn a_second_warm_up_joins_the_curve_and_never_passes_it() {
        let rewarmed = |decay, from| {
            let rewarming = Some(Rewarming { after: 3, from, updates: 3 });
            rates(RateSchedule { decay, rewarming, ..LINEAR })[2..].to_vec()
        };
        assert_eq!(rewarmed(Decay::Constant, 2.0), [2.0, 4.0, 6.0, 8.0, 10.0, 10.0]);
        assert_eq!(rewarmed(Decay::Linear, 6.0), [6.0, 6.5, 6.0, 4.0, 2.0, 2.0]);
    }
}
