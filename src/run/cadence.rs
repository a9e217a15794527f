//! When the next checkpoint is due. Nothing here reads a clock: it is told what steps and saves took.
//!
//! A save costs training its pause, and the time by which it *disturbs* the steps after it: the
//! first has to fill the pipeline again, and all share the host and the links with the writer. That
//! time is measured against the *calm* steps in between, by the token, since batches differ in size.

use std::collections::VecDeque;
use std::time::Duration;

use crate::checkpoint::Retention;
use crate::config::Interval;
use crate::statistics::median_low;

/// No automatic save waits longer, whatever it costs.
const LONGEST_GAP: Duration = Duration::from_secs(10 * 60);
/// Starting the workers again takes longer than this, so more saves would gain nothing.
const SHORTEST_GAP: Duration = Duration::from_secs(2);
/// The share of training's time that saves may cost.
const COST_SHARE: f64 = 0.01;
/// The share of the time for which the writer may keep the disk busy.
const BUSY_SHARE: f64 = 0.1;
/// The mean rate at which saves may write, which a home computer's SSD lasts for years.
const BYTES_PER_SECOND: f64 = (8 << 20) as f64;
/// The calm steps whose pace counts as the usual one.
const RECENT_STEPS: usize = 16;
/// The saves whose median cost counts, so that one slow moment does not put off the next ones.
const RECENT_SAVES: usize = 5;

/// The `count` checkpoints that a run keeps reach as far back as if it saved only when it must.
pub fn retention(interval: Interval, count: usize) -> Retention {
    match interval {
        Interval::Auto => Retention { count, spacing: LONGEST_GAP },
        Interval::Steps(_) | Interval::Time(_) => Retention::newest(count),
    }
}

/// What one or more steps did, and how long they took.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub tokens: u64,
    pub seconds: f64,
}

impl Work {
    fn plus(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, seconds: self.seconds + other.seconds }
    }
}

#[derive(Clone, Copy, Default)]
struct SaveTimes {
    pause: Duration,
    write: Duration,
    disturbed: Work,
}

pub struct Cadence {
    interval: Interval,
    checkpoint_bytes: u64,
    calm_steps: VecDeque<Work>,
    /// In seconds, of the saves before the last.
    earlier_costs: VecDeque<f64>,
    last_save: Option<SaveTimes>,
    /// Whether the step under way is. The workers' first one counts, since it compiles shaders.
    is_disturbed: bool,
    has_calm_step_since_save: bool,
}

impl Cadence {
    pub fn new(interval: Interval, checkpoint_bytes: u64) -> Self {
        Self {
            interval,
            checkpoint_bytes,
            calm_steps: VecDeque::new(),
            earlier_costs: VecDeque::new(),
            last_save: None,
            is_disturbed: true,
            has_calm_step_since_save: false,
        }
    }

    /// A save has begun, and training goes on after this `pause`.
    pub fn note_save(&mut self, pause: Duration) {
        if let Some(cost) = self.last_cost() {
            push_within(&mut self.earlier_costs, cost, RECENT_SAVES - 1);
        }
        self.last_save = Some(SaveTimes { pause, ..SaveTimes::default() });
        self.is_disturbed = true;
        self.has_calm_step_since_save = false;
    }

    /// The last save is on the disk, after this time in the background.
    pub fn note_write(&mut self, time: Duration) {
        if let Some(save) = &mut self.last_save {
            save.write = time;
        }
    }

    /// A step has ended, and the last save may be `still_writing`.
    pub fn note_step(&mut self, step: Work, still_writing: bool) {
        if !std::mem::replace(&mut self.is_disturbed, still_writing) {
            push_within(&mut self.calm_steps, step, RECENT_STEPS);
            self.has_calm_step_since_save = true;
        } else if let Some(save) = &mut self.last_save {
            save.disturbed = save.disturbed.plus(step);
        }
    }

    /// Whether to save after `step`, when training has gone on for `since_last` since the last save.
    pub fn is_due(&self, step: u64, since_last: Duration) -> bool {
        match self.interval {
            Interval::Steps(steps) => step.is_multiple_of(steps),
            Interval::Time(time) => since_last >= time,
            Interval::Auto if since_last >= LONGEST_GAP => true,
            // Without a calm step, nothing would tell what the last save has cost.
            Interval::Auto => {
                self.has_calm_step_since_save && since_last.as_secs_f64() >= self.gap_seconds()
            }
        }
    }

    /// The same after a save that has failed. Automatic ones would fail and warn every few seconds.
    pub fn is_due_after_failure(&self, step: u64, since_last: Duration) -> bool {
        self.is_due(step, since_last)
            && (self.interval != Interval::Auto || since_last >= LONGEST_GAP)
    }

    fn gap_seconds(&self) -> f64 {
        let costs = self.earlier_costs.iter().copied().chain(self.last_cost());
        let median_cost = median_low(costs).unwrap_or(0.0);
        let write = self.last_save.unwrap_or_default().write;
        (median_cost / COST_SHARE)
            .max(write.as_secs_f64() / BUSY_SHARE)
            .max(self.checkpoint_bytes as f64 / BYTES_PER_SECOND)
            .max(SHORTEST_GAP.as_secs_f64())
    }

    fn last_cost(&self) -> Option<f64> {
        let SaveTimes { pause, disturbed, .. } = self.last_save?;
        let calm = self.calm_steps.iter().copied().fold(Work::default(), Work::plus);
        let usual_seconds = match calm.tokens {
            0 => disturbed.seconds,
            tokens => calm.seconds * disturbed.tokens as f64 / tokens as f64,
        };
        Some(pause.as_secs_f64() + (disturbed.seconds - usual_seconds).max(0.0))
    }
}

