//! What became of a step.

use serde::{Deserialize, Serialize};

use super::plan_change::PlanChange;
use super::worker_stats::WorkerStats;
use crate::ids::Step;

/// What became of a step: a line of `metrics.jsonl`.
// A new field needs `#[serde(default)]`, or a resumed run would not know its old lines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// Counted from 1, skipped steps too.
    pub step: Step,
    /// The mean over its trained tokens, before the update. None if it had none.
    pub loss: Option<f64>,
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
