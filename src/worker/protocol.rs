//! What the coordinator and a worker tell each other.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::autograd::Parameter;
use crate::checkpoint::Selection;
use crate::error::Error;
use crate::events::{Span, WorkerStats};
use crate::ids::Step;
use crate::kernels::{ExpertUse, Magnitudes, Packed, Scales};
use crate::model::PairLoss;
use crate::optim::Update;
use crate::schedule::Plan;

/// When a gradient's reduction starts. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GradSync {
    /// As soon as it is final, while the last backward work goes on.
    Overlap,
    /// As `Overlap` on the first stage, which finishes last. The others reduce while they would be idle.
    FirstStage,
    /// After all backward work.
    After,
}

/// What the coordinator tells a worker, which runs its commands in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Runs a step or an evaluation. The worker replies with a report.
    Run(StepRequest),
    /// Ends the step of the last report. There is no reply.
    Conclude(Verdict),
    /// Changes the scales of f16 tensors, and nothing else. There is no reply.
    SetScales(Arc<Scales>),
    /// Multiplies a range of a parameter's reduced gradient by a factor. There is no reply.
    Rescale(Parameter, Range<usize>, f32),
    /// Asks for a report with the norm of the reduced gradients, each multiplied by this factor.
    ReportNorm(f32),
    /// Asks for a copy of the fragments that the worker owns. There is no reply: the copy goes through
    /// the mesh, under this serial number.
    Copy(u64, Wanted),
    /// Asks for a hash of each working weight that the worker holds.
    Hash,
    /// Between steps, replaces the plan by one with other shares and schedules, and with every layer
    /// in its place. There is no reply.
    SetShares(Arc<Plan>),
}

/// A replica's share of a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepRequest {
    /// Counts requests, so that the messages of two never mix.
    pub serial: u64,
    pub step: Step,
    pub task: Task,
    pub microbatches: Arc<[Packed]>,
    /// Whether all f16 tensors report their magnitude, and not only those that overflow.
    pub measures_magnitudes: bool,
    /// The update that the previous step will most likely get. If there is one, the forward passes
    /// start before that step's verdict, on weights that provisionally hold this update.
    pub guess: Option<Update>,
    /// Its part in a balance loss, if it has one.
    pub balance: Option<BalancePass>,
}

/// The two requests that a step with a balance loss takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BalancePass {
    /// An evaluation that reports the experts' use, and stops before the head.
    Count,
    /// The training itself, with what the summed loss gains from a token's probability of each expert.
    Slopes(Arc<[f32]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Evaluate,
    Train {
        /// What the summed loss is divided by: the trained tokens or the pairs of the step's first
        /// batch, over all replicas.
        divisor: u64,
        /// If this is set, the gradients are summed over the replicas, and their norm is reported
        /// as if they were multiplied by this factor. Otherwise the next request adds to them.
        reduce: Option<f32>,
    },
}

/// The coordinator's decision on a step, from all its reports. Every worker gets the same one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// `None` drops the gradients: the step is skipped, or will be requested again.
    pub update: Option<Update>,
    /// The loss scale from now on.
    pub next_scale: f32,
    /// The new scales of f16 tensors, if they change.
    pub scales: Option<Arc<Scales>>,
}

/// What a copy should hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wanted {
    /// All master weights and moments.
    State,
    /// Whatever the worker owns of these numbers.
    Only(Selection),
}

/// What a worker tells the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The worker holds its layers. Its master weights and moments take `state_bytes`.
    Ready {
        state_bytes: u64,
    },
    Report(Report),
    Hashes(Vec<(Parameter, [u8; 32])>),
    Failed(Error),
}

/// How one pair has fared.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PairScore {
    /// The [number](Packed::numbers) of its chosen sequence.
    pub number: usize,
    pub log_probabilities: [f64; 2],
    /// None while the reference itself is being computed.
    pub loss: Option<PairLoss>,
}

/// All that a step needs from a worker, in one message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The sum of the loss over this worker's tokens.
    pub loss: f64,
    /// The preference pairs that its head has scored. Their losses are not part of `loss`.
    pub pair_scores: Vec<PairScore>,
    /// After a [count](BalancePass::Count), the use of the experts in this worker's layers.
    pub expert_use: ExpertUse,
    /// The squared norm of the unscaled gradients that the worker owns.
    pub squared_norm: f64,
    /// Whether a gradient without a scale of its own overflowed.
    pub overflowed: bool,
    /// The magnitudes of the f16 tensors that overflowed or were measured.
    pub magnitudes: Magnitudes,
    /// The parameters that got a gradient on this worker. With a static graph, only the first report
    /// of a backward pass lists them.
    pub used: Option<Vec<Parameter>>,
    /// Whether the worker ran any backward pass.
    pub worked: bool,
    #[serde(with = "super::spans_by_age")]
    pub spans: Vec<Span>,
    pub allocated_bytes: u64,
    pub offloaded_bytes: u64,
    /// How many buffers and shaders the worker has made since it started.
    pub creations: u64,
}

impl Report {
    /// Returns the part that is kept for the timeline and the benchmarks.
    pub fn into_stats(self) -> WorkerStats {
        WorkerStats {
            spans: self.spans,
            allocated_bytes: self.allocated_bytes,
            offloaded_bytes: self.offloaded_bytes,
            creations: self.creations,
            #[cfg(test)]
            used: self.used.map(|used| used.iter().map(|parameter| parameter.0).collect()),
        }
    }
}
