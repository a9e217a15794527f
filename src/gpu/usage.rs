//! What a device has cost its host so far, over all its streams.

use std::sync::{Arc, Mutex};

use super::lock;

/// Totals since the device was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Spent on recording work. Submitting does not count, for some drivers wait in it.
    pub host_seconds: f64,
    pub submissions: u64,
    pub dispatches: u64,
    /// Of the buffers for tensors and readbacks that exist now.
    pub bytes: u64,
    pub peak_bytes: u64,
}

#[derive(Clone, Default)]
pub(super) struct Meter(Arc<Mutex<Usage>>);

impl Meter {
    pub fn read(&self) -> Usage {
        *lock(&self.0)
    }

    pub fn buffer_made(&self, bytes: u64) {
        let mut usage = lock(&self.0);
        usage.bytes += bytes;
        usage.peak_bytes = usage.peak_bytes.max(usage.bytes);
    }

    pub fn freed(&self, bytes: u64) {
        lock(&self.0).bytes -= bytes;
    }

    pub fn forget_peak(&self) {
        let mut usage = lock(&self.0);
        usage.peak_bytes = usage.bytes;
    }

    pub fn recorded(&self, dispatches: usize, host_seconds: f64) {
        let mut usage = lock(&self.0);
        usage.submissions += 1;
        usage.dispatches += dispatches as u64;
        usage.host_seconds += host_seconds;
    }
}
