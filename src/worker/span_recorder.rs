//! Records when a worker's device computed, and when its links carried something.
//!
//! A worker records commands ahead of its device. So an action ends when the device says so, and it
//! starts when it was recorded or when the one before it ended, whichever is later.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::task::JoinHandle;

use crate::events::{Activity, Span};
use crate::gpu::Stream;
use crate::threads::{lock, runtime};

/// The spans that have ended since the last report. Background tasks add to it through clones.
#[derive(Clone, Default)]
pub(super) struct SpanLog(Arc<Mutex<Vec<Span>>>);

impl SpanLog {
    /// Notes a span that ends now.
    pub fn end(&self, activity: Activity, name: String, start: Instant) {
        let span = Span { activity, name, start, end: Instant::now() };
        lock(&self.0).push(span);
    }

    fn take(&self) -> Vec<Span> {
        std::mem::take(&mut lock(&self.0))
    }
}

#[derive(Default)]
pub(super) struct SpanRecorder {
    log: SpanLog,
    /// A task that returns when the device finished the work that was submitted last.
    last_end: Option<JoinHandle<Instant>>,
}

impl SpanRecorder {
    pub fn log(&self) -> SpanLog {
        self.log.clone()
    }

    /// Submits what was recorded since `start`, and notes its span once the device has done it.
    pub fn submit(&mut self, stream: &mut Stream, name: String, start: Instant) {
        let done = stream.download(&[]);
        let previous = self.last_end.take();
        let log = self.log();
        self.last_end = Some(runtime().spawn(async move {
            let previous_end = end_of(previous).await.unwrap_or(start);
            // If the device has failed, whatever reads from it next reports that.
            _ = done.await;
            log.end(Activity::Compute, name, start.max(previous_end));
            Instant::now()
        }));
    }

    /// Takes all spans from the log, once the device work that was submitted so far is among them.
    pub fn take(&mut self) -> impl Future<Output = Vec<Span>> + use<> {
        let (sender, taken) = tokio::sync::oneshot::channel();
        let previous = self.last_end.take();
        let log = self.log();
        self.last_end = Some(runtime().spawn(async move {
            let previous_end = end_of(previous).await;
            _ = sender.send(log.take());
            previous_end.unwrap_or_else(Instant::now)
        }));
        async { taken.await.unwrap_or_default() }
    }
}

async fn end_of(work: Option<JoinHandle<Instant>>) -> Option<Instant> {
    work?.await.ok()
}
