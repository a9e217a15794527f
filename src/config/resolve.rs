//! What settings mean: their defaults filled in, and the parts that they describe.

use std::time::Duration;

use motley_transport::Mesh;

use super::choices::{LossScale, ObjectiveKind, Optimizer, Transport};
use super::training::Settings;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::{Dpo, Model, PairObjective};
use crate::optim::{Decay, DynamicScale, FixedScale, LossScaler, RateSchedule, Rule};
use crate::planner::Pins;
use crate::setting::{
    COLUMNS, DECAY_STEPS, DPO_BETA, IGNORE_COLUMNS, LR, LR_SCHEDULE, MIN_LR, OBJECTIVE, STEPS,
};
use crate::threads::lock;

/// TRL's default.
const USUAL_DPO_BETA: f64 = 0.1;

impl Settings {
    /// Whether `model` is to be trained on preference pairs, whatever else the data holds.
    pub(crate) fn asks_for_pairs(&self, model: &Model) -> bool {
        self.objective == ObjectiveKind::Dpo || self.dpo_beta.is_some() || model.objective.is_some()
    }

    /// Gives the model the objective that these settings call for, on data that `has_pairs` or not.
    pub(crate) fn choose_objective(&self, mut model: Model, has_pairs: bool) -> Result<Model> {
        if matches!(model.objective, Some(PairObjective::Own(_))) {
            if self.objective != ObjectiveKind::Auto || self.dpo_beta.is_some() {
                return Err(Error::input(format!(
                    "with an objective of your own, leave out {OBJECTIVE} and {DPO_BETA}"
                )));
            }
        } else if has_pairs || self.asks_for_pairs(&model) {
            self.objective.check_against(true)?;
            let beta = self.dpo_beta.unwrap_or(USUAL_DPO_BETA);
            model.objective = Some(PairObjective::Dpo(Dpo { beta }));
        }
        Ok(model)
    }

    /// The length of examples where neither the user nor the data asks for another.
    pub(crate) fn usual_seq_len(max_positions: usize) -> usize {
        max_positions.clamp(2, 1024)
    }

    pub(crate) fn resolved_seq_len(&self, model: &Model) -> usize {
        let longest_example = lock(&model.data_needs).longest_example;
        self.seq_len.unwrap_or(Self::usual_seq_len(model.most_positions()).max(longest_example))
    }

    pub(crate) fn resolved_lr(&self, model: &Model) -> f64 {
        self.lr.unwrap_or(match (&model.adapter, model.stored_weights()) {
            (Some(_), _) if model.objective.is_some() => 1e-5,
            (None, Some(_)) if model.objective.is_some() => 1e-6,
            (Some(_), _) => 2e-4,
            (None, Some(_)) => 2e-5,
            (None, None) => 6e-4,
        })
    }

    pub(crate) fn resolved_warmup(&self) -> u64 {
        self.warmup_steps.unwrap_or(self.steps.map_or(0, RateSchedule::usual_warmup))
    }

