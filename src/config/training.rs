//! How to train: batches, the optimizer, precision and the layout.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::choices::{CutDtype, LossScale, ObjectiveKind, Optimizer, Precision, Switch, Transport};
use super::limits::{self, require};
use super::schedule_source::ScheduleSource;
use super::spelling;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::optim::Decay;
use crate::quant::Quantize;
use crate::setting;
use crate::worker::GradSync;

/// How to train. Start from [`Settings::default`], which the command line starts from too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Settings {
    /// Steps to take: global batches, applied or skipped.
    pub steps: Option<u64>,
    /// Examples in a step, over all replicas.
    pub batch_size: usize,
    /// Examples in one pass; it changes only rounding. The planner chooses by default.
    pub micro_batch_size: Option<usize>,
    /// Tokens in the longest example. By default it follows the data, up to the model's limit.
    pub seq_len: Option<usize>,
    /// Decides random weights and the order of examples.
    pub seed: u32,

    /// What training minimises.
    pub objective: ObjectiveKind,
    /// How closely DPO holds the model to its start. By default 0.1. Giving it chooses DPO.
    pub dpo_beta: Option<f64>,

    /// The update rule.
    pub optimizer: Optimizer,
    /// The peak learning rate. By default 2e-5, or 2e-4 for LoRA, or 6e-4 from random weights.
    /// On preference pairs it is 1e-6, or 1e-5 for LoRA.
    pub lr: Option<f64>,
    /// How the rate falls after its warm-up, counted in applied updates.
    pub lr_schedule: Decay,
    /// The rate that it falls towards.
    pub min_lr: f64,
    /// Updates over which the rate rises. By default a twentieth of the steps, at most 100.
    pub warmup_steps: Option<u64>,
    /// The last updates of [`Decay::Wsd`], over which the rate falls. By default a fifth of the steps.
    pub decay_steps: Option<u64>,
    /// Adam's memory of the gradient.
    pub beta1: f64,
    /// Adam's memory of the squared gradient.
    pub beta2: f64,
    /// Added to Adam's denominator.
    pub eps: f64,
    /// It applies to matrices; biases and norm weights are spared.
    pub weight_decay: f64,
    /// The limit on the whole model's gradient norm; 0 is off.
    pub clip_norm: f64,

    /// The precision of matrix operands and their gradients.
    pub precision: Precision,
    /// Whether a frozen base is stored in fewer bits.
    pub quantize: Quantize,
    /// Whether products and attention run on tensor cores.
    pub kernels: KernelMode,
    /// The type of activations and their gradients between stages.
    pub cut_dtype: CutDtype,
    /// The type of gradients between workers. It follows the precision by default.
    pub reduce_dtype: Option<Dtype>,
    /// What gradients are divided by before their sum. About the root of the replicas by default.
    pub predivide_factor: Option<f32>,
    /// `dynamic`, or a fixed scale. f32 needs none.
    pub loss_scale: LossScale,
    /// Where a dynamic scale starts.
    pub initial_loss_scale: f32,
    /// The floor of a dynamic scale.
    pub min_loss_scale: f32,
    /// Clean steps in a row after which the scale grows.
    pub loss_scale_interval: u64,
    /// The factor by which it grows.
    pub loss_scale_growth: f32,
    /// The factor by which it falls after an overflow.
    pub loss_scale_backoff: f32,
    /// Overflows since its last growth at which it starts to fall.
    pub loss_scale_hysteresis: u64,

    /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU.
    #[serde(deserialize_with = "spelling::indices")]
    pub devices: Vec<usize>,
    /// Devices in one pipeline. The planner chooses by default.
    pub pp: Option<usize>,
    /// Replicas of the pipeline. The planner chooses by default.
    pub dp: Option<usize>,
    /// auto, gpipe, 1f1b, interleaved, zb-h1, zb-h2, zb, zb-v, or a CSV file in PyTorch's format.
    pub schedule: ScheduleSource,
    /// Whether a step waits for the last one's verdict before it starts; the bits are the same.
    pub optimizer_barrier: Switch,
    /// Whether layers run again in the backward pass, to save memory.
    pub recompute: Switch,
    /// Whether saved activations, optimizer state and frozen weights stay in the host's memory.
    pub offload: Switch,
    /// The bytes that each worker may take: one size, or one for each. By default the driver's figure.
    #[serde(deserialize_with = "spelling::sizes")]
    pub memory: Vec<u64>,
    /// A run's plan.json, to repeat that run bit for bit.
    pub plan: Option<PathBuf>,
    /// Keeps a run from moving work between devices when they are faster or slower than measured.
    pub no_rebalance: bool,
    /// When a gradient's reduction starts.
    pub grad_sync: GradSync,
    /// The most bytes of gradients, in f32, that are reduced as one.
    #[serde(deserialize_with = "spelling::size")]
    pub bucket_size: u64,
    /// Every step uses the same parameters, so workers need not say which; a change is an error.
    pub static_graph: bool,
    /// How the workers of one process talk.
    pub transport: Transport,
    /// The seconds for which a silent host, or a device that finishes no work, is waited for.
    pub host_timeout: f64,
    /// Seconds without progress on any worker or device after which the job is given up.
    pub stall_timeout: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            steps: None,
            batch_size: 8,
            micro_batch_size: None,
            seq_len: None,
            seed: 0,

            objective: ObjectiveKind::Auto,
            dpo_beta: None,

            optimizer: Optimizer::Adamw,
            lr: None,
            lr_schedule: Decay::Cosine,
            min_lr: 0.0,
            warmup_steps: None,
            decay_steps: None,
            beta1: 0.9,
            beta2: 0.95,
            eps: 1e-8,
            weight_decay: 0.1,
            clip_norm: 1.0,

            precision: Precision::Auto,
            quantize: Quantize::Auto,
            kernels: KernelMode::Auto,
            cut_dtype: CutDtype::Auto,
            reduce_dtype: None,
            predivide_factor: None,
            loss_scale: LossScale::Dynamic,
            initial_loss_scale: 65536.0,
            min_loss_scale: 1.0,
            loss_scale_interval: 2000,
            loss_scale_growth: 2.0,
            loss_scale_backoff: 0.5,
            loss_scale_hysteresis: 1,

            devices: Vec::new(),
            pp: None,
            dp: None,
            schedule: "auto".into(),
            optimizer_barrier: Switch::Auto,
            recompute: Switch::Auto,
            offload: Switch::Auto,
            memory: Vec::new(),
            plan: None,
            no_rebalance: false,
            grad_sync: GradSync::Overlap,
            bucket_size: 32 << 20,
            static_graph: false,
            transport: Transport::Auto,
            host_timeout: 30.0,
            stall_timeout: 300,
        }
    }
}

