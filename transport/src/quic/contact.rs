//! A connection between two hosts that lasts while meshes come and go.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::mpsc;

use super::backend::{self, RankConnection};
use super::handshake::NodeConnection;
use super::node_id::NodeId;
use super::silence::SharedDuration;
use crate::{Link, Mesh, Result};

/// A link to another host. It has a connection of its own, so no tensor can hold its messages up.
/// Dropping its last clone ends the connection, after delivering what was sent.
#[derive(Clone, Debug)]
pub struct Contact {
    link: Link,
    node: NodeId,
    address: SocketAddr,
    silence: SharedDuration,
}

/// The hosts that call a node, from [`Node::listen`](crate::Node::listen).
#[derive(Debug)]
pub struct Calls(pub(super) mpsc::Receiver<Result<Contact>>);

impl Calls {
    /// Waits for the next caller, and returns a contact with it or why it was
    /// [refused](crate::Error::Refused). Returns `None` once the node is gone.
    pub async fn next(&mut self) -> Option<Result<Contact>> {
        self.0.recv().await
    }
}

impl Contact {
    /// A contact is a mesh of two ranks, in which the caller is rank 1.
    pub(super) fn new(connection: NodeConnection, silence_limit: &SharedDuration) -> Self {
        let node = connection.peer_greeting.node;
        let address = connection.address();
        let silence = SharedDuration::default();
        let own = usize::from(connection.quic.side().is_client());
        let peer = 1 - own;
        let connection = RankConnection { own, peer, connection, silence: silence.clone() };
        let backend = backend::start(&[own], vec![connection], silence_limit).remove(0);
        Self { link: Mesh::new(own, 2, backend).link(peer), node, address, silence }
    }

    /// The link for messages to and from the other host.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The id of the other host.
    pub fn node(&self) -> NodeId {
        self.node
    }

    /// The address at which the other host is reached from here.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// For how long nothing has come from the other host, counting only the time in which this
    /// process was running. A healthy host is heard twice a second.
    pub fn silence(&self) -> Duration {
        self.silence.get()
    }
}
