//! What a device has cost its host so far, over all its streams.

use std::sync::{Arc, Mutex};

use crate::threads::lock;

/// Totals since the device was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The host's time spent on recording work. Submitting does not count, because some drivers
    /// wait in it.
    pub host_seconds: f64,
    pub submissions: u64,
    pub dispatches: u64,
    /// The size of the buffers for tensors and readbacks that exist now.
    pub bytes: u64,
    pub peak_bytes: u64,
}

#[derive(Clone, Default)]
pub(super) struct UsageMeter(Arc<Mutex<Usage>>);

impl UsageMeter {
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
