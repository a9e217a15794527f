//! Which of a run's steps is the best so far, and how long ago that was.
//!
//! It follows from the lines of `metrics.jsonl` alone. Those are on the disk before each checkpoint,
//! and are cut back to it by a resume, so no kill or lost host can make the two disagree.

use std::path::Path;

use super::metrics::{Evaluation, MetricsLine, read_metrics};
use crate::config::quoted_path;
use crate::error::Result;
use crate::events::Score;
use crate::ids::Step;
use crate::setting::{BEST, TO};

/// Only the evaluations since the held-out data last changed count.
#[derive(Default)]
pub struct Standing {
    /// The fingerprint of that data. An older release has left none.
    held_out: Option<String>,
    /// Each evaluation whose loss was lower than all before it.
    improvements: Vec<Score>,
    latest: Option<Score>,
    evaluations_since_best: u64,
}

impl Standing {
    /// As it was after step `done` of the run in this folder, which may be training meanwhile.
    pub fn read(run: &Path, done: u64) -> Result<Self> {
        let mut standing = Self::default();
        read_metrics(run, Step(done), |line| {
            if let MetricsLine::Evaluation(evaluation) = line {
                standing.push(evaluation);
            }
        })?;
        Ok(standing)
    }

    pub(super) fn push(&mut self, evaluation: &Evaluation) {
        if evaluation.held_out != self.held_out {
            *self = Self { held_out: evaluation.held_out.clone(), ..Self::default() };
        }
        let score = Score { step: evaluation.step.0, loss: evaluation.loss.unwrap_or(f64::NAN) };
        self.latest = Some(score);
        if score.loss < self.best().map_or(f64::INFINITY, |best| best.loss) {
            self.improvements.push(score);
            self.evaluations_since_best = 0;
        } else {
            self.evaluations_since_best += 1;
        }
    }

    pub fn best(&self) -> Option<Score> {
        self.improvements.last().copied()
    }

    pub fn latest(&self) -> Option<Score> {
        self.latest
    }

    /// The steps that were each the best in their time, from the latest back.
    pub fn best_steps(&self) -> impl Iterator<Item = u64> {
        self.improvements.iter().rev().map(|score| score.step)
    }

    pub fn evaluations_since_best(&self) -> u64 {
        self.evaluations_since_best
    }

    /// Whether its evaluations are those of an older release.
    pub fn is_unmarked(&self) -> bool {
        self.latest.is_some() && self.held_out.is_none()
    }

    /// Whether it is known to have been measured on other data than that with this fingerprint.
    pub fn is_of_other_data(&self, fingerprint: &str) -> bool {
        self.held_out.as_ref().is_some_and(|own| own != fingerprint)
    }
}

/// What exports the best step of the run in this folder, fit to be pasted into a shell.
pub fn export_command(run: &Path) -> String {
    format!("motley export {} {BEST} {TO} {}", quoted_path(run), quoted_path(&run.join("best")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lower_loss_on_the_same_data_is_better() {
        let mut standing = Standing::default();
        let mut push = |step, loss, data: &str| {
            let held_out = Some(data.into());
            standing.push(&Evaluation { held_out, ..Evaluation::new(Step(step), loss) });
            (Vec::from_iter(standing.best_steps()), standing.evaluations_since_best())
        };
        assert_eq!(push(0, f64::NAN, "old"), (vec![], 1));
        assert_eq!(push(1, 3.0, "old"), (vec![1], 0));
        assert_eq!(push(2, 3.0, "old"), (vec![1], 1));
        assert_eq!(push(3, 2.0, "old"), (vec![3, 1], 0));
        assert_eq!(push(4, f64::NAN, "old"), (vec![3, 1], 1));
        assert_eq!(push(4, 9.0, "new"), (vec![4], 0));
    }
}
