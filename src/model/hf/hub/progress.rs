//! A download's progress, as events.

use crate::events::{LongTask, TaskProgress};

/// Smaller files arrive so quickly that their progress is not reported.
const SILENT_BELOW_BYTES: u64 = 1 << 20;

pub struct DownloadProgress {
    task: Option<TaskProgress>,
    done: u64,
}

impl DownloadProgress {
    pub fn start(file: String, done: u64, size: u64) -> Self {
        let start = || TaskProgress::start(LongTask::Download { file }, done, size);
        Self { task: (size >= SILENT_BELOW_BYTES).then(start), done }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.done += bytes;
        if let Some(task) = &self.task {
            task.set_done(self.done);
        }
    }
}
