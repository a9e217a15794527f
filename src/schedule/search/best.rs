//! The best schedule that a search has found, and the bound that tells it when to stop.

use crate::schedule::costs::PipelineCosts;
use crate::schedule::simulate::is_faster;
use crate::schedule::{ActionRows, Work};

/// The fastest schedule so far. Of equally fast ones it keeps the first, which is the simplest.
pub struct BestSchedule {
    pub rows: ActionRows,
    pub step_time: f64,
    /// No schedule is faster than this.
    pub lower_bound: f64,
}

impl BestSchedule {
    pub fn new(pipeline: &PipelineCosts) -> Self {
        Self {
            rows: ActionRows::new(),
            step_time: f64::INFINITY,
            lower_bound: step_time_lower_bound(pipeline),
        }
    }

    pub fn offer(&mut self, step_time: f64, rows: impl FnOnce() -> ActionRows) {
        if is_faster(step_time, self.step_time) {
            self.rows = rows();
            self.step_time = step_time;
        }
    }

    pub fn is_optimal(&self) -> bool {
        !is_faster(self.lower_bound, self.step_time)
    }
}

/// A lower bound on the step time, at which the search can stop. A device must do all its own
/// work. It must also wait until any later stage has passed every microbatch both ways, and the
/// last gradient has come back.
pub fn step_time_lower_bound(pipeline: &PipelineCosts) -> f64 {
    let busy = pipeline.busy();
    let mut first_starts = vec![None; pipeline.devices()];
    let mut lower_bound = 0.0_f64;
    // The earliest time at which the first microbatch reaches the stage.
    let mut start = 0.0;
    // The least that the step goes on after the stage's last I.
    let mut way_back = f64::NEG_INFINITY;
    for (index, stage) in pipeline.stages.iter().enumerate() {
        let [forward, input, weight, _] = Work::ALL.map(|work| stage.duration(work));
        let first_start = *first_starts[stage.device].get_or_insert(start);
        let uncounted = if pipeline.barrier { 0.0 } else { first_start };
        way_back = way_back.max(weight - uncounted);
        let both_ways = pipeline.microbatches as f64 * (forward + input);
        lower_bound = lower_bound.max(first_start - uncounted + busy[stage.device]);
        lower_bound = lower_bound.max(start + both_ways + way_back);
        let delay = pipeline.delay_after(index);
        start += forward + delay;
        way_back += input + delay;
    }
    lower_bound
}
