//! How fast the recent steps of one layout were.

use std::collections::VecDeque;

use crate::events::StepRecord;

/// The steps that all figures are averaged over.
const RECENT_STEPS: usize = 20;

#[derive(Default)]
pub struct Pace {
    /// The newest comes first.
    recent: VecDeque<TimedStep>,
    steps_seen: u64,
}

struct TimedStep {
    tokens: u64,
    seconds: f64,
    /// The seconds in which each rank's device was at work.
    computing: Vec<f64>,
}

impl Pace {
    /// `computing` has the seconds in which each rank's device was at work, if they are known.
    pub fn push(&mut self, record: &StepRecord, computing: Vec<f64>) {
        // The first step also compiles shaders, so it counts only while it is the only one.
        if self.steps_seen == 1 {
            self.recent.clear();
        }
        self.steps_seen += 1;
        let StepRecord { tokens, seconds, .. } = *record;
        self.recent.push_front(TimedStep { tokens, seconds, computing });
        self.recent.truncate(RECENT_STEPS);
    }

    pub fn tokens_per_second(&self) -> Option<f64> {
        let tokens: u64 = self.recent.iter().map(|step| step.tokens).sum();
        Some(tokens as f64 / self.seconds()?)
    }

    /// The time that this many more steps will take.
    pub fn seconds_for(&self, steps: u64) -> Option<f64> {
        Some(self.seconds()? / self.recent.len() as f64 * steps as f64)
    }

    /// The share of the time in which the device of `rank` was at work.
    pub fn busy(&self, rank: usize) -> Option<f64> {
        let computing: Option<f64> = self.recent.iter().map(|step| step.computing.get(rank)).sum();
        // Steps overlap, so work that is counted for these may have begun before them.
        Some((computing? / self.seconds()?).min(1.0))
    }

    fn seconds(&self) -> Option<f64> {
        Some(self.recent.iter().map(|step| step.seconds).sum()).filter(|&seconds| seconds > 0.0)
    }
}
