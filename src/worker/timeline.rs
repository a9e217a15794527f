//! When a worker's device computed and its links carried something.
//!
//! A worker records commands ahead of its device, so an action ends when the device says so, and
//! starts when it was recorded or when the one before it ended, whichever is later.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::events::{Activity, Span};
use crate::gpu::Stream;
use crate::threads::lock;

/// Hosts share no clock, so spans travel as how long ago they were, for `#[serde(with)]`.
pub(super) mod by_age {
    use std::time::{Duration, Instant};

    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Activity, Span};

    pub fn serialize<S: Serializer>(spans: &[Span], to: S) -> Result<S::Ok, S::Error> {
        let now = Instant::now();
        let ages = |span: &Span| [now - span.start, now - span.end];
        to.collect_seq(spans.iter().map(|span| (span.activity, &span.name, ages(span))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Span>, D::Error> {
        let now = Instant::now();
        let span = |(activity, name, ages): (Activity, String, [Duration; 2])| {
            let (start, end) = (now.checked_sub(ages[0])?, now.checked_sub(ages[1])?);
            Some(Span { activity, name, start, end })
        };
        Ok(Vec::deserialize(from)?.into_iter().filter_map(span).collect())
    }
}

/// Where finished spans gather until the next report.
#[derive(Clone, Default)]
pub struct Spans(Arc<Mutex<Vec<Span>>>);

impl Spans {
    /// Notes a span that ends now.
    pub fn end(&self, activity: Activity, name: String, start: Instant) {
        let span = Span { activity, name, start, end: Instant::now() };
        lock(&self.0).push(span);
    }

    pub fn take(&self) -> Vec<Span> {
        std::mem::take(&mut lock(&self.0))
    }
}

pub struct Timeline {
    pub spans: Spans,
    runtime: Handle,
    /// Gives the end of the last piece of device work.
    last: Option<JoinHandle<Instant>>,
}

impl Timeline {
    pub fn new(runtime: Handle) -> Self {
        Self { spans: Spans::default(), runtime, last: None }
    }

    /// Submits what was recorded since `start`, and notes it once the device has done it.
    pub fn submit(&mut self, stream: &mut Stream, name: String, start: Instant) {
        let (done, previous, spans) = (stream.download(&[]), self.last.take(), self.spans.clone());
        self.last = Some(self.runtime.spawn(async move {
            let free = match previous {
                Some(previous) => previous.await.unwrap_or(start),
                None => start,
            };
            // A failed device is reported by whatever reads from it next.
            _ = done.await;
            spans.end(Activity::Compute, name, start.max(free));
            Instant::now()
        }));
    }

    /// All spans not yet taken, once the device work submitted so far has been noted.
    pub fn take(&mut self) -> impl Future<Output = Vec<Span>> + use<> {
        let (sender, taken) = tokio::sync::oneshot::channel();
        let (previous, spans) = (self.last.take(), self.spans.clone());
        self.last = Some(self.runtime.spawn(async move {
            let free = match previous {
                Some(previous) => previous.await.ok(),
                None => None,
            };
            _ = sender.send(spans.take());
            free.unwrap_or_else(Instant::now)
        }));
        async { taken.await.unwrap_or_default() }
    }
}
