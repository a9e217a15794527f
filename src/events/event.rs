//! All that can happen, each with its sentence.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use derive_more::Display;
use itertools::Itertools;
use serde::Serialize;

use super::best_step::BestStep;
use super::plan_change::PlanChange;
use super::step_record::{Rewards, StepRecord};
use super::warning::Warning;
use crate::printable::printable;
use crate::setting;

/// Something that has happened. It displays as the line that `motley` prints for it, and
/// serializes as its line in JSON, so scripts rely on the names of variants and fields.
#[derive(Clone, Debug, Display, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "a variant's comment explains its fields")]
pub enum Event {
    /// Something that the user should look at, though the work goes on.
    #[display("warning: {_0}")]
    Warning(Warning),

    /// A preparation has begun. `done` and `total` are in the task's own unit.
    #[display("{}", task.title(*done, *total))]
    TaskStarted { task: LongTask, done: u64, total: u64 },
    /// The task that began last has got this far.
    #[display("{done} done")]
    TaskAdvanced { done: u64 },
    /// The task that began last has ended, well or badly.
    #[display("finished")]
    TaskFinished,
    /// The hub has asked for a pause before the next request.
    #[display("Waiting {} s, as the hub asks", pause.as_secs())]
    WaitingForHub { pause: Duration },
    /// Another process is downloading the same file.
    #[display("waiting for another process that is downloading {file}")]
    WaitingForDownload { file: String },

