//! The progress of a preparation that takes a while.

use super::event::{Event, LongTask};
use super::sink::EventSink;

/// Tells of a task from its start until this is dropped. Any thread may advance it.
pub struct TaskProgress(EventSink);

impl TaskProgress {
    pub fn start(task: LongTask, done: u64, total: u64) -> Self {
        let sink = EventSink::current();
        sink.emit(Event::TaskStarted { task, done, total });
        Self(sink)
    }

    pub fn set_done(&self, done: u64) {
        self.0.emit(Event::TaskAdvanced { done });
    }
}

impl Drop for TaskProgress {
    fn drop(&mut self) {
        self.0.emit(Event::TaskFinished);
    }
}
