//! How much work one submission may hold, from how long earlier ones took.
//!
//! A driver resets a GPU after two seconds in one submission, and a submission that is too short
//! leaves it idle. Where a stream is cut into submissions changes no result, so this alone may
//! follow a live measurement.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// The time that a submission should take. It leaves room for kernels that are forty times slower
/// than those that were timed.
const TARGET: Duration = Duration::from_millis(50);
/// The largest factor by which one slow submission shrinks the budget. It may only have compiled a
/// shader, or waited for another program.
const MOST_SHRINKING: usize = 8;

/// Work is counted in floating-point operations, or their equal in memory traffic.
pub(super) struct SubmissionBudget {
    budget: AtomicUsize,
    bounds: RangeInclusive<usize>,
}

impl SubmissionBudget {
    /// `dispatch_flops` is the most work that one dispatch does, which even a slow device of this
    /// kind finishes in time.
    pub fn new(dispatch_flops: usize) -> Self {
        let bounds = (dispatch_flops / 256).max(1)..=dispatch_flops.saturating_mul(16);
        Self { budget: (dispatch_flops / 8).into(), bounds }
    }

    /// The most work for a submission of more than one dispatch.
    pub fn get(&self) -> usize {
        self.budget.load(Ordering::Relaxed)
    }

    /// Learns from a submission that kept the device busy for `took`.
    pub fn observe(&self, work: usize, took: Duration) {
        let budget = self.get();
        let affordable = (work as f64 * TARGET.div_duration_f64(took)) as usize;
        let next = if took > TARGET {
            affordable.clamp(budget / MOST_SHRINKING, budget)
        } else {
            // The budget never grows far past work that was seen to be quick, because one time may
            // be wrong.
            affordable.min(work.saturating_mul(2)).max(budget)
        };
        self.budget.store(next.clamp(*self.bounds.start(), *self.bounds.end()), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{Adapter, Dtype, Gpu, Launch, QUAD, Shader, Stream};

    const DISPATCH_FLOPS: usize = 200_000_000_000;

    /// Simulates `count` full submissions on a device of this speed, and returns the seconds of
    /// each.
    fn submit(budget: &SubmissionBudget, flops_per_second: f64, count: usize) -> Vec<f64> {
        let one = |_| {
            let seconds = budget.get() as f64 / flops_per_second;
            budget.observe(budget.get(), Duration::from_secs_f64(seconds));
            seconds
        };
        (0..count).map(one).collect()
    }

    #[test]
    fn slow_and_fast_devices_settle_at_the_target_and_never_come_near_a_watchdog() {
        for flops_per_second in [1e11, 2e12, 6e13] {
            let seconds = submit(&SubmissionBudget::new(DISPATCH_FLOPS), flops_per_second, 10);
            assert!(seconds.iter().all(|&seconds| seconds <= 0.25), "{seconds:?}");
            assert!((seconds[9] - TARGET.as_secs_f64()).abs() < 1e-3, "{seconds:?}");
        }
    }

    #[test]
    fn a_stream_submits_before_a_launch_would_pass_the_budget() {
        const SHADER: Shader = Shader {
            name: "heavy",
            template: "@compute @workgroup_size(1) fn main() { store_y(0u, 0u, vec4(1.0)); }",
        };
        let gpu = Gpu::open(Adapter::numbered(0).unwrap()).unwrap();
        let stream = &mut Stream::new(&gpu);
        let y = stream.allocate(Dtype::F32, 1, QUAD);
        let launch = Launch::new(SHADER).write("y", y).flops(gpu.watcher.budget.get() * 2 / 5);
        (0..3).for_each(|_| stream.run(launch.clone()));
        // The first two launches were submitted, with the dispatch that counts the submission.
        assert_eq!((gpu.usage().submissions, gpu.usage().dispatches), (1, 3));
    }

    #[test]
    fn a_device_that_slows_down_gets_less_at_once() {
        let budget = SubmissionBudget::new(DISPATCH_FLOPS);
        submit(&budget, 1e13, 10);
        assert!(submit(&budget, 2e12, 2)[1] < 0.051);
    }

    #[test]
    fn one_wrong_time_moves_the_budget_only_a_little() {
        let budget = SubmissionBudget::new(DISPATCH_FLOPS);
        let first = budget.get();
        budget.observe(1000, Duration::ZERO);
        assert_eq!(budget.get(), first);
        budget.observe(first, Duration::ZERO);
        assert_eq!(budget.get(), 2 * first);
        budget.observe(0, Duration::from_secs(60));
        assert_eq!(budget.get(), 2 * first / MOST_SHRINKING);
    }
}
