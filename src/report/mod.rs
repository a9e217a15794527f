//! What a run tells people and their tools. Messages go to standard error.

mod history;
mod metrics;
mod outputs;
mod page;
mod progress;
mod record;
mod series;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trace;
mod usage;

use std::fmt::Display;
use std::io::Write;

pub use outputs::{About, OUTPUT_NAMES, Outputs};
pub use progress::Task;
pub use record::StepRecord;

/// From any thread. In one write, so that the lines of tasks that share a log stay whole.
pub fn note(message: impl Display) {
    // A closed pipe is no reason to end a run.
    progress::above_bar(|| _ = std::io::stderr().write_all(format!("{message}\n").as_bytes()));
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}
