//! All that the user may be warned of, each with its sentence.

use std::path::PathBuf;

use derive_more::Display;

use crate::error::Error;
use crate::setting::{INITIAL_LOSS_SCALE, LOSS_SCALE, LR};

/// Something that the user should look at, though the work goes on.
#[derive(Clone, Debug, Display)]
#[non_exhaustive]
#[expect(missing_docs, reason = "a variant's comment explains its fields")]
pub enum Warning {
    /// A request to the hub has failed, and is made again.
    #[display("trying again, because {cause}")]
    DownloadRetried { cause: Error },
    /// The hub cannot be asked whether the cached copy of a model is its newest.
    #[display("using the cached copy of {model}, because {cause}")]
    CachedModelUsed { model: String, cause: Error },

    /// A kernel variant has failed its check, and another takes its place.
    #[display("{description}")]
    KernelReplaced { description: String },
    /// A driver crashes or hangs while it compiles a shader.
    #[display("{device} does without the shader {shader}, and any others like it: {reason}")]
    ShaderAvoided { device: String, shader: String, reason: String },

    /// The run's folder cannot be found, so the run has made a new one.
    #[display("{} has gone, so the run goes on in {}", old.display(), new.display())]
    RunFolderLost { old: PathBuf, new: PathBuf },
    /// An older checkpoint was given up to make room for a newer one.
    #[display("the disk is full, so the checkpoint of step {step} was removed")]
    CheckpointRemoved { step: u64 },
    /// The trace or TensorBoard's events cannot be written, and end here.
    #[display("{cause}. The run goes on without it")]
    OutputAbandoned { cause: Error },
    /// Lines of `metrics.jsonl` cannot be written for now.
    #[display("{cause}. Its lines are kept until there is room")]
    MetricsDelayed { cause: Error },
    /// `report.html` cannot be written for now.
    #[display("{cause}. It will be tried again")]
    ReportDelayed { cause: Error },
    /// Fewer than half of a run's steps changed the weights.
    #[display(
        "only {applied} of {steps} steps were applied. If the others overflowed, lower {LR}, or in \
         f16 {INITIAL_LOSS_SCALE} or {LOSS_SCALE}"
    )]
    MostStepsSkipped { applied: u64, steps: u64 },
}