    /// A scheduler's variable leaves this process only some of its host's GPUs.
    #[display("{variable} allots {allotted} of {present} GPUs")]
    GpusAllotted { variable: String, allotted: usize, present: usize },
    /// Other programs hold so much of a device's memory that a plan gets less than usual.
    #[display(
        "Other programs leave {} of the memory of {device}, so a plan may take {}",
        ByteSize(*free_bytes),
        ByteSize(*budget_bytes)
    )]
    DeviceShared { device: String, free_bytes: u64, budget_bytes: u64 },
    /// A device that had stopped finishing its work does so again.
    #[display("{device} works again")]
    DeviceResumed { device: String },

    /// A resumed run has another value for a setting, which is named by its field.
    #[display("Changed: {} was {was} and is {now}", setting::spell(setting))]
    SettingChanged { setting: String, was: String, now: String },
    /// A resumed run's settings raise its learning rate, which warms up again over some `updates`.
    #[display(
        "Changed: the learning rate goes from {from:.2e} to {to:.2e}, {}",
        match updates {
            0 => "at once".into(),
            _ => format!("with a new warm-up ({} {updates})", setting::REWARM_STEPS),
        }
    )]
    RateRaised { from: f64, to: f64, updates: u64 },
    /// An extended run goes on from where its decay began. Its newest checkpoint is now `decayed`.
    #[display(
        "The longer run goes back to step {step}, where the rate began to fall. Its newest \
         checkpoint is kept as {}, and its best likewise",
        decayed.display()
    )]
    DecayUndone { step: u64, decayed: PathBuf },
    /// A resumed run has accepted other data.
    #[display("Changed: the data, so the examples from here on are others")]
    DataChanged,
    /// A resumed run has other held-out data.
    #[display("Changed: the held-out data, so earlier validation losses do not compare")]
    HeldOutDataChanged,
    /// A resumed run takes its model from its own checkpoint.
    #[display(
        "The model that the run started from has gone or changed, so its checkpoint stands in"
    )]
    BaseModelReplaced,
    /// The result that an adapter or a run was built on has been renamed, and is taken from there.
    #[display("The model that it was built on is now {}", folder.display())]
    EarlierResultUsed { folder: PathBuf },
    /// An adapter's base is quantised although no setting asks for that.
    #[display(
        "The base is rounded to {format}, as it was when the adapter was trained. {} off takes it \
         as its files have it",
        setting::QUANTIZE
    )]
    QuantizationFollowed { format: String },
    /// One part of the run in words, as its report shows it too.
    #[display("{subject}: {description}")]
    Described { subject: Subject, description: String },

    /// The planner has chosen the precision.
    #[display("Precision: {precision}, since {reason}")]
    PrecisionChosen { precision: String, reason: String },
    /// A checkpoint's plan no longer suits, so the bits of the run may differ from here on.
    #[display("The devices or the layout flags have changed, so the job is planned afresh")]
    Replanning,
    /// A stored plan names kernels of another release.
    #[display(
        "The plan names kernels that are no longer offered, so they are tuned again. Its layout \
         stays, and results may differ in their last bits"
    )]
    KernelsRetuned,
    /// Which device does what under a new plan, or why one is left out.
    #[display("{details}")]
    PlanExplained { details: String },
    /// Work moves between the run's devices, for the steps after this one.
    #[display("After step {step} {change}")]
    PlanChanged { step: u64, change: PlanChange },

    /// The run writes to this folder.
    #[display("Run folder: {}", folder.display())]
    RunFolderOpened { folder: PathBuf },
    /// Somebody has moved the run's folder, and the run has followed it.
    #[display("The run's folder has moved to {}", to.display())]
    RunFolderMoved { to: PathBuf },
    /// The workers have loaded the checkpoint of this step.
    #[display("Resuming after step {step}")]
    Resumed { step: u64 },
    /// A resumed run has its result already, and ends without opening a device.
    #[display("The run has finished already, after step {step}")]
    FinishedEarlier { step: u64 },
    /// Training starts, or starts again under another layout, with `done` of its `steps` behind it.
    #[display("Training from step {done} to step {steps}")]
    TrainingStarted { done: u64, steps: u64 },
    /// A step has ended. After a lost host, the steps since the last checkpoint come again.
    #[display("step {} has ended", _0.step)]
    Step(StepRecord),
    /// The mean loss on the held-out data after a step.
    #[display("step {step}  validation loss {loss:.4}")]
    Evaluated { step: u64, loss: f64 },
    /// The mean loss on one of several held-out files. It follows that on all.
    #[display("step {step}  validation loss {loss:.4} on {}", printable(file))]
    FileEvaluated { step: u64, file: String, loss: f64 },
    /// The rewards of the held-out preference pairs. It follows their loss.
    #[display("step {step}  validation {rewards}")]
    RewardsEvaluated { step: u64, rewards: Rewards },
    /// A step's checkpoint is on the disk.
    #[display("step {step} is saved")]
    CheckpointSaved { step: u64 },
    /// The workers have ended, for good or to start again under another layout.
    #[display("Training has ended after step {done}")]
    TrainingEnded { done: u64 },
    /// A table of the time that each worker spent computing, sending and waiting.
    #[display("{table}")]
    TimeSummarized { table: String },
    /// Every worker's copy of the final weights is the same, and has this hash.
    #[display("Weight hash: {hash:.16}")]
    WeightsVerified { hash: String },
    /// The run has run out of patience, and has finished before its last step.
    #[display(
        "Stopped early after step {step}: the validation loss has not fallen in {evaluations} \
         evaluation{}. To go on, resume with a higher {}",
        if *evaluations == 1 { "" } else { "s" },
        setting::PATIENCE
    )]
    StoppedEarly { step: u64, evaluations: u64 },
    /// A run with held-out data has finished, and this was its best step.
    #[display("{_0}")]
    BestStep(BestStep),
    /// A finished run was extended, and its earlier result was renamed.
    #[display("The earlier result is now {}", to.display())]
    EarlierResultKept { to: PathBuf },
    /// A signal has been heard, but a step or a silent host must be waited for.
    #[display("Stopping once the work under way has ended")]
    StopDelayed,
    /// The run has been asked to stop, and saves its last step first.
    #[display("Saving step {step}")]
    SavingToStop { step: u64 },
    /// The run fails, but its last step was still whole, and has been saved.
    #[display("Step {step} is saved, for {} or `motley export`", setting::RESUME)]
    SavedAfterError { step: u64 },

    /// The run accepts other hosts at these addresses.
    #[display("Hosts can join at UDP {}", addresses.iter().format(", "))]
    Listening { addresses: Vec<SocketAddr> },
    /// Other hosts can join with the ticket in this file, which is the run's secret.
    #[display("Copy {} to each other host, and there run: motley join ticket", file.display())]
    TicketWritten { file: PathBuf },
    /// The run does not start before more hosts have joined.
    #[display("Waiting: {present} of {expected} hosts are here")]
    WaitingForHosts { present: usize, expected: usize },
    /// A host has connected, and offers these devices.
    #[display("{host} has joined, with {}", devices.join(", "))]
    HostJoined { host: String, devices: Vec<String> },
    /// A host that was silent has been heard again.
    #[display("{host} is back")]
    HostBack { host: String },
    /// A host has been asked to stop. It is released after the next save.
    #[display("{host} asks to leave")]
    HostLeaving { host: String },
    /// The run has its result, but a host is still getting its copy of the last checkpoint.
    #[display("The result is written. Waiting until {host} has its copy of step {step}")]
    WaitingForCopy { host: String, step: u64 },
    /// A host that joined late gets no work for now.
    #[display("No layout would be faster with the new host, so it stands by")]
    HostStandsBy,

    /// This host has been admitted to a run on another, under this name.
    #[display("This is {name} of the job on {coordinator} ({address})")]
    Joined { name: String, coordinator: String, address: SocketAddr },
    /// The coordinator has given this host a worker to run.
    #[display("{description}")]
    WorkerAssigned { description: String },
    /// This host's workers hold their layers.
    #[display("Training, with {} of the weights from the cache", ByteSize(*cached_bytes))]
    WeightsLoaded { cached_bytes: u64 },
    /// The plan does without this host's devices, until the hosts change.
    #[display("This host stands by: the job's plan does without its devices for now")]
    StandingBy,
    /// The run that this host has joined cannot train for now.
    #[display("The job waits: {reason}")]
    JobWaits { reason: String },
    /// That run has ended `step` of its `steps`. Fast steps are not all told of.
    #[display("The job is at step {step} of {steps}")]
    JobAdvanced {
        step: u64,
        steps: u64,
        loss: Option<f64>,
        tokens_per_second: Option<f64>,
        seconds_left: Option<f64>,
    },
    /// That run has written its result.
    #[display("The job has finished")]
    JobFinished,
    /// That run has let this host go, as it asked.
    #[display("This host has left, and the job goes on without it")]
    Released,
    /// This host has its first copy of a checkpoint, or its first after a failure.
    #[display("Step {step} is copied to {}, and newer checkpoints will replace it", folder.display())]
    CopyKept { step: u64, folder: PathBuf },
    /// The coordinator was silent, and has been heard again.
    #[display("The coordinator is back")]
    CoordinatorBack,
    /// This host has been asked to stop, and waits until the run holds its state.
    #[display("Leaving once the job has saved")]
    LeavingAfterSave,
}