    pub(crate) fn host_timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.host_timeout.clamp(1.0, 1e6)).unwrap_or_default()
    }

    pub(crate) fn stall_timeout(&self) -> Duration {
        Duration::from_secs(self.stall_timeout)
    }

    pub(crate) fn rule(&self) -> Rule {
        match self.optimizer {
            Optimizer::Adamw => Rule::AdamW { beta1: self.beta1, beta2: self.beta2, eps: self.eps },
            Optimizer::Sgd => Rule::Sgd,
        }
    }

    /// The bytes of the optimizer's moments for each trained number.
    pub(crate) fn moment_bytes(&self) -> u64 {
        match self.optimizer {
            Optimizer::Adamw => 8,
            Optimizer::Sgd => 0,
        }
    }

    /// The type in which gradients travel between workers.
    pub(crate) fn wire_dtype(&self, operands: Dtype) -> Dtype {
        self.reduce_dtype.unwrap_or(operands)
    }

    /// The choices that the user makes instead of the planner. It reads a schedule's file.
    pub(crate) fn pins(&self) -> Result<Pins> {
        Ok(Pins {
            pp: self.pp,
            dp: self.dp,
            micro_batch_size: self.micro_batch_size,
            schedule: self.schedule.resolve()?,
            barrier: self.optimizer_barrier.pinned(),
            recompute: self.recompute.pinned(),
            offload: self.offload.pinned(),
        })
    }

    pub(crate) fn loss_scaler(&self, operands: Dtype) -> Box<dyn LossScaler> {
        match self.loss_scale {
            _ if operands == Dtype::F32 => Box::new(FixedScale(1.0)),
            LossScale::Fixed(scale) => Box::new(FixedScale(scale)),
            LossScale::Dynamic => Box::new(DynamicScale {
                scale: self.initial_loss_scale,
                growth: self.loss_scale_growth,
                backoff: self.loss_scale_backoff,
                growth_interval: self.loss_scale_interval,
                floor: self.min_loss_scale.min(self.initial_loss_scale),
                hysteresis: self.loss_scale_hysteresis,
                clean_steps: 0,
                overflows: 0,
            }),
        }
    }

    pub(crate) fn rate_schedule(&self, model: &Model) -> Result<RateSchedule> {
        let total = match self.steps {
            Some(steps) => steps,
            None if self.lr_schedule == Decay::Constant => 0,
            None => {
                return Err(Error::input(format!(
                    "a falling learning rate needs {STEPS}: set it, or a constant {LR_SCHEDULE}"
                )));
            }
        };
        let peak = self.resolved_lr(model);
        let floor = self.min_lr;
        if floor > peak {
            return Err(Error::input(format!("{MIN_LR} {floor} is above {LR} {peak}")));
        }
        let warmup = self.resolved_warmup();
        let decay = self.lr_schedule;
        let decay_start = match (decay, self.decay_steps) {
            (Decay::Wsd, None) => warmup.max(total - total.div_ceil(5)),
            (Decay::Wsd, Some(steps)) if warmup + steps <= total => total - steps,
            (Decay::Wsd, Some(steps)) => {
                return Err(Error::input(format!(
                    "the run has {total} steps, too few for a warm-up of {warmup} and {DECAY_STEPS} {steps}"
                )));
            }
            (_, None) => warmup,
            (_, Some(_)) => {
                return Err(Error::input(format!("{DECAY_STEPS} needs {LR_SCHEDULE} wsd")));
            }
        };
        Ok(RateSchedule { peak, floor, warmup, decay_start, total, decay, rewarming: None })
    }
}

impl ObjectiveKind {
    /// Refuses data that `has_pairs`, or has none, if this objective is for the other kind.
    pub(crate) fn check_against(self, has_pairs: bool) -> Result<()> {
        match (self, has_pairs) {
            (Self::Sft, true) => Err(Error::input(format!(
                "the data holds preference pairs, and {OBJECTIVE} is sft. Leave that out, or train on \
                 the better answers with {COLUMNS} completion=chosen (messages=chosen if that is the \
                 whole chat) and {IGNORE_COLUMNS} rejected"
            ))),
            (Self::Dpo, false) => Err(Error::input(format!(
                "the data holds no preference pairs, which the objective needs. They have `chosen` \
                 and `rejected`; name other fields with {COLUMNS} chosen=NAME,rejected=NAME"
            ))),
            _ => Ok(()),
        }
    }
}

impl Transport {
    /// Meshes for `ranks` ranks that are all in this process.
    pub(crate) async fn local_meshes(self, ranks: usize) -> Result<Vec<Mesh>> {
        match self {
            Self::Quic => Ok(Mesh::quic_loopback(ranks).await?),
            Self::Auto => Ok(Mesh::in_memory(ranks)),
        }
    }
}
