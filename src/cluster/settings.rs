//! How to train. Each field is a flag and a config key too, and its comment is the flag's help.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, FromArgMatches, ValueEnum};
use serde::{Serialize, Serializer};

use super::{Float, ScheduleSource};
use crate::error::{Error, Result};
use crate::kernels::KernelMode;
use crate::optim::Decay;
use crate::worker::GradSync;

/// The precision of matrix operands and their gradients. Everything else is f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// f16 if it is clearly faster on the devices present, or if only it fits
    Auto,
    /// Single precision throughout
    F32,
    /// Mixed precision, with a loss scale
    F16,
}

/// Parses the value of a flag that names a floating-point format.
pub(crate) fn float_parser() -> impl TypedValueParser<Value = Float> {
    let possible = Float::ALL.map(|dtype| {
        PossibleValue::new(dtype.name()).help(match dtype {
            Float::F32 => "32 bits",
            Float::F16 => "16 bits, up to 65504",
            Float::Bf16 => "16 bits with the range of f32, and coarser",
        })
    });
    PossibleValuesParser::new(possible).map(|name| {
        Float::ALL.into_iter().find(|dtype| dtype.name() == name).expect("a possible value")
    })
}

/// The update rule, as PyTorch defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam with decoupled weight decay
    Adamw,
    /// Without momentum
    Sgd,
}

/// How the workers of one process talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Through memory
    Auto,
    /// Over QUIC on loopback
    Quic,
}

/// A choice that the planner makes unless it is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Switch {
    /// The planner decides
    Auto,
    /// Always
    On,
    /// Never
    Off,
}

impl Switch {
    pub(super) fn pinned(self) -> Option<bool> {
        (self != Self::Auto).then_some(self == Self::On)
    }
}

/// What the loss is multiplied by in f16, so that small gradients do not vanish.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// It falls after an overflow and grows after clean steps.
    Dynamic,
    /// It stays.
    Fixed(f32),
}

impl FromStr for LossScale {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "dynamic" => Ok(Self::Dynamic),
            _ => text.parse().map(Self::Fixed).map_err(|_| "expected `dynamic` or a number"),
        }
    }
}

impl Serialize for LossScale {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Dynamic => serializer.serialize_str("dynamic"),
            Self::Fixed(scale) => serializer.serialize_f32(*scale),
        }
    }
}

const BATCH: &str = "Batches";
const OPTIMIZER: &str = "Optimizer";
const PRECISION: &str = "Precision";
const LAYOUT: &str = "Devices and layout";
pub(super) const HOSTS: &str = "Hosts";

