//! Tagged messages between two ranks.

use std::fmt;

use bytes::Bytes;

use crate::message::Message;
use crate::port::Route;
use crate::tag::{Key, Scope};
use crate::{Mesh, Result, Tag};

/// A two-way connection to one peer, from [`Mesh::link`].
///
/// Messages of one tag arrive in order, and no tag ever waits for another to be received.
#[derive(Clone)]
pub struct Link {
    /// Also keeps this rank in the job for as long as the link lives.
    mesh: Mesh,
    peer: usize,
    scope: Scope,
    route: Route,
}

impl Link {
    pub(crate) fn new(mesh: Mesh, peer: usize, scope: Scope, route: Route) -> Self {
        Self { mesh, peer, scope, route }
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
        self.route.send(Key { scope: self.scope, tag }, payload, self.mesh.throttle()).await
    }

    /// Waits for the next message of `tag`. A receive that is cancelled has taken nothing.
    pub async fn recv(&self, tag: Tag) -> Result<Bytes> {
        self.recv_parts(tag).await.map(Message::join)
    }

    pub(crate) async fn recv_parts(&self, tag: Tag) -> Result<Message> {
        self.route.recv(Key { scope: self.scope, tag }).await
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("mesh", &self.mesh).field("peer", &self.peer).finish()
    }
}
