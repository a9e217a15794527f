//! Tells how far a streamed save has come, which may take minutes.

use super::state::{FragmentSource, SavedFragment, Selection, TrainedState};
use crate::error::Result;
use crate::events::{LongTask, TaskProgress};

/// A source that counts the bytes which it has delivered.
pub struct Watched<S> {
    source: S,
    progress: TaskProgress,
    received_bytes: u64,
    state_bytes: u64,
}

impl<S> TrainedState<S> {
    /// Reports reading its `state_bytes` as the task of saving `step`.
    pub fn with_progress(self, step: u64, state_bytes: u64) -> TrainedState<Watched<S>> {
        let progress = TaskProgress::start(LongTask::Save { step }, 0, state_bytes >> 20);
        let source = Watched { source: self.source, progress, received_bytes: 0, state_bytes };
        TrainedState { source, has_moments: self.has_moments, range_len: self.range_len }
    }
}

impl<S: FragmentSource> FragmentSource for Watched<S> {
    type Pending = S::Pending;

    fn request(&mut self, selection: Selection) -> Result<S::Pending> {
        self.source.request(selection)
    }

    fn receive(&mut self, pending: S::Pending) -> Result<Vec<SavedFragment>> {
        let fragments = self.source.receive(pending)?;
        self.received_bytes +=
            fragments.iter().map(|fragment| fragment.bytes.len() as u64).sum::<u64>();
        // A write that starts again, once the disk has room, reads some bytes twice.
        self.progress.set_done(self.received_bytes.min(self.state_bytes) >> 20);
        Ok(fragments)
    }
}
