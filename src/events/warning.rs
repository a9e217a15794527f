//! All that the user may be warned of, each with its sentence.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use derive_more::Display;
use itertools::Itertools;
use serde::Serialize;

use crate::error::Error;
use crate::setting::{self, CLUSTER, INITIAL_LOSS_SCALE, LOSS_SCALE, LR, MEMORY, SEQ_LEN};

/// Something that the user should look at, though the work goes on.
#[derive(Clone, Debug, Display, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "a variant's comment explains its fields")]
pub enum Warning {
    /// A request to the hub has failed, and is made again.
    #[display("trying again, because {cause}")]
    DownloadRetried { cause: Error },
    /// The hub cannot be asked whether the cached copy of a model or a data set is its newest.
    #[display("using the cached copy of {model}, because {cause}")]
    CachedModelUsed { model: String, cause: Error },

    /// Something in a model's files is not trained as they say, such as dropout.
    #[display("{notice}")]
    ModelNotice { notice: String },
    /// Files were left out of the data, or taken into it, in a way that the user may not expect.
    #[display("{notice}")]
    DataNotice { notice: String },
    /// The file with an unfinished reference of preference pairs cannot be used.
    #[display("{cause}, so its part of the reference is computed again")]
    ReferenceRecomputed { cause: Error },
    /// Examples are longer than any that the model has seen.
    #[display(
        "{SEQ_LEN} {seq_len} is beyond the {positions} positions that the model was made for"
    )]
    BeyondPositions { seq_len: usize, positions: usize },

    /// The host has no GPU, so a software driver does the work.
    #[display(
        "no GPU was found, so this runs on the CPU through {driver}, which is slow. If there is a \
         GPU, install its Vulkan driver"
    )]
    RunningOnCpu { driver: String },
    /// The host has a card that Vulkan does not see.
    #[display("{diagnosis}")]
    UnseenCard { diagnosis: String },
    /// The device that was asked for is slower than a card that Vulkan does not see.
    #[display("this runs on {device}, as asked, but {diagnosis}")]
    BetterCardUnseen { device: String, diagnosis: String },
    /// The planner cannot know how much fits on a device.
    #[display(
        "the driver of {device} does not tell its memory, so the plan may not fit. Give it with \
         {MEMORY}"
    )]
    MemoryUnknown { device: String },
    /// A device has finished no work for two seconds.
    #[display("{device} has stopped working, with worker {rank} {phase}")]
    DeviceSilent { device: String, rank: usize, phase: String },
    /// A device has failed, and the run goes on without it.
    #[display("{cause}. It is left out")]
    DeviceLost { cause: Error },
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
    /// A checkpoint does not verify. It is renamed, so that its step can be saved again.
    #[display("{cause}. It is set aside, and an older checkpoint is used")]
    CheckpointSetAside { cause: Error },
    /// A checkpoint does not verify, and is left where it is.
    #[display("{cause}. An older checkpoint is used")]
    CheckpointSkipped { cause: Error },
    /// The checkpoint of the best step does not verify.
    #[display("{cause}. So the best step is lost")]
    BestStepDamaged { cause: Error },
    /// A save has failed, and is tried again later.
    #[display("{cause}. The checkpoint of step {saved} stays, and training goes on")]
    SaveFailed { cause: Error, saved: u64 },
    /// A host has not got its copy of a checkpoint. Further failures in a row are not reported.
    #[display("step {step} was not copied, and any earlier copy stays: {cause}")]
    CopyFailed { step: u64, cause: Error },
    /// A run cannot end, because its last steps exist only in memory and cannot be saved.
    #[display("{cause}. The weights are still in memory: make room, and they will be saved")]
    WaitingToSave { cause: Error },
    /// A file that the run can do without, such as a last checkpoint beside the result, is missing.
    #[display("{cause}")]
    NotWritten { cause: Error },
    /// The result is worse than the model that the run started from.
    #[display(
        "the run ends worse than it began: its {measure} rose from {first:.4} to {last:.4}. Lower \
         {LR}, or train for fewer steps"
    )]
    ModelGotWorse { measure: &'static str, first: f64, last: f64 },

    /// A forecast for a run on several hosts knows only this one.
    #[display("this is the plan for this host alone. Describe all hosts with {CLUSTER}")]
    ForecastForOneHost,
    /// The hosts that are left cannot keep these settings, which are named by their fields.
    #[display(
        "{} cannot be kept on these hosts, so the planner chooses",
        settings.iter().map(|name| setting::spell(name)).format(" and ")
    )]
    PinsDropped { settings: Vec<&'static str> },
    /// The run goes on without a plan file that had changes of layout still to come.
    #[display("the run no longer follows {}, so the changes that it had still to come are not made", file.display())]
    PlanChangesLost { file: PathBuf },
    /// The run was given its own `plan.json`, and must now record other layouts there.
    #[display("the run departs from the plan file that it was given, which is kept as {}", copy.display())]
    PlanFileKept { copy: PathBuf },
    /// A change of plan has failed before its first step had ended.
    #[display("the new plan has failed, so the run goes back to the one before: {cause}")]
    ChangeUndone { cause: Error },
    /// No layout with a new host could be planned, or a change of plan cannot be made.
    #[display("the layout stays: {cause}")]
    LayoutKept { cause: Error },

    /// A secret of the user's own is short.
    #[display(
        "the job's secret is short enough to be guessed. Make one with `openssl rand -hex 32`"
    )]
    WeakSecret,
    /// The usual port is taken, as by another job.
    #[display("{cause}. Port {port} is used instead")]
    OtherPortUsed { cause: Error, port: u16 },
    /// A caller has the wrong secret or another release.
    #[display("a caller at {address} was refused: {reason}")]
    CallerRefused { address: SocketAddr, reason: String },
    /// A host connected, but never said what it offers.
    #[display("a host at {address} went silent in the handshake")]
    HandshakeTimedOut { address: SocketAddr },
    /// A resumed run starts without some of the hosts that it had.
    #[display("only {present} of {expected} hosts are here. The others may join later")]
    HostsMissing { present: usize, expected: usize },
    /// A host has not been heard for two seconds. It is given up after `timeout`.
    #[display("{host} is silent, and has {timeout:?} to come back. When last heard, {activity}")]
    HostSilent { host: String, timeout: Duration, activity: String },
    /// A host has been given up, or sent away because it cannot work.
    #[display("{cause}")]
    HostLost { host: String, cause: Error },
    /// The hosts that are left have no room for the job.
    #[display("{cause}. Waiting for another host to join")]
    WaitingForRoom { cause: Error },
    /// A link has failed or the job has stalled, though every host and device answers.
    #[display("{cause}\nNo host or device is to blame, so all start again")]
    RestartingAll { cause: Error },
    /// A second fault has come before the next checkpoint.
    #[display("faults keep coming, so the job saves after one step, and new hosts wait a little")]
    RepeatedFaults,

    /// A launcher has left this task one core of several, on which its threads take turns.
    #[display(
        "this task may use only one of {cores} cores, which slows it. Give mpirun `--bind-to none`, \
         or ask the scheduler for more"
    )]
    OneCoreOnly { cores: usize },
    /// A launcher's first task has no address yet.
    #[display("{cause}. Trying again")]
    CoordinatorNotFound { cause: Error },
    /// This host has not heard its coordinator for two seconds.
    #[display("the coordinator is silent")]
    CoordinatorSilent,
    /// This host was cut off, but its run is still going on.
    #[display("{cause}. The job is still there, so this host joins again")]
    Rejoining { cause: Error },
}
