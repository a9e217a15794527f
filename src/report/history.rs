//! The figures of a run from its first step on, including those from before a resume.

use std::collections::{BTreeMap, BTreeSet};

use super::metrics::MetricsLine;
use super::series::Series;
use super::standing::Standing;
use crate::events::Rewards;
use crate::ids::Step;

#[derive(Default)]
pub struct History {
    pub loss: Series,
    pub validation_loss: Series,
    pub validation_loss_by_file: BTreeMap<String, Series>,
    pub standing: Standing,
    pub rewards: RewardSeries,
    pub validation_rewards: RewardSeries,
    pub grad_norm: Series,
    pub lr: Series,
    pub loss_scale: Series,
    /// The loss scale, with a point only at each skipped step.
    pub skips: Series,
    pub tokens_per_second: Series,
    /// The loss of step 1.
    pub first_loss: Option<f64>,
    /// The validation loss before step 1, unless the held-out data has changed since.
    pub first_validation_loss: Option<f64>,
    /// The steps after which the validation loss was computed.
    pub evaluated: BTreeSet<Step>,
    pub last_step: u64,
    pub tokens: u64,
    /// The time spent in steps, without evaluations and pauses.
    pub seconds: f64,
}

/// Both are empty unless the run is on preference pairs.
#[derive(Default)]
pub struct RewardSeries {
    pub margin: Series,
    pub accuracy: Series,
}

impl RewardSeries {
    fn push(&mut self, step: u64, rewards: Option<Rewards>) {
        self.margin.push(step, rewards.map(|rewards| rewards.margin));
        self.accuracy.push(step, rewards.map(|rewards| rewards.accuracy));
    }
}

impl History {
    pub fn push(&mut self, line: MetricsLine<'_>) {
        let step = line.step().0;
        self.last_step = step;
        match line {
            MetricsLine::Step(record) => {
                let scale = f64::from(record.loss_scale);
                if step == 1 {
                    self.first_loss = record.loss;
                }
                self.loss.push(step, record.loss);
                self.rewards.push(step, record.rewards);
                self.grad_norm.push(step, record.grad_norm);
                self.lr.push(step, record.lr);
                self.loss_scale.push(step, scale);
                self.skips.push(step, record.skipped.then_some(scale));
                self.tokens_per_second.push(step, record.tokens_per_second);
                self.tokens += record.tokens;
                self.seconds += record.seconds;
            }
            MetricsLine::Evaluation(evaluation) => {
                if evaluation
                    .held_out
                    .as_ref()
                    .is_some_and(|data| self.standing.is_of_other_data(data))
                {
                    self.first_validation_loss = None;
                }
                if step == 0 {
                    self.first_validation_loss = evaluation.loss;
                }
                self.validation_loss.push(step, evaluation.loss);
                for (file, &loss) in &evaluation.loss_by_file {
                    self.validation_loss_by_file.entry(file.clone()).or_default().push(step, loss);
                }
                self.standing.push(evaluation);
                self.validation_rewards.push(step, evaluation.rewards);
                self.evaluated.insert(evaluation.step);
            }
        }
    }

    pub fn skipped_steps(&self) -> u64 {
        self.skips.whole().map_or(0, |skips| skips.count)
    }
}
