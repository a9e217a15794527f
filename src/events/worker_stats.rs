//! What one worker did during a step: when it was busy, and what it allocated.

use std::time::Instant;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Compute,
    /// An activation or its gradient, until the link has taken it.
    Send,
    /// A bucket's gradients or weights, round their ring.
    Sync,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub activity: Activity,
    pub name: String,
    pub start: Instant,
    pub end: Instant,
}

#[derive(Clone, Debug, Default)]
pub struct WorkerStats {
    pub spans: Vec<Span>,
    /// The size of its buffers on the device, and of those in its host's memory.
    pub allocated_bytes: u64,
    pub offloaded_bytes: u64,
    /// The buffers and shaders made since the worker started.
    pub creations: u64,
    /// The numbers of the parameters that got a gradient, if its report listed them.
    #[cfg(test)]
    pub used: Option<Vec<usize>>,
}
