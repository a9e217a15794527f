//! Sends the coordinator copies of what a worker owns: its whole state, or the ranges asked for.
//!
//! The first message lists batches of fragments. One message with the values of each batch follows.

use motley_transport::Link;

use super::channel::Channel;
use super::context::WorkerContext;
use super::protocol::Wanted;
use crate::checkpoint::{Quantity, SavedFragment, overlaps};
use crate::error::{Error, Result};
use crate::gpu::Tensor;
use crate::kernels::UpdateTarget;
use crate::optim::Shards;
use crate::wire;

/// The most numbers in a batch, which is read back through one staging buffer. A stream has few
/// readbacks under way at once, so this bounds its staging memory however large a tensor is.
const BATCH_LEN: usize = 1 << 19;

/// Fragments that are read back and sent together, and the tensor that holds each.
#[derive(Default)]
struct Batch {
    fragments: Vec<SavedFragment>,
    tensors: Vec<Tensor>,
    len: usize,
}

fn tensor_of(target: &UpdateTarget, quantity: Quantity) -> Option<Tensor> {
    match Quantity::STATE.iter().position(|&own| own == quantity) {
        Some(index) => target.state().into_iter().nth(index),
        None => Some(target.gradient.clone()),
    }
}

/// Cuts what `shards` have of the `wanted` numbers into batches, all full but the last.
fn batches(shards: &Shards, wanted: &Wanted) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for (owned, target) in shards.fragments() {
        let parameter = owned.parameter;
        let (quantities, ranges) = match wanted {
            Wanted::State => (&Quantity::STATE[..], std::slice::from_ref(&owned.numbers)),
            Wanted::Only(selection) if selection.parameter == parameter => {
                (std::slice::from_ref(&selection.quantity), &selection.ranges[..])
            }
            Wanted::Only(_) => continue,
        };
        let updates = shards.updates(parameter);
        let first = owned.numbers.start;
        for &quantity in quantities {
            let Some(tensor) = tensor_of(target, quantity) else { continue };
            for (_, mut left) in overlaps(ranges, &owned.numbers) {
                while !left.is_empty() {
                    if batches.last().is_none_or(|batch| batch.len == BATCH_LEN) {
                        batches.push(Batch::default());
                    }
                    let batch = batches.last_mut().expect("pushed above");
                    let numbers = left.start..left.end.min(left.start + BATCH_LEN - batch.len);
                    left.start = numbers.end;
                    batch.len += numbers.len();
                    batch.tensors.push(tensor.flat(&(numbers.start - first..numbers.end - first)));
                    let bytes = Default::default();
                    batch.fragments.push(SavedFragment {
                        quantity,
                        parameter,
                        numbers,
                        updates,
                        bytes,
                    });
                }
            }
        }
    }
    batches
}

/// Starts to send a copy. The device runs its commands in order, so a later update cannot change it.
pub(super) fn send_copy(context: &mut WorkerContext, shards: &Shards, serial: u64, wanted: Wanted) {
    context.heartbeat.beat("copying its state for the coordinator".into());
    let mut listed = Vec::new();
    let mut downloads = Vec::new();
    for Batch { fragments, tensors, .. } in batches(shards, &wanted) {
        listed.push(fragments);
        downloads.push(context.kernels.stream.download(&tensors));
    }
    let link = context.link_to_coordinator();
    let tag = Channel::Copies.tag(serial, 0);
    context.spawner.spawn(async move {
        link.send(tag, wire::encode(&listed)).await?;
        for download in downloads {
            link.send(tag, download.await?).await?;
        }
        Ok(None)
    });
}

/// Receives one worker's copy on the coordinator.
pub async fn receive_copy(worker: Link, serial: u64) -> Result<Vec<SavedFragment>> {
    let tag = Channel::Copies.tag(serial, 0);
    let mut batches: Vec<Vec<SavedFragment>> = wire::receive(&worker, tag).await?;
    let bytes_of = |fragment: &SavedFragment| fragment.numbers.len() * size_of::<f32>();
    for fragments in &mut batches {
        let mut bytes = worker.recv(tag).await?;
        let expected: usize = fragments.iter().map(bytes_of).sum();
        if bytes.len() != expected {
            let sent = bytes.len();
            return Err(Error::other(format!("a worker sent {sent} bytes instead of {expected}")));
        }
        for fragment in fragments {
            fragment.bytes = bytes.split_to(bytes_of(fragment));
        }
    }
    Ok(batches.into_iter().flatten().collect())
}