/// Adds an item, and forgets the oldest if there are more than `most`.
fn push_within<T>(recent: &mut VecDeque<T>, item: T, most: usize) {
    recent.push_back(item);
    if recent.len() > most {
        recent.pop_front();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A job on a made-up clock. Its times are in seconds.
    #[derive(Clone, Copy)]
    struct Job {
        step: f64,
        pause: f64,
        refill: f64,
        write: f64,
        /// What a second of writing takes from the steps.
        slowdown: f64,
        bytes: u64,
        /// A step that something else holds up for a minute.
        hiccup: Option<u64>,
    }

    const ADAPTER: Job = Job {
        step: 20.0,
        pause: 0.05,
        refill: 0.5,
        write: 2.0,
        slowdown: 0.05,
        bytes: 100 << 20,
        hiccup: None,
    };

    struct History {
        gaps: Vec<f64>,
        cost_share: f64,
    }

    impl History {
        fn last_gap(&self) -> f64 {
            *self.gaps.last().unwrap()
        }
    }

    fn simulate(job: Job) -> History {
        let mut cadence = Cadence::new(Interval::Auto, job.bytes);
        let mut gaps = Vec::new();
        let mut useful = 0.0;
        let mut cost = 0.0;
        let mut since_last = 0.0;
        let mut refill = 0.0;
        let mut unwritten = 0.0_f64;
        for step in 1..=5000 {
            // Batches differ in size by far more than a save costs.
            let tokens = [700, 1300, 1000, 800, 1200][step as usize % 5];
            let own = job.step * tokens as f64 / 1000.0;
            let written = unwritten.min(own);
            let delay = std::mem::take(&mut refill) + written * job.slowdown;
            let seconds = own + delay + if job.hiccup == Some(step) { 60.0 } else { 0.0 };
            unwritten -= written;
            useful += own;
            cost += delay;
            since_last += seconds;
            if written > 0.0 && unwritten == 0.0 {
                cadence.note_write(Duration::from_secs_f64(job.write));
            }
            cadence.note_step(Work { tokens, seconds }, unwritten > 0.0);
            if cadence.is_due(step, Duration::from_secs_f64(since_last)) {
                cadence.note_save(Duration::from_secs_f64(job.pause));
                gaps.push(std::mem::take(&mut since_last));
                cost += job.pause;
                refill = job.refill;
                unwritten = job.write;
            }
        }
        History { gaps, cost_share: cost / useful }
    }

    #[test]
    fn an_adapter_is_saved_every_few_steps() {
        let History { gaps, cost_share } = simulate(ADAPTER);
        assert!(gaps.iter().all(|&gap| gap < 5.0 * ADAPTER.step), "{gaps:?}");
        assert!(cost_share <= COST_SHARE, "{cost_share}");
    }

    #[test]
    fn saves_cost_a_hundredth_whether_by_their_pause_the_pipeline_or_slowed_steps() {
        let free = Job { step: 2.0, pause: 0.0, refill: 0.0, slowdown: 0.0, ..ADAPTER };
        for job in [
            Job { pause: 1.5, ..free },
            Job { refill: 1.5, ..free },
            Job { write: 7.0, slowdown: 0.3, ..free },
        ] {
            let share = simulate(job).cost_share;
            assert!((0.009..0.011).contains(&share), "{share}");
        }
    }

    #[test]
    fn a_costly_save_or_a_long_step_still_leaves_ten_minutes_at_most() {
        let full_tune = Job { pause: 300.0, write: 0.0, bytes: 96 << 30, ..ADAPTER };
        let gaps = simulate(full_tune).gaps;
        assert!(gaps.iter().all(|gap| (600.0..630.0).contains(gap)), "{gaps:?}");
        assert_eq!(simulate(Job { step: 1000.0, ..ADAPTER }).gaps.len(), 5000);
    }

    #[test]
    fn a_save_that_costs_training_nothing_still_spares_the_disk() {
        let free = Job { step: 0.2, pause: 0.0, refill: 0.0, slowdown: 0.0, ..ADAPTER };
        for (job, gap) in [
            (Job { bytes: 512 << 20, write: 1.0, ..free }, 64.0),
            (Job { bytes: 1 << 20, write: 4.0, ..free }, 40.0),
            (Job { bytes: 1 << 20, write: 0.01, ..free }, 2.0),
        ] {
            let found = simulate(job).last_gap();
            assert!((gap..gap + 0.3).contains(&found), "{found}, not {gap}");
        }
    }

    #[test]
    fn one_slow_moment_does_not_put_off_the_saves_after_it() {
        for step in 100..110 {
            let gaps = simulate(Job { hiccup: Some(step), ..ADAPTER }).gaps;
            assert!(gaps.iter().all(|&gap| gap < 60.0 + 5.0 * ADAPTER.step), "{gaps:?}");
        }
    }

    #[test]
    fn a_given_interval_is_followed_even_after_a_failure_and_an_automatic_one_holds_back() {
        let minute = Duration::from_secs(60);
        let cadence = |interval| {
            let mut cadence = Cadence::new(interval, 0);
            (0..2).for_each(|_| cadence.note_step(Work { tokens: 1, seconds: 1.0 }, false));
            cadence
        };
        let by_steps = cadence(Interval::Steps(3));
        assert!(by_steps.is_due_after_failure(6, Duration::ZERO) && !by_steps.is_due(7, minute));
        let by_time = cadence(Interval::Time(60 * minute));
        assert!(by_time.is_due_after_failure(7, 60 * minute) && !by_time.is_due(7, 59 * minute));
        let auto = cadence(Interval::Auto);
        assert!(auto.is_due(7, minute) && !auto.is_due_after_failure(7, minute));
        assert!(auto.is_due_after_failure(7, LONGEST_GAP));
    }
}
