//! A run at one moment. Run folders store this, so a new field needs a default.

use derive_more::Display;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub progress: RunProgress,
    /// The coordinator comes first. Of a run that has ended, these are the hosts that it had then.
    pub hosts: Vec<HostStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunProgress {
    pub state: RunState,
    /// What the run waits for, or why it has ended.
    pub detail: Option<String>,
    pub model: Option<String>,
    pub plan: Option<String>,
    /// The last step that has ended.
    pub step: u64,
    /// The step after which the run is finished.
    pub steps: Option<u64>,
    /// That of the newest checkpoint.
    pub saved_step: Option<u64>,
    pub loss: Option<f64>,
    pub validation_loss: Option<f64>,
    /// This and the time left are known only while workers take steps.
    pub tokens_per_second: Option<f64>,
    pub seconds_left: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "lowercase")]
pub enum RunState {
    /// Reading the model and the data, planning, or loading weights.
    #[default]
    Starting,
    /// For hosts, or for room on the disk.
    Waiting,
    Training,
    Finished,
    /// It was asked to stop.
    Stopped,
    Failed,
    /// Its process has gone without a word. Only a reader of its folder concludes this.
    Killed,
    /// Its folder is held by a process that does not say what it does.
    Silent,
    /// Stopped or failed, by a release that did not record which.
    Ended,
    /// The folder is another host's copy of a run, and says nothing of the run itself.
    Copy,
}

impl RunState {
    /// Whether a process is, or may be, at work on the run.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Starting | Self::Waiting | Self::Training | Self::Silent)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    pub name: String,
    pub state: HostState,
    /// The names of all that it offers.
    pub devices: Vec<String>,
    pub workers: Vec<WorkerStatus>,
    /// That of the checkpoint which it keeps a copy of.
    pub copied_step: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    /// It has no workers yet.
    #[display("waiting")]
    Waiting,
    #[display("working")]
    Working,
    /// The plan does without its devices.
    #[display("standing by")]
    StandingBy,
    /// It has asked to leave, and waits for the next save.
    #[display("leaving")]
    Leaving,
    #[display("silent")]
    Silent,
}

#[derive(Clone, Debug, Default, Display, Serialize, Deserialize)]
#[display("worker {rank}: replica {replica}, {layers}, on {device}")]
#[serde(default)]
pub struct WorkerStatus {
    pub rank: usize,
    pub replica: usize,
    pub device: String,
    /// The first and the last layer of each of its stages, in words.
    pub layers: String,
    /// The share of the recent steps' time in which its device was at work, from 0 to 1.
    pub busy: Option<f64>,
    /// What it had allocated on its device at the end of the last step.
    pub memory_bytes: Option<u64>,
}
