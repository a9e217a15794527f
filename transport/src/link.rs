//! Tagged messages between two ranks.

use std::fmt;

use bytes::Bytes;

use crate::backend::MeshHandle;
use crate::link_end::Duplex;
use crate::message::ChunkedMessage;
use crate::tag::{MessageKey, TagScope};
use crate::{Result, Tag};

/// A two-way connection to one peer, from [`Mesh::link`](crate::Mesh::link).
///
/// Messages of one tag arrive in order, and no tag ever waits for another to be received.
#[derive(Clone)]
pub struct Link {
    /// This also keeps the rank in the job for as long as the link lives.
    mesh: MeshHandle,
    peer: usize,
    scope: TagScope,
    duplex: Duplex,
}

impl Link {
    pub(crate) fn new(mesh: MeshHandle, peer: usize, scope: TagScope) -> Self {
        mesh.assert_has_rank(peer);
        let duplex = mesh.backend.duplex(peer);
        Self { mesh, peer, scope, duplex }
    }

    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Sends a message of any size, without copying it.
    ///
    /// This returns once the message is on its way, and waits only while the peer has 4 MiB of
    /// this tag yet to receive. Concurrent sends of one tag go in the order they were first
    /// polled. A send that is cancelled has sent nothing.
    pub async fn send(&self, tag: Tag, payload: Bytes) -> Result<()> {
        let key = MessageKey { scope: self.scope, tag };
        self.duplex.send(key, payload, self.mesh.throttle.as_deref()).await
    }

    /// Waits for the next message of `tag`. A receive that is cancelled has taken nothing.
    pub async fn recv(&self, tag: Tag) -> Result<Bytes> {
        self.recv_chunks(tag).await.map(ChunkedMessage::join)
    }

    /// Receives a message without copying its chunks into one buffer.
    pub(crate) async fn recv_chunks(&self, tag: Tag) -> Result<ChunkedMessage> {
        self.duplex.recv(MessageKey { scope: self.scope, tag }).await
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("mesh", &self.mesh).field("peer", &self.peer).finish()
    }
}
