//! Sends the coordinator copies of the shards that a worker owns, while training goes on.
//!
//! The first message lists the pieces. One message for each of their tensors follows.

use motley_transport::Link;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::context::WorkerContext;
use super::protocol::Wanted;
use crate::checkpoint::SavedPiece;
use crate::error::Result;
use crate::gpu::Tensor;
use crate::kernels::UpdateTarget;
use crate::optim::{Piece, Shards};
use crate::wire;

#[derive(Serialize, Deserialize)]
struct PieceHeader {
    piece: Piece,
    /// How often its parameter has been updated, which is Adam's t.
    updates: u64,
    tensor_count: usize,
}

fn wanted_tensors(wanted: Wanted, piece: &Piece, target: &UpdateTarget) -> Vec<Tensor> {
    match wanted {
        Wanted::State => target.state(),
        Wanted::Weights(of) if of == piece.parameter => vec![target.master.clone()],
        Wanted::Gradients(of) if of == piece.parameter => vec![target.gradient.clone()],
        _ => Vec::new(),
    }
}

/// Starts to send a copy. The device runs its commands in order, so a later update cannot change it.
pub(super) fn send_copy(context: &mut WorkerContext, shards: &Shards, serial: u64, wanted: Wanted) {
    context.heartbeat.beat("copying its state for the coordinator".into());
    let mut headers = Vec::new();
    let mut downloads = Vec::new();
    for (piece, target) in shards.pieces() {
        let tensors = wanted_tensors(wanted, piece, target);
        if tensors.is_empty() {
            continue;
        }
        headers.push(PieceHeader {
            piece: piece.clone(),
            updates: shards.updates(piece.parameter),
            tensor_count: tensors.len(),
        });
        for tensor in tensors {
            downloads.push(context.kernels.stream.download(&[tensor]));
        }
    }
    let link = context.link_to_coordinator();
    let tag = Channel::Copies.tag(serial, 0);
    context.spawner.spawn(async move {
        link.send(tag, wire::encode(&headers)).await?;
        for download in downloads {
            link.send(tag, download.await?).await?;
        }
        Ok(None)
    });
}

/// Receives one worker's copy on the coordinator.
pub async fn receive_copy(worker: Link, serial: u64) -> Result<Vec<SavedPiece>> {
    let tag = Channel::Copies.tag(serial, 0);
    let headers: Vec<PieceHeader> = wire::receive(&worker, tag).await?;
    let mut saved = Vec::new();
    for PieceHeader { piece: Piece { parameter, numbers }, updates, tensor_count } in headers {
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            tensors.push(worker.recv(tag).await?);
        }
        saved.push(SavedPiece { parameter, numbers, updates, tensors });
    }
    Ok(saved)
}
