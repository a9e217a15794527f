//! What the coordinator and a worker tell each other.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Span;
use crate::autograd::Parameter;
use crate::error::Error;
use crate::gpu::{Flag, Scale};
use crate::ids::Step;
use crate::kernels::Packed;
use crate::optim::Update;

/// When a gradient's reduction starts. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GradSync {
    /// As soon as it is final, while the last backward work goes on
    Overlap,
    /// So on the first stage, which finishes last; the others reduce while they would be idle
    FirstStage,
    /// After all backward work
    After,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answered with a report.
    Run(Order),
    /// Ends the step of the last report. Not answered.
    Conclude(Verdict),
    /// Multiplies some reduced gradients. Not answered.
    Rescale(Parameter, Range<usize>, f32),
    /// Answered with a report that holds the norm of the reduced gradients times this.
    Measure(f32),
    /// Not answered: the pieces that the worker owns go through the mesh, under this serial number.
    Copy(u64, Wanted),
    /// Answered with a hash of each working weight that the worker holds.
    Hash,
}

/// A replica's share of a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// Counts orders, so that the messages of two never mix.
    pub serial: u64,
    pub step: Step,
    pub task: Task,
    pub microbatches: Arc<[Packed]>,
    /// The update that the step before will most likely get. With one, forward passes start
    /// before that step's verdict, on provisional weights.
    pub guess: Option<Update>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Evaluate,
    Train {
        /// Each token's loss is divided by this count, over all replicas.
        tokens: u64,
        /// With a factor that the gradients still lack, they are reduced and measured. Without,
        /// they are kept for the next order to add to.
        reduce: Option<f32>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// None skips the step.
    pub update: Option<Update>,
    pub next_scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wanted {
    /// All master weights and moments.
    State,
    Weights(Parameter),
    Gradients(Parameter),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// With the memory of its master weights and moments.
    Ready {
        state_bytes: u64,
    },
    Report(Report),
    Hashes(Vec<(Parameter, [u8; 32])>),
    Failed(Error),
}

/// Where a number did not fit its type. The order is that of cause and effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Overflow {
    Weights,
    /// In this layer's forward pass, which no loss scale can cure.
    Forward(usize),
    Gradients,
}

impl Overflow {
    /// A scale of 1 with the device's flag for it.
    pub(super) fn scale(self) -> Scale {
        let flag = match self {
            Self::Gradients => Flag::SHARED,
            Self::Weights => Flag::numbered(0),
            Self::Forward(layer) => Flag::numbered(1 + layer),
        };
        Scale { flag, ..Scale::default() }
    }

    pub(super) fn of_flag(flag: Flag) -> Self {
        match flag.number() {
            None => Self::Gradients,
            Some(0) => Self::Weights,
            Some(number) => Self::Forward(number - 1),
        }
    }
}

/// All that a step needs from a worker, in one message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Summed over its tokens.
    pub loss: f64,
    /// Of the unscaled gradients that it owns.
    pub squared_norm: f64,
    /// The earliest.
    pub overflow: Option<Overflow>,
    /// The parameters that got a gradient here. None in a static graph once they have been told.
    pub used: Option<Vec<Parameter>>,
    /// Whether it ran any action.
    pub worked: bool,
    #[serde(with = "super::timeline::by_age")]
    pub spans: Vec<Span>,
    pub allocated_bytes: u64,
    /// The buffers and shaders made since it started.
    pub creations: u64,
}
