//! All that can happen, each with its sentence.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use derive_more::Display;

use super::warning::Warning;

/// Something that has happened. It displays as the line that `motley` prints for it.
#[derive(Clone, Debug, Display)]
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
    /// Somebody has moved the run's folder, and the run has followed it.
    #[display("The run's folder has moved to {}", to.display())]
    RunFolderMoved { to: PathBuf },
}

/// A preparation that takes a while.
#[derive(Clone, Debug)]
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
            Self::Check { device } => format!("Checking {device}"),
        }
    }
}
