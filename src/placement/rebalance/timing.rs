//! Sets the time that each device spent in a step's passes against what its profile gives for them.

use super::problem::Problem;
use crate::events::{Activity, Span, StepRecord};
use crate::planner::{self, PassTime};
use crate::schedule::{Action, Plan, Work};

/// The time of some passes of one device. Waits for other devices are no part of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceTiming {
    pub measured_seconds: f64,
    pub profiled_seconds: f64,
}

impl DeviceTiming {
    pub fn add(&mut self, other: Self) {
        self.measured_seconds += other.measured_seconds;
        self.profiled_seconds += other.profiled_seconds;
    }

    /// How many times as long as profiled the passes took. None if there were none.
    pub fn slowdown(self) -> Option<f64> {
        let slowdown = self.measured_seconds / self.profiled_seconds;
        (slowdown > 0.0 && slowdown.is_finite()).then_some(slowdown)
    }
}

/// What the profile gives for the passes of one plan.
pub struct ProfiledPasses {
    /// F, I and W of each stage of each replica.
    stages: Vec<Vec<[PassTime; 3]>>,
}

impl ProfiledPasses {
    pub fn new(problem: &Problem, plan: &Plan) -> Self {
        Self { stages: planner::stage_times(&problem.workload, &problem.hardware, plan) }
    }

    /// The timing of every device on offer, in a step under that plan. Workers on one adapter wait
    /// for each other within their passes, so they all get the timing of their sum.
    pub fn compare(&self, problem: &Problem, plan: &Plan, step: &StepRecord) -> Vec<DeviceTiming> {
        let mut by_adapter = vec![DeviceTiming::default(); problem.adapters.len()];
        for (rank, worker) in step.workers.iter().enumerate() {
            let (replica, _) = plan.position_of(rank);
            let tokens = &step.microbatch_tokens[replica.0];
            let sum = &mut by_adapter[problem.adapters[plan.devices[rank]]];
            for span in &worker.spans {
                sum.add(self.of_span(replica.0, tokens, span).unwrap_or_default());
            }
        }
        problem.adapters.iter().map(|&adapter| by_adapter[adapter]).collect()
    }

    /// None unless the span is of a pass that only computed.
    fn of_span(&self, replica: usize, tokens: &[usize], span: &Span) -> Option<DeviceTiming> {
        let Action { stage, work, microbatch } = span.name.parse().ok()?;
        // A stage's first F may wait for the new weights of any of its layers.
        if span.activity != Activity::Compute || (work == Work::Forward && microbatch.0 == 0) {
            return None;
        }
        let tokens = *tokens.get(microbatch.0)? as f64;
        let [forward, input, weight] = self.stages[replica]
            .get(stage.0)?
            .map(|pass| pass.fixed_seconds + pass.token_seconds * tokens);
        Some(DeviceTiming {
            measured_seconds: span.end.saturating_duration_since(span.start).as_secs_f64(),
            profiled_seconds: match work {
                Work::Forward => forward,
                Work::Input => input,
                Work::Weight => weight,
                Work::Backward => input + weight,
            },
        })
    }
}
