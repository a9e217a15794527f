//! The settings that are a choice among a few things.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::spelling;
use crate::gpu::Dtype;
use crate::setting::{PRECISION, SAVE_DTYPE};

/// The precision of matrix operands and their gradients. Everything else is f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// f16 if it is clearly faster on the devices present, or if only it fits.
    Auto,
    /// Single precision throughout.
    F32,
    /// Mixed precision, with a loss scale.
    F16,
}

impl Precision {
    /// The type of matrix operands, unless that is left to the planner.
    pub(crate) fn pinned(self) -> Option<Dtype> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(Dtype::F32),
            Self::F16 => Some(Dtype::F16),
        }
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" | "bfloat16" => Err(format!(
                "{PRECISION} bf16 is not needed: use f16. Each f16 tensor has a scale of its own, so \
                 models that were trained in bf16 do not overflow. It keeps three more bits than \
                 bf16, and runs on every vendor's tensor cores. {SAVE_DTYPE} bf16 writes the result \
                 in bf16"
            )),
            _ => Err("expected auto, f32 or f16".into()),
        }
    }
}

impl<'de> Deserialize<'de> for Precision {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        spelling::parsed(from)
    }
}

/// The type in which activations and their gradients travel between stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CutDtype {
    /// f16 only in an f16 run, across a link that the step waits for.
    Auto,
    /// As they are.
    F32,
    /// In half the bytes, with a scale for each row.
    F16,
}

impl CutDtype {
    /// Whether every cut carries f16 or none does, unless that is left to the planner.
    pub(crate) fn pinned_f16(self) -> Option<bool> {
        (self != Self::Auto).then_some(self == Self::F16)
    }
}

/// What training minimises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ObjectiveKind {
    /// `Dpo` if the data holds only preference pairs, and else `Sft`.
    Auto,
    /// The cross-entropy of each trained token.
    Sft,
    /// Direct preference optimisation, on pairs.
    Dpo,
}

/// The update rule, as PyTorch defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam with decoupled weight decay.
    Adamw,
    /// Gradient descent without momentum.
    Sgd,
}

/// How the workers of one process talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Through memory.
    Auto,
    /// Over QUIC on loopback.
    Quic,
}

/// A choice that the planner makes unless it is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Switch {
    /// The planner decides.
    Auto,
    /// Always.
    On,
    /// Never.
    Off,
}

impl Switch {
    pub(crate) fn pinned(self) -> Option<bool> {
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
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Dynamic => to.serialize_str("dynamic"),
            Self::Fixed(scale) => to.serialize_f32(*scale),
        }
    }
}

impl<'de> Deserialize<'de> for LossScale {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        spelling::parsed(from)
    }
}

/// How often a run saves a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interval {
    /// As often as costs training about 1% of its time, and at least every ten minutes.
    Auto,
    /// After every step whose number is a multiple of this.
    Steps(u64),
    /// Whenever this long has passed since the last save began.
    Time(Duration),
}

impl Interval {
    pub(super) fn is_zero(self) -> bool {
        matches!(self, Self::Steps(0) | Self::Time(Duration::ZERO))
    }
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        let steps = text.parse().ok().map(Self::Steps);
        let interval = steps.or_else(|| humantime::parse_duration(text).ok().map(Self::Time));
        interval
            .filter(|interval| !interval.is_zero())
            .ok_or("expected auto, a number of steps, or a time such as 10m")
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Auto => "auto".fmt(f),
            Self::Steps(steps) => steps.fmt(f),
            Self::Time(time) => humantime::format_duration(time).fmt(f),
        }
    }
}

impl Serialize for Interval {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Interval {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        spelling::parsed(from)
    }
}
