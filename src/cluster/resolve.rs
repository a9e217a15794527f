//! What settings mean: their defaults filled in, and the parts that they describe.

use std::time::Duration;

use super::{LossScale, Optimizer, Settings};
use crate::console;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::{Config, Model};
use crate::optim::{Decay, DynamicScale, FixedScale, LossScaler, RateSchedule, Rule};
use crate::planner::Pins;
use crate::threads::lock;

pub(super) fn default_seq_len(max_positions: usize) -> usize {
    max_positions.clamp(2, 1024)
}

/// A length beyond the model's positions gets a warning, or is refused.
pub(super) fn check_seq_len(config: &Config, seq_len: usize) -> Result<()> {
    let most = config.max_positions;
    // An example's last token is only a target.
    if seq_len.saturating_sub(1) > most {
        let beyond = format!(
            "--seq-len {seq_len} is beyond the {most} positions that the model was made for"
        );
        if config.has_learned_positions {
            return Err(Error::input(format!("{beyond}. Lower it")));
        }
        console::warn(beyond);
    }
    Ok(())
}

impl Settings {
    pub(super) fn resolved_seq_len(&self, model: &Model) -> usize {
        let of_data = lock(&model.data_needs).longest_example;
        self.seq_len.unwrap_or(default_seq_len(model.most_positions()).max(of_data))
    }

    pub(super) fn resolved_lr(&self, model: &Model) -> f64 {
        self.lr.unwrap_or(match (&model.adapter, model.stored_weights()) {
            (Some(_), _) => 2e-4,
            (None, Some(_)) => 2e-5,
            (None, None) => 6e-4,
        })
    }

    pub(super) fn resolved_warmup(&self) -> u64 {
        self.warmup_steps.unwrap_or(self.steps.map_or(0, |steps| (steps / 20).min(100)))
    }

    pub(super) fn host_patience(&self) -> Duration {
        Duration::try_from_secs_f64(self.host_timeout.clamp(1.0, 1e6)).unwrap_or_default()
    }

    pub(super) fn rule(&self) -> Rule {
        match self.optimizer {
            Optimizer::Adamw => Rule::AdamW { beta1: self.beta1, beta2: self.beta2, eps: self.eps },
            Optimizer::Sgd => Rule::Sgd,
        }
    }

    /// The type of gradients between workers.
    pub(super) fn wire(&self, operands: Dtype) -> Dtype {
        self.reduce_dtype.unwrap_or(operands)
    }

    pub(super) fn pins(&self) -> Result<Pins> {
        Ok(Pins {
            pp: self.pp,
            dp: self.dp,
            micro_batch_size: self.micro_batch_size,
            schedule: self.schedule.resolve()?,
            barrier: self.optimizer_barrier.pinned(),
            recompute: self.recompute.pinned(),
        })
    }

    pub(super) fn scaler(&self, operands: Dtype) -> Box<dyn LossScaler> {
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

    pub(super) fn rates(&self, model: &Model) -> Result<RateSchedule> {
        let total = match self.steps {
            Some(steps) => steps,
            None if self.lr_schedule == Decay::Constant => 0,
            None => {
                return Err(Error::input(
                    "a falling learning rate needs `steps`: set it, or a constant `lr_schedule`",
                ));
            }
        };
        let (peak, floor) = (self.resolved_lr(model), self.min_lr);
        if floor > peak {
            return Err(Error::input(format!("--min-lr {floor} is above --lr {peak}")));
        }
        Ok(RateSchedule {
            peak,
            floor,
            warmup: self.resolved_warmup(),
            total,
            decay: self.lr_schedule,
        })
    }
}
