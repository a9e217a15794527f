//! The agent's thread that asks for each newer checkpoint.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::folder::CopyFolder;
use super::protocol::{CopyReply, CopyRequest};
use crate::checkpoint::run_id;
use crate::error::{Error, ErrorKind};
use crate::events::{self, Event, Warning};

/// How long the thread gets to clear away half a copy. After that, the next copy does it.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The handle on the thread, which ends when this is dropped.
pub struct CopyKeeper {
    /// None once the thread is to end.
    replies: Option<mpsc::Sender<CopyReply>>,
    /// It disconnects when the thread has ended.
    ended: mpsc::Receiver<()>,
}

impl CopyKeeper {
    /// `ask` sends to the coordinator.
    pub fn start(folder: CopyFolder, ask: impl Fn(CopyRequest) + Send + 'static) -> Self {
        let (replies, queued) = mpsc::channel();
        let (running, ended) = mpsc::channel();
        thread::spawn(events::inherit_sink(move || {
            let _running = running;
            keep_copies(&folder, |request| {
                ask(request);
                queued.recv().ok()
            });
        }));
        Self { replies: Some(replies), ended }
    }

    /// It never waits.
    pub fn submit(&self, reply: CopyReply) {
        if let Some(replies) = &self.replies {
            _ = replies.send(reply);
        }
    }
}

impl Drop for CopyKeeper {
    fn drop(&mut self) {
        self.replies = None;
        _ = self.ended.recv_timeout(SHUTDOWN_TIMEOUT);
    }
}

/// `exchange` gives None once the coordinator has gone.
fn keep_copies(folder: &CopyFolder, exchange: impl Fn(CopyRequest) -> Option<CopyReply>) {
    let mut failure = None;
    // The user is told only when this changes.
    let mut is_working = None;
    loop {
        let request = CopyRequest::NextOffer {
            failure: failure.take(),
            metrics: folder.metrics_end(),
            kept_run: run_id::found_in(folder.path()),
        };
        let Some(CopyReply::Offer(offer)) = exchange(request) else { return };
        let next_chunk = || match exchange(CopyRequest::NextChunk) {
            Some(CopyReply::Chunk(chunk)) => Ok(chunk.into_vec()),
            _ => Err(Error::new(ErrorKind::Interrupted, "the copy was withdrawn")),
        };
        let step = offer.step;
        failure = match folder.receive(&offer, next_chunk) {
            Err(withdrawn) if withdrawn.kind() == ErrorKind::Interrupted => continue,
            outcome => outcome.err(),
        };
        if is_working.replace(failure.is_none()) != Some(failure.is_none()) {
            events::emit(match failure.clone() {
                None => Event::CopyKept { step, folder: folder.path().into() },
                Some(cause) => Event::Warning(Warning::CopyFailed { step, cause }),
            });
        }
    }
}
