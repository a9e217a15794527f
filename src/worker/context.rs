//! What every part of a worker works with: its device, its links, and its record of what it does.

use std::time::Instant;

use motley_transport::{Link, Mesh};

use super::heartbeat::Heartbeat;
use super::mailbox::{ReplySender, Spawner};
use super::setup::Assignment;
use super::span_recorder::SpanRecorder;
use crate::error::{Error, Result};
use crate::gpu::Tensor;
use crate::kernels::Kernels;

pub(super) struct WorkerContext {
    pub assignment: Assignment,
    pub kernels: Kernels,
    pub mesh: Mesh,
    pub spawner: Spawner,
    pub replies: ReplySender,
    pub heartbeat: Heartbeat,
    pub spans: SpanRecorder,
}

impl WorkerContext {
    pub fn link_to_coordinator(&self) -> Link {
        self.mesh.link(self.assignment.coordinator_rank())
    }

    /// Submits the device work that was recorded since `start`, as a span called `name`.
    pub fn submit(&mut self, name: impl Into<String>, start: Instant) {
        self.spans.submit(&mut self.kernels.stream, name.into(), start);
    }

    /// Uploads the bytes that another worker sent. They hold the values of `tensors`, end to end.
    pub fn upload_received(&mut self, tensors: &[Tensor], mut bytes: &[u8]) -> Result<()> {
        let expected: usize = tensors.iter().map(Tensor::bytes).sum();
        if bytes.len() != expected {
            let sent = bytes.len();
            return Err(Error::other(format!("a peer sent {sent} bytes instead of {expected}")));
        }
        for tensor in tensors {
            let (own, rest) = bytes.split_at(tensor.bytes());
            self.kernels.stream.upload(tensor, own);
            bytes = rest;
        }
        Ok(())
    }
}
