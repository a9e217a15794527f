//! Activations and their gradients, on their way between the stages of two workers.
//!
//! A transfer is two messages: one byte that says which attempt made it, and the rows of one tensor.
//! The plan says whether those are in f32, or packed in f16.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use bytes::Bytes;
use tokio::task::JoinHandle;

use super::context::WorkerContext;
use super::mailbox::Incoming;
use super::transfer::{Attempt, TransferId};
use crate::error::{Error, Result};
use crate::events::Activity;
use crate::gpu::{Dtype, Tensor};
use crate::schedule::Cut;

#[derive(Default)]
pub(super) struct ActivationExchange {
    /// The transfers that were asked for and have not been taken yet.
    expected: HashSet<TransferId>,
    arrived: HashMap<TransferId, ArrivedRows>,
    /// The sending tasks of the current step request. The send of a redo waits for that of the
    /// first attempt, so the two arrive in order.
    sends: HashMap<TransferId, JoinHandle<()>>,
}

struct ArrivedRows {
    attempt: Attempt,
    rows: Bytes,
}

impl ActivationExchange {
    /// Reads `rows` back from the device and sends them to rank `to`, in the background.
    pub fn send(
        &mut self,
        context: &mut WorkerContext,
        to: usize,
        id: TransferId,
        attempt: Attempt,
        rows: Tensor,
    ) {
        let rows = if is_f16_cut(context, to) { context.kernels.pack_cut(&rows) } else { rows };
        let download = context.kernels.stream.download(&[rows]);
        self.sends.retain(|sent, _| sent.serial == id.serial);
        let earlier_send = self.sends.remove(&id);
        let link = context.mesh.link(to);
        let spans = context.spans.log();
        let task = context.spawner.spawn(async move {
            let rows = download.await?;
            let start = Instant::now();
            if let Some(earlier_send) = earlier_send {
                _ = earlier_send.await;
            }
            link.send(id.tag(), vec![attempt as u8].into()).await?;
            link.send(id.tag(), rows).await?;
            let name = format!("{:?} {} to stage {}", id.channel, id.microbatch, id.stage);
            spans.end(Activity::Send, name, start);
            Ok(None)
        });
        self.sends.insert(id, task);
    }

    /// Starts to receive a transfer from rank `from`, unless it is expected already.
    pub fn expect(&mut self, context: &WorkerContext, from: usize, id: TransferId) {
        if !self.expected.insert(id) {
            return;
        }
        let link = context.mesh.link(from);
        context.spawner.spawn(async move {
            let attempt = match link.recv(id.tag()).await?[..] {
                [0] => Attempt::First,
                [1] => Attempt::Redo,
                _ => return Err(Error::other(format!("worker {from} sent an unreadable tensor"))),
            };
            let rows = link.recv(id.tag()).await?;
            Ok(Some(Incoming::Activation { id, attempt, rows }))
        });
    }

    pub fn note_arrival(&mut self, id: TransferId, attempt: Attempt, rows: Bytes) {
        self.arrived.insert(id, ArrivedRows { attempt, rows });
    }

    /// Whether rows of this attempt, or of an earlier one, have arrived. Rows of a later attempt do
    /// not count: they are kept until the verdict makes this worker start again too.
    pub fn has_arrived(&self, id: TransferId, attempt: Attempt) -> bool {
        self.arrived.get(&id).is_some_and(|arrived| arrived.attempt <= attempt)
    }

    /// Takes the rows that have arrived. Returns `None` if they are stale rows of an earlier
    /// attempt, and the transfer must then be expected again.
    pub fn take(&mut self, id: TransferId, attempt: Attempt) -> Option<Bytes> {
        let arrived = self.arrived.remove(&id).expect("the rows have arrived");
        self.expected.remove(&id);
        (arrived.attempt == attempt).then_some(arrived.rows)
    }
}

/// Puts the rows of `tokens` that rank `from` has sent on the device, in f32.
pub(super) fn upload_rows(
    context: &mut WorkerContext,
    from: usize,
    tokens: usize,
    bytes: &[u8],
) -> Result<Tensor> {
    let width = context.assignment.setup.model.width.stored();
    let is_packed = is_f16_cut(context, from);
    let rows = match is_packed {
        true => context.kernels.packed_cut(tokens, width),
        false => context.kernels.per_token(Dtype::F32, tokens, width),
    };
    context.upload_received(std::slice::from_ref(&rows), bytes)?;
    Ok(if is_packed { context.kernels.unpack_cut(&rows) } else { rows })
}

fn is_f16_cut(context: &WorkerContext, peer: usize) -> bool {
    let assignment = &context.assignment;
    assignment.setup.plan.f16_cuts.contains(&Cut::between(assignment.rank, peer))
}
