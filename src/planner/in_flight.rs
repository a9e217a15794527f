//! How many microbatches a schedule keeps in flight on each stage, which decides its memory.

use super::activations::ActivationMemory;
use crate::schedule::{Action, Work};

/// The microbatches that a stage holds at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct InFlight {
    /// Those that have run F and wait for I.
    before_input: usize,
    /// Those that have run I and wait for W.
    before_weight: usize,
}

/// The two moments at which a stage is fullest. Which of them needs more memory depends on the
/// stage's layers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PeakInFlight {
    most_before_input: InFlight,
    most_before_weight: InFlight,
}

impl PeakInFlight {
    /// The peak of a stage that holds up to `count` microbatches after F, and defers no W.
    pub fn forwards(count: usize) -> Self {
        let moment = InFlight { before_input: count, before_weight: 0 };
        Self { most_before_input: moment, most_before_weight: moment }
    }

    /// The peak of each stage, when these rows run on their first `microbatches`.
    pub fn along(rows: &[Vec<Action>], stages: usize, microbatches: usize) -> Vec<Self> {
        let mut peaks = vec![Self::default(); stages];
        let mut held = vec![InFlight::default(); stages];
        for action in rows.iter().flatten().filter(|action| action.microbatch.0 < microbatches) {
            let now = &mut held[action.stage.0];
            match action.work {
                Work::Forward => now.before_input += 1,
                Work::Input => {
                    now.before_input -= 1;
                    now.before_weight += 1;
                }
                Work::Weight => now.before_weight -= 1,
                Work::Backward => now.before_input -= 1,
            }
            let peak = &mut peaks[action.stage.0];
            let by_input = |moment: InFlight| (moment.before_input, moment.before_weight);
            if by_input(*now) > by_input(peak.most_before_input) {
                peak.most_before_input = *now;
            }
            let by_weight = |moment: InFlight| (moment.before_weight, moment.before_input);
            if by_weight(*now) > by_weight(peak.most_before_weight) {
                peak.most_before_weight = *now;
            }
        }
        peaks
    }

    /// The most microbatches that are between their F and their I at once.
    pub fn window(self) -> usize {
        self.most_before_input.before_input
    }

    /// The most memory that the stage holds, for each token of a microbatch.
    pub fn bytes(self, activations: &ActivationMemory) -> f64 {
        let at = |moment: InFlight| {
            moment.before_input as f64 * activations.forward_bytes
                + moment.before_weight as f64 * activations.weight_bytes
        };
        at(self.most_before_input).max(at(self.most_before_weight))
    }
}