impl Settings {
    /// Refuses values that are wrong for any model and any hardware.
    pub(crate) fn check(&self) -> Result<()> {
        require(setting::STEPS, self.steps, limits::COUNT)?;
        require(setting::BATCH_SIZE, self.batch_size, limits::SIZE)?;
        require(setting::MICRO_BATCH_SIZE, self.micro_batch_size, limits::SIZE)?;
        require(setting::SEQ_LEN, self.seq_len, limits::LENGTH)?;
        require(setting::DPO_BETA, self.dpo_beta, limits::POSITIVE)?;
        if self.dpo_beta.is_some() && self.objective == ObjectiveKind::Sft {
            return Err(Error::input(format!(
                "{} means nothing with {} sft: leave one of them out",
                setting::DPO_BETA,
                setting::OBJECTIVE
            )));
        }
        require(setting::LR, self.lr, limits::AMOUNT)?;
        require(setting::MIN_LR, self.min_lr, limits::AMOUNT)?;
        require(setting::WARMUP_STEPS, self.warmup_steps, limits::COUNT_OR_ZERO)?;
        require(setting::DECAY_STEPS, self.decay_steps, limits::COUNT)?;
        require(setting::BETA1, self.beta1, limits::BETA)?;
        require(setting::BETA2, self.beta2, limits::BETA)?;
        require(setting::EPS, self.eps, limits::AMOUNT)?;
        require(setting::WEIGHT_DECAY, self.weight_decay, limits::AMOUNT)?;
        require(setting::CLIP_NORM, self.clip_norm, limits::AMOUNT)?;
        require(setting::PREDIVIDE_FACTOR, self.predivide_factor, limits::SCALE)?;
        require(setting::INITIAL_LOSS_SCALE, self.initial_loss_scale, limits::SCALE)?;
        require(setting::MIN_LOSS_SCALE, self.min_loss_scale, limits::SCALE)?;
        require(setting::LOSS_SCALE_INTERVAL, self.loss_scale_interval, limits::COUNT)?;
        require(setting::LOSS_SCALE_GROWTH, self.loss_scale_growth, limits::GROWTH)?;
        require(setting::LOSS_SCALE_BACKOFF, self.loss_scale_backoff, limits::BACKOFF)?;
        require(setting::LOSS_SCALE_HYSTERESIS, self.loss_scale_hysteresis, limits::COUNT)?;
        require(setting::PP, self.pp, limits::SIZE)?;
        require(setting::DP, self.dp, limits::SIZE)?;
        require(setting::MEMORY, self.memory.iter().copied().max(), limits::MEMORY_BYTES)?;
        require(setting::BUCKET_SIZE, self.bucket_size, limits::BUCKET_BYTES)?;
        require(setting::HOST_TIMEOUT, self.host_timeout, limits::HOST_TIMEOUT)?;
        require(setting::STALL_TIMEOUT, self.stall_timeout, limits::COUNT)?;
        if let LossScale::Fixed(scale) = self.loss_scale {
            require(setting::LOSS_SCALE, scale, limits::SCALE)?;
        }
        Ok(())
    }
}
