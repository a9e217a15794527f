//! Measures for how long nothing has come from a peer.
//!
//! QUIC's idle timeout will not do. It cannot be read or changed, and it counts the time for which
//! this host slept or a scheduler suspended the whole job. This module counts the polls that find
//! nothing new instead, and no poll happens while the process does not run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use quinn::Connection;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A duration that tasks share.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedDuration(Arc<AtomicU64>);

impl SharedDuration {
    pub fn get(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }

    pub fn set(&self, duration: Duration) {
        self.0.store(duration.as_millis().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

/// Keeps `silence` up to date, and returns once it has reached `limit`.
pub(super) async fn watch(
    connection: &Connection,
    silence: &SharedDuration,
    limit: &SharedDuration,
) {
    let mut last_count = 0;
    while silence.get() < limit.get() {
        tokio::time::sleep(POLL_INTERVAL).await;
        // Frames count only once they are decrypted, so nobody else can keep a dead peer alive.
        let frames = connection.stats().frame_rx;
        let count = frames.acks + frames.ping + frames.stream;
        let is_silent = count == last_count;
        last_count = count;
        silence.set(if is_silent { silence.get() + POLL_INTERVAL } else { Duration::ZERO });
    }
}
