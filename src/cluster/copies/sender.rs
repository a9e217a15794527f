//! The coordinator's thread that answers one keeper.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::protocol::{CopyOffer, CopyReply, CopyRequest, FileEnd};
use super::source::{CopySource, Outgoing};
use crate::error::Error;
use crate::events::{EventSink, Warning};
use crate::setting::STALL_TIMEOUT;
use crate::threads::lock;

/// How often the run's folder is looked at for a newer checkpoint.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The handle on the thread, which ends when this is dropped.
pub struct CopySender {
    requests: mpsc::Sender<CopyRequest>,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    /// The newest step that the keeper has kept with its milestones, or has failed to.
    settled: u64,
    /// The newest that it has kept.
    kept: Option<u64>,
    /// Whether it has been busy with one answer for so long that nobody should wait for it.
    is_stalled: bool,
}

/// The thread's own state.
struct Answerer<F> {
    source: CopySource,
    host: String,
    events: EventSink,
    reply: F,
    stall_timeout: Duration,
    /// How long the keeper has not asked. It is summed from polls, to leave out a suspension.
    quiet_for: Duration,
    progress: Arc<Mutex<Progress>>,
    /// The newest step that was offered, or could not be.
    newest_offered: u64,
    /// Its milestones that are still to be offered.
    unsent_milestones: BTreeSet<u64>,
    /// The step of the last offer.
    under_way: u64,
    /// The steps that the keeper has kept.
    kept: BTreeSet<u64>,
    /// The end of the keeper's metrics, while it waits for an offer.
    open_request: Option<FileEnd>,
    outgoing: Option<Outgoing>,
    /// Whether the user has been warned since the last copy arrived.
    is_failing: bool,
}

impl CopySender {
    /// `reply` sends to the keeper, which warnings call `host`.
    pub fn start(
        source: CopySource,
        host: String,
        events: EventSink,
        stall_timeout: Duration,
        reply: impl Fn(CopyReply) + Send + 'static,
    ) -> Self {
        let (requests, queued) = mpsc::channel();
        let progress = Arc::<Mutex<Progress>>::default();
        let answerer = Answerer {
            source,
            host,
            events: events.clone(),
            reply,
            stall_timeout,
            quiet_for: Duration::ZERO,
            progress: progress.clone(),
            newest_offered: 0,
            unsent_milestones: BTreeSet::new(),
            under_way: 0,
            kept: BTreeSet::new(),
            open_request: None,
            outgoing: None,
            is_failing: false,
        };
        thread::spawn(move || events.scope(|| answerer.run(&queued)));
        Self { requests, progress }
    }

    /// It never waits.
    pub fn submit(&self, request: CopyRequest) {
        _ = self.requests.send(request);
    }

    pub fn kept_step(&self) -> Option<u64> {
        lock(&self.progress).kept
    }

    /// False once the keeper has kept `step`, has failed to, or has stalled.
    pub fn is_on_its_way_to(&self, step: u64) -> bool {
        let Progress { settled, is_stalled, .. } = *lock(&self.progress);
        settled < step && !is_stalled
    }
}

impl<F: Fn(CopyReply)> Answerer<F> {
    fn run(mut self, requests: &mpsc::Receiver<CopyRequest>) {
        loop {
            match requests.recv_timeout(POLL_INTERVAL) {
                Ok(CopyRequest::NextOffer { failure, metrics, kept_run }) => {
                    if let Some(kept) = &kept_run {
                        self.source.note_kept_run(&self.host, kept);
                    }
                    self.end_copy(failure, metrics);
                }
                Ok(CopyRequest::NextChunk) => self.send_chunk(),
                Err(RecvTimeoutError::Timeout) => self.check_for_stall(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.outgoing.take_if(|outgoing| outgoing.is_in_the_way());
            self.offer_next();
        }
    }

    fn end_copy(&mut self, failure: Option<Error>, metrics: FileEnd) {
        let is_kept = failure.is_none() && self.outgoing.is_some();
        match failure {
            Some(cause) => self.warn(cause),
            // Only a copy that has arrived ends an outage, not one that was withdrawn.
            None if is_kept => self.is_failing = false,
            None => {}
        }
        self.outgoing = None;
        self.open_request = Some(metrics);
        if is_kept {
            self.kept.insert(self.under_way);
        } else {
            // The milestones are offered again after the next checkpoint.
            self.unsent_milestones.clear();
        }
        self.report_progress();
    }

    fn report_progress(&self) {
        let mut progress = lock(&self.progress);
        let settled =
            if self.unsent_milestones.is_empty() { self.newest_offered } else { progress.settled };
        *progress = Progress { settled, kept: self.kept.last().copied(), is_stalled: false };
    }

    /// A keeper whose disk hangs must hold neither the run's end nor its files.
    fn check_for_stall(&mut self) {
        self.quiet_for += POLL_INTERVAL;
        if self.open_request.is_none() && self.quiet_for >= self.stall_timeout {
            let timeout = self.stall_timeout;
            self.warn(Error::other(format!(
                "its copy has got no further for {timeout:?} ({STALL_TIMEOUT})"
            )));
            self.outgoing = None;
            lock(&self.progress).is_stalled = true;
        }
    }

    fn send_chunk(&mut self) {
        match self.outgoing.as_mut().map(Outgoing::next_chunk) {
            Some(Ok(chunk)) => return self.answer(CopyReply::Chunk(chunk.into())),
            Some(Err(cause)) => self.warn(cause),
            None => {}
        }
        self.outgoing = None;
        self.answer(CopyReply::Withdrawn);
    }

    fn offer_next(&mut self) {
        let Some(metrics) = &self.open_request else { return };
        // Milestones come first, or frequent saves would keep them waiting for ever.
        let milestone = self.unsent_milestones.pop_last();
        let step = milestone.unwrap_or_else(|| self.source.newest_step());
        let is_newest = milestone.is_none();
        if is_newest && step <= self.newest_offered {
            return;
        }
        self.newest_offered = self.newest_offered.max(step);
        self.under_way = step;
        match self.source.open(step, metrics) {
            Ok(Some((offer, outgoing))) => {
                if is_newest {
                    self.unsent_milestones = offer.milestones.iter().copied().collect();
                    self.unsent_milestones.retain(|step| !self.kept.contains(step));
                }
                self.open_request = None;
                self.outgoing = Some(outgoing);
                return self.answer(CopyReply::Offer(Box::new(CopyOffer { is_newest, ..offer })));
            }
            Ok(None) => {}
            Err(cause) => self.warn(cause),
        }
        self.report_progress();
    }

    fn answer(&mut self, reply: CopyReply) {
        self.quiet_for = Duration::ZERO;
        (self.reply)(reply);
    }

    fn warn(&mut self, cause: Error) {
        if !std::mem::replace(&mut self.is_failing, true) {
            let cause = cause.within(&self.host);
            self.events.warn(Warning::CopyFailed { step: self.under_way, cause });
        }
    }
}