/// A part of a run that is [described](Event::Described).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Subject {
    /// The model's name and size.
    Model,
    /// The examples to train on.
    Data,
    /// The examples to evaluate on.
    #[display("Held out")]
    HeldOutData,
    /// The tokens that an adapter's base never learnt.
    #[display("Tokens whose rows the adapter trains too")]
    TrainedTokens,
    /// The layout and the precision.
    Plan,
    /// The loss on preference pairs.
    Objective,
}

/// A preparation that takes a while.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "a variant's comment explains its fields")]
pub enum LongTask {
    /// Fetching a file from the hub, counted in bytes.
    Download { file: String },
    /// Tokenizing data for the cache, counted in mebibytes.
    Tokenize,
    /// Timing a device's kernel variants in one precision, counted in variants.
    Tune { device: String, precision: String },
    /// Comparing a device's kernels with the CPU, counted in checks.
    Check { device: String },
    /// Putting a large model onto devices to sample from it, counted in units of 2^20 numbers.
    LoadWeights,
    /// Evaluating a stored model, counted in examples.
    Evaluate,
    /// Writing a checkpoint so large that training pauses for it, counted in mebibytes.
    Save { step: u64 },
    /// Running preference pairs through the starting model, counted in pairs.
    Reference,
}

impl LongTask {
    fn title(&self, done: u64, total: u64) -> String {
        match self {
            Self::Download { file } if done > 0 => {
                format!("downloading {file} ({}, from {})", ByteSize(total), ByteSize(done))
            }
            Self::Download { file } => format!("downloading {file} ({})", ByteSize(total)),
            Self::Tokenize => format!("Tokenizing {total} MiB of data, once"),
            Self::Tune { device, precision } => {
                format!("Tuning {precision} kernels for {device}, once")
            }
            Self::Reference => {
                let pairs = total - done;
                let noun = if pairs == 1 { "pair" } else { "pairs" };
                format!("Computing the starting model's log-probabilities of {pairs} {noun}, once")
            }
            Self::Check { device } => format!("Checking {device}"),
            Self::Evaluate => "Evaluating".into(),
            Self::LoadWeights => "Loading the weights".into(),
            Self::Save { step } => format!("Saving step {step} ({})", ByteSize::mib(total)),
        }
    }
}