/// How to train. Start from [`Settings::default`], which has the command line's defaults.
#[derive(Clone, Debug, Serialize, Args)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Settings {
    /// Steps to take: global batches, applied or skipped
    #[arg(long, value_name = "N", help_heading = BATCH)]
    pub steps: Option<u64>,
    /// Examples in a step, over all replicas
    #[arg(long, value_name = "N", default_value_t = 8, help_heading = BATCH)]
    pub batch_size: usize,
    /// Examples in one pass; it changes only rounding. The planner chooses by default
    #[arg(long, value_name = "N", help_heading = BATCH)]
    pub micro_batch_size: Option<usize>,
    /// Tokens in the longest example. By default it follows the data, up to the model's limit
    #[arg(long, value_name = "N", help_heading = BATCH)]
    pub seq_len: Option<usize>,
    /// Decides random weights and the order of examples
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = BATCH)]
    pub seed: u32,

    /// The update rule
    #[arg(long, default_value = "adamw", help_heading = OPTIMIZER)]
    pub optimizer: Optimizer,
    /// The peak learning rate. By default 2e-5, or 2e-4 for LoRA, or 6e-4 from random weights
    #[arg(long, value_name = "X", help_heading = OPTIMIZER)]
    pub lr: Option<f64>,
    /// How the rate falls after its warm-up, counted in applied updates
    #[arg(long, default_value = "cosine", help_heading = OPTIMIZER)]
    pub lr_schedule: Decay,
    /// The rate that it falls towards
    #[arg(long, value_name = "X", default_value_t = 0.0, help_heading = OPTIMIZER)]
    pub min_lr: f64,
    /// Updates over which the rate rises. By default a twentieth of the steps, at most 100
    #[arg(long, value_name = "N", help_heading = OPTIMIZER)]
    pub warmup_steps: Option<u64>,
    /// Adam's memory of the gradient
    #[arg(long, value_name = "X", default_value_t = 0.9, help_heading = OPTIMIZER)]
    pub beta1: f64,
    /// Adam's memory of the squared gradient
    #[arg(long, value_name = "X", default_value_t = 0.95, help_heading = OPTIMIZER)]
    pub beta2: f64,
    /// Added to Adam's denominator
    #[arg(long, value_name = "X", default_value = "1e-8", help_heading = OPTIMIZER)]
    pub eps: f64,
    /// For matrices; biases and norm weights are spared
    #[arg(long, value_name = "X", default_value_t = 0.1, help_heading = OPTIMIZER)]
    pub weight_decay: f64,
    /// The limit on the whole model's gradient norm; 0 is off
    #[arg(long, value_name = "X", default_value_t = 1.0, help_heading = OPTIMIZER)]
    pub clip_norm: f64,

    /// Of matrix operands and their gradients
    #[arg(long, default_value = "auto", value_parser = Precision::parser(), help_heading = PRECISION)]
    pub precision: Precision,
    /// Whether products and attention run on tensor cores
    #[arg(long, default_value = "auto", help_heading = PRECISION)]
    pub kernels: KernelMode,
    /// Of gradients between workers. It follows the precision by default
    #[arg(long, value_parser = float_parser(), help_heading = PRECISION)]
    pub reduce_dtype: Option<Float>,
    /// What gradients are divided by before their sum. About the root of the replicas by default
    #[arg(long, value_name = "X", help_heading = PRECISION)]
    pub predivide_factor: Option<f32>,
    /// `dynamic`, or a fixed scale. f32 needs none
    #[arg(long, value_name = "dynamic|X", default_value = "dynamic", help_heading = PRECISION)]
    pub loss_scale: LossScale,
    /// Where a dynamic scale starts
    #[arg(long, value_name = "X", default_value_t = 65536.0, help_heading = PRECISION)]
    pub initial_loss_scale: f32,
    /// The floor of a dynamic scale
    #[arg(long, value_name = "X", default_value_t = 1.0, help_heading = PRECISION)]
    pub min_loss_scale: f32,
    /// Clean steps in a row after which the scale grows
    #[arg(long, value_name = "N", default_value_t = 2000, help_heading = PRECISION)]
    pub loss_scale_interval: u64,
    /// The factor by which it grows
    #[arg(long, value_name = "X", default_value_t = 2.0, help_heading = PRECISION)]
    pub loss_scale_growth: f32,
    /// The factor by which it falls after an overflow
    #[arg(long, value_name = "X", default_value_t = 0.5, help_heading = PRECISION)]
    pub loss_scale_backoff: f32,
    /// Overflows since its last growth at which it starts to fall
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = PRECISION)]
    pub loss_scale_hysteresis: u64,

    /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU
    #[arg(long, value_name = "0,1", value_delimiter = ',', help_heading = LAYOUT)]
    pub devices: Vec<usize>,
    /// Devices in one pipeline. The planner chooses by default
    #[arg(long, value_name = "P", help_heading = LAYOUT)]
    pub pp: Option<usize>,
    /// Replicas of the pipeline. The planner chooses by default
    #[arg(long, value_name = "D", help_heading = LAYOUT)]
    pub dp: Option<usize>,
    /// auto, gpipe, 1f1b, interleaved, zb-h1, zb-h2, zb, zb-v, or a CSV file in PyTorch's format
    #[arg(long, value_name = "KIND|FILE", default_value = "auto", help_heading = LAYOUT)]
    pub schedule: ScheduleSource,
    /// Whether a step waits for the last one's verdict before it starts; the bits are the same
    #[arg(long, default_value = "auto", help_heading = LAYOUT)]
    pub optimizer_barrier: Switch,
    /// Whether layers run again in the backward pass, to save memory
    #[arg(long, default_value = "auto", help_heading = LAYOUT)]
    pub recompute: Switch,
    /// What each worker may take, such as 8GiB: one size, or one for each. By default the driver's
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = bytes, help_heading = LAYOUT)]
    pub memory: Vec<u64>,
    /// A run's plan.json, to repeat that run bit for bit
    #[arg(long, value_name = "FILE", help_heading = LAYOUT)]
    pub plan: Option<PathBuf>,
    /// When a gradient's reduction starts
    #[arg(long, default_value = "overlap", help_heading = LAYOUT)]
    pub grad_sync: GradSync,
    /// The most gradients, in f32, that are reduced as one
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = bytes, help_heading = LAYOUT)]
    pub bucket_size: u64,
    /// Every step uses the same parameters, so workers need not say which; a change is an error
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set, help_heading = LAYOUT)]
    pub static_graph: bool,
    /// Between the workers of one process
    #[arg(long, default_value = "auto", help_heading = LAYOUT)]
    pub transport: Transport,
    /// How long a silent host, or a device that finishes no work, is waited for
    #[arg(long, value_name = "SECONDS", default_value_t = 30.0, help_heading = HOSTS)]
    pub host_timeout: f64,
    /// Seconds without progress on any worker or device after which the job is given up
    #[arg(long, value_name = "SECONDS", default_value_t = 300, help_heading = HOSTS)]
    pub stall_timeout: u64,
}

