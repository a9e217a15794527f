//! What became of a step.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::plan_change::PlanChange;
use super::worker_stats::WorkerStats;
use crate::ids::Step;

/// The rewards that an objective gave some preference pairs, as means over them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, Display)]
#[display("reward margin {margin:.4}  accuracy {:.0}%", 100.0 * accuracy)]
#[non_exhaustive]
pub struct Rewards {
    /// Of the chosen completions.
    #[serde(rename = "reward_chosen")]
    pub chosen: f64,
    /// Of the rejected ones.
    #[serde(rename = "reward_rejected")]
    pub rejected: f64,
    /// The first less the second.
    #[serde(rename = "reward_margin")]
    pub margin: f64,
    /// The share of the pairs whose chosen completion had the higher reward.
    #[serde(rename = "reward_accuracy")]
    pub accuracy: f64,
}

impl Rewards {
    /// From each pair's two rewards. None if there is no pair.
    pub(crate) fn mean_of(pairs: &[[f64; 2]]) -> Option<Self> {
        let mean =
            |of: fn(&[f64; 2]) -> f64| pairs.iter().map(of).sum::<f64>() / pairs.len() as f64;
        (!pairs.is_empty()).then(|| Self {
            chosen: mean(|[chosen, _]| *chosen),
            rejected: mean(|[_, rejected]| *rejected),
            margin: mean(|[chosen, rejected]| chosen - rejected),
            accuracy: mean(|[chosen, rejected]| f64::from(chosen > rejected)),
        })
    }
}

/// What became of a step: a line of `metrics.jsonl`.
// A new field needs `#[serde(default)]`, or a resumed run would not know its old lines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// Counted from 1, skipped steps too.
    pub step: Step,
    /// The mean over its trained tokens or its pairs, before the update. None if it had none.
    pub loss: Option<f64>,
    /// Of its preference pairs, if it had any.
    #[serde(flatten)]
    pub rewards: Option<Rewards>,
    /// Of the whole model, unscaled and before clipping. None if the step was skipped.
    pub grad_norm: Option<f64>,
    /// The learning rate that it used, or would have.
    pub lr: f64,
    /// The loss scale that it used.
    pub loss_scale: f32,
    /// Whether it changed nothing, because the loss scale was too high, a gradient was not finite, or no
    /// token was trained.
    pub skipped: bool,
    /// How often it ran again, because an f16 tensor needed another scale.
    #[serde(default)]
    pub redone: u32,
    /// The tokens that went through the model.
    pub tokens: u64,
    /// Those of them that had a target.
    pub trained_tokens: u64,
    /// By the wall clock, since the step before it ended.
    pub seconds: f64,
    /// Over all devices.
    pub tokens_per_second: f64,
    /// The change of plan that was made just before it, if one was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_change: Option<PlanChange>,
    /// For each replica, the tokens in each of its microbatches.
    #[serde(skip)]
    pub(crate) microbatch_tokens: Vec<Vec<usize>>,
    /// In the order of their ranks.
    #[serde(skip)]
    pub(crate) workers: Vec<WorkerStats>,
}
