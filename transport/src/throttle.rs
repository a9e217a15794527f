//! A rate limit that stands in for a slow network card.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::lock;

/// Timers fire up to this late. A sender may make up that much, or short messages would fall far
/// below the rate.
const TIMER_SLACK: Duration = Duration::from_millis(2);

pub(crate) struct Throttle {
    bytes_per_second: f64,
    busy_until: Mutex<Option<Instant>>,
}

impl Throttle {
    pub fn new(bytes_per_second: f64) -> Self {
        assert!(bytes_per_second > 0.0, "a rate must be positive, not {bytes_per_second}");
        Self { bytes_per_second, busy_until: Mutex::new(None) }
    }

    /// Waits until `bytes` would have left, after everything that was sent before them.
    pub async fn delay(&self, bytes: usize) {
        let done = self.reserve(Duration::from_secs_f64(bytes as f64 / self.bytes_per_second));
        if done > Instant::now() {
            sleep_until(done).await;
        }
    }

    fn reserve(&self, duration: Duration) -> Instant {
        let mut busy_until = lock(&self.busy_until);
        let now = Instant::now();
        let start = busy_until.filter(|&until| until + TIMER_SLACK >= now).unwrap_or(now);
        *busy_until.insert(start + duration)
    }
}
