//! Copies of what workers own, on their way to the coordinator while training goes on.

use motley_transport::{Link, Tag};

use super::mailbox::Channel;
use super::{Wanted, Worker};
use crate::checkpoint::SavedPiece;
use crate::error::Result;
use crate::gpu::Tensor;
use crate::kernels::UpdateTarget;
use crate::optim::Piece;
use crate::wire;

/// Comes first: each piece, with Adam's t and how many tensors follow for it.
type Contents = Vec<(Piece, u64, usize)>;

fn tag_of(serial: u64) -> Tag {
    Tag { channel: Channel::Copies as u32, round: serial, index: 0 }
}

impl Wanted {
    fn tensors(self, piece: &Piece, target: &UpdateTarget) -> Vec<Tensor> {
        match self {
            Self::State => target.state(),
            Self::Weights(of) if of == piece.parameter => vec![target.master.clone()],
            Self::Gradients(of) if of == piece.parameter => vec![target.gradient.clone()],
            _ => Vec::new(),
        }
    }
}

impl Worker {
    /// The device copies in order, so later updates cannot reach what is on its way.
    pub(super) fn send_copy(&mut self, serial: u64, wanted: Wanted) {
        self.heartbeat.beat("copying its state for the coordinator".into());
        let (mut contents, mut downloads) = (Contents::new(), Vec::new());
        for (piece, target) in self.shards.pieces() {
            let tensors = wanted.tensors(piece, target);
            if !tensors.is_empty() {
                contents.push((piece.clone(), self.shards.updates(piece.parameter), tensors.len()));
                let stream = &mut self.kernels.stream;
                downloads.extend(tensors.into_iter().map(|tensor| stream.download(&[tensor])));
            }
        }
        let (link, tag) = (self.coordinator(), tag_of(serial));
        self.mailbox.spawn(async move {
            link.send(tag, wire::encode(&contents)).await?;
            for download in downloads {
                link.send(tag, download.await?).await?;
            }
            Ok(None)
        });
    }
}

/// The coordinator's side, for one worker.
pub async fn receive_copy(worker: Link, serial: u64) -> Result<Vec<SavedPiece>> {
    let (tag, mut saved) = (tag_of(serial), Vec::new());
    let contents: Contents = wire::receive(&worker, tag).await?;
    for (Piece { parameter, numbers }, updates, count) in contents {
        let mut tensors = Vec::new();
        for _ in 0..count {
            tensors.push(worker.recv(tag).await?);
        }
        saved.push(SavedPiece { parameter, numbers, updates, tensors });
    }
    Ok(saved)
}
