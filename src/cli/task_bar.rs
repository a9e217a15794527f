//! The progress of a download or another preparation: a bar on a terminal, and rare lines in a log.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::console::{bar, note};
use crate::events::LongTask;

const BETWEEN_LINES: Duration = Duration::from_secs(10);

/// Its bar goes when it is dropped.
pub struct TaskBar {
    bar: ProgressBar,
    last_line: Instant,
}

impl TaskBar {
    pub fn new(task: &LongTask, done: u64, total: u64) -> Self {
        let template = match task {
            LongTask::Download { .. } => "[{bar:30}] {bytes}/{total_bytes} {bytes_per_sec} {eta}",
            _ => "[{bar:30}] {pos}/{len}",
        };
        let bar = bar(total, template).with_position(done);
        bar.reset_eta();
        Self { bar, last_line: Instant::now() }
    }

    pub fn set_done(&mut self, done: u64) {
        self.bar.set_position(done);
        if self.bar.is_hidden() && self.last_line.elapsed() >= BETWEEN_LINES {
            self.last_line = Instant::now();
            let total = self.bar.length().unwrap_or(done).max(1);
            note(format_args!("  {}% done", 100 * done / total));
        }
    }
}
