//! What settings mean: their defaults filled in, and the parts that they describe.

use std::time::Duration;

use motley_transport::Mesh;

use super::choices::{LossScale, Optimizer, Transport};
use super::training::Settings;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::optim::{Decay, DynamicScale, FixedScale, LossScaler, RateSchedule, Rule};
use crate::planner::Pins;
use crate::setting::{LR, LR_SCHEDULE, MIN_LR, STEPS};
use crate::threads::lock;

impl Settings {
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
            (Some(_), _) => 2e-4,
            (None, Some(_)) => 2e-5,
            (None, None) => 6e-4,
        })
    }

    pub(crate) fn resolved_warmup(&self) -> u64 {
        self.warmup_steps.unwrap_or(self.steps.map_or(0, |steps| (steps / 20).min(100)))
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
        Ok(RateSchedule { peak, floor, warmup, total, decay: self.lr_schedule })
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
