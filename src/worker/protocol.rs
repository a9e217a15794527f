//! What the coordinator and a worker tell each other.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::autograd::Parameter;
use crate::error::Error;
use crate::events::{Span, WorkerStats};
use crate::ids::Step;
use crate::kernels::{Magnitudes, Packed, Scales};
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
    Run(StepRequest),
    /// Ends the step of the last report. Not answered.
    Conclude(Verdict),
    /// Changes the scales of f16 tensors, and nothing else. Not answered.
    SetScales(Arc<Scales>),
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
pub struct StepRequest {
    /// Counts orders, so that the messages of two never mix.
    pub serial: u64,
    pub step: Step,
    pub task: Task,
    pub microbatches: Arc<[Packed]>,
    /// Whether all f16 tensors report their magnitude, and not only those that overflow.
    pub measures: bool,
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
    /// None drops the gradients: the step is skipped, or will be ordered again.
    pub update: Option<Update>,
    pub next_scale: f32,
    /// Those of f16 tensors, if they change.
    pub scales: Option<Arc<Scales>>,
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

/// All that a step needs from a worker, in one message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Summed over its tokens.
    pub loss: f64,
    /// Of the unscaled gradients that it owns.
    pub squared_norm: f64,
    /// Whether a gradient without a scale of its own overflowed.
    pub overflowed: bool,
    /// Of the f16 tensors that overflowed or were measured.
    pub magnitudes: Magnitudes,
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

impl Report {
    /// The part that is kept for the timeline and the benchmarks.
    pub fn into_stats(self) -> WorkerStats {
        WorkerStats {
            spans: self.spans,
            allocated_bytes: self.allocated_bytes,
            creations: self.creations,
            #[cfg(test)]
            used: self.used.map(|used| used.iter().map(|parameter| parameter.0).collect()),
        }
    }
}