pub(super) fn bytes(text: &str) -> Result<u64, &'static str> {
    text.parse().map(|size: ByteSize| size.0).map_err(|_| "expected a size such as 8GiB")
}

impl Default for Settings {
    fn default() -> Self {
        let no_flags = Self::augment_args(clap::Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&no_flags).expect("every flag has a default")
    }
}

/// Refuses `value` unless it is absent or `holds`.
pub(super) fn require<T: fmt::Display + Copy>(
    flag: &str,
    value: impl Into<Option<T>>,
    (wanted, holds): (&str, fn(T) -> bool),
) -> Result<()> {
    match value.into() {
        Some(value) if !holds(value) => {
            Err(Error::input(format!("--{flag} must be {wanted}, not {value}")))
        }
        _ => Ok(()),
    }
}

pub(super) const COUNT: (&str, fn(u64) -> bool) =
    ("from 1 to 10^12", |n| (1..=1_000_000_000_000).contains(&n));

/// A healthy host is heard twice a second.
pub(super) const HOST_TIMEOUT: (&str, fn(f64) -> bool) =
    ("from 1 to 1000000 seconds", |seconds| (1.0..=1e6).contains(&seconds));

impl Settings {
    pub(super) fn check(&self) -> Result<()> {
        let size: (_, fn(usize) -> bool) = ("from 1 to 16777216", |n| (1..=1 << 24).contains(&n));
        let amount: (_, fn(f64) -> bool) =
            ("a number from 0 to 1e30", |x| (0.0..=1e30).contains(&x));
        let beta: (_, fn(f64) -> bool) = ("at least 0 and below 1", |x| (0.0..1.0).contains(&x));
        let scale: (_, fn(f32) -> bool) =
            ("a number from 1e-30 to 1e30", |x| (1e-30..=1e30).contains(&x));
        require("steps", self.steps, COUNT)?;
        require("batch-size", self.batch_size, size)?;
        require("micro-batch-size", self.micro_batch_size, size)?;
        require(
            "seq-len",
            self.seq_len,
            ("from 2 to 16777216", |n: usize| (2..=1 << 24).contains(&n)),
        )?;
        require("lr", self.lr, amount)?;
        require("min-lr", self.min_lr, amount)?;
        require("beta1", self.beta1, beta)?;
        require("beta2", self.beta2, beta)?;
        require("eps", self.eps, amount)?;
        require("weight-decay", self.weight_decay, amount)?;
        require("clip-norm", self.clip_norm, amount)?;
        require("predivide-factor", self.predivide_factor, scale)?;
        if let LossScale::Fixed(fixed) = self.loss_scale {
            require("loss-scale", fixed, scale)?;
        }
        require("initial-loss-scale", self.initial_loss_scale, scale)?;
        require("min-loss-scale", self.min_loss_scale, scale)?;
        require("loss-scale-interval", self.loss_scale_interval, COUNT)?;
        require(
            "loss-scale-growth",
            self.loss_scale_growth,
            ("from 1 to 65536", |x: f32| (1.0..=65536.0).contains(&x)),
        )?;
        require(
            "loss-scale-backoff",
            self.loss_scale_backoff,
            ("between 0 and 1", |x: f32| x > 0.0 && x < 1.0),
        )?;
        require("loss-scale-hysteresis", self.loss_scale_hysteresis, COUNT)?;
        require("pp", self.pp, size)?;
        require("dp", self.dp, size)?;
        require("bucket-size", self.bucket_size, ("at least 1KiB", |bytes: u64| bytes >= 1024))?;
        require("host-timeout", self.host_timeout, HOST_TIMEOUT)?;
        require("stall-timeout", self.stall_timeout, COUNT)
    }
}
