//! A connection between two hosts that lasts while meshes come and go.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::mpsc;

use super::carrier::{self, Peer};
use super::handshake::{Line, Purpose};
use super::silence::Gauge;
use super::{Node, NodeId};
use crate::{Link, Mesh, Result, lock};

const WAITING_CALLS: usize = 64;

/// A link to another host, on a connection of its own, where no tensor can hold a message up.
/// Dropping its last clone hangs up, after delivering what was sent.
#[derive(Clone, Debug)]
pub struct Contact {
    link: Link,
    node: NodeId,
    address: SocketAddr,
    silence: Gauge,
}

/// Those who call a node, from [`Node::listen`].
#[derive(Debug)]
pub struct Calls(mpsc::Receiver<Result<Contact>>);

impl Node {
    /// Takes calls from now on. Only the last result of this gets them.
    pub fn listen(&self) -> Calls {
        let (sender, calls) = mpsc::channel(WAITING_CALLS);
        *lock(&self.switchboard.calls) = Some(sender);
        Calls(calls)
    }

    /// Calls the node that listens at any of `addresses`, trying them all at once and over again.
    pub async fn call(&self, addresses: &[SocketAddr], patience: Duration) -> Result<Contact> {
        let line = self.dial(addresses, None, Purpose::Contact, patience).await?;
        Ok(Contact::new(line, &self.switchboard.silence_limit))
    }
}

impl Calls {
    /// The next caller, or why it was [refused](crate::Error::Refused). None once the node is gone.
    pub async fn next(&mut self) -> Option<Result<Contact>> {
        self.0.recv().await
    }
}

impl Contact {
    /// It is a mesh of two, in which the caller is rank 1.
    pub(super) fn new(line: Line, silence_limit: &Gauge) -> Self {
        let (node, address, silence) = (line.theirs.node, line.address(), Gauge::default());
        let own = usize::from(line.connection.side().is_client());
        let peer = Peer { own, rank: 1 - own, line, silence: silence.clone() };
        let carrier = carrier::start(&[own], vec![peer], silence_limit).remove(0);
        Self { link: Mesh::new(own, 2, carrier).link(1 - own), node, address, silence }
    }

    /// For messages to the other host and from it.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The other host.
    pub fn node(&self) -> NodeId {
        self.node
    }

    /// Where that host is reached from here.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// For how long nothing has come from it, while this host was running. A healthy one is heard
    /// twice a second.
    pub fn silence(&self) -> Duration {
        self.silence.get()
    }
}
