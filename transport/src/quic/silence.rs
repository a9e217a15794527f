//! For how long a peer has not been heard.
//!
//! QUIC's idle timeout will not do. It cannot be read or changed, and it counts the time for which
//! this host slept or a scheduler suspended the whole job. This counts glances instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use quinn::Connection;

const GLANCE: Duration = Duration::from_millis(250);

/// A duration that tasks share.
#[derive(Clone, Debug, Default)]
pub(super) struct Gauge(Arc<AtomicU64>);

impl Gauge {
    pub fn get(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }

    pub fn set(&self, duration: Duration) {
        self.0.store(duration.as_millis().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

/// Keeps `silence` up to date, and returns once it has reached `limit`.
pub(super) async fn watch(connection: &Connection, silence: &Gauge, limit: &Gauge) {
    let mut heard = 0;
    while silence.get() < limit.get() {
        tokio::time::sleep(GLANCE).await;
        // Frames count only once they are decrypted, so nobody else can keep a dead peer alive.
        let frames = connection.stats().frame_rx;
        let now = frames.acks + frames.ping + frames.stream;
        let is_silent = std::mem::replace(&mut heard, now) == now;
        silence.set(if is_silent { silence.get() + GLANCE } else { Duration::ZERO });
    }
}
