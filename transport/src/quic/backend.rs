//! Runs the established connections of one node's ranks, and decides what it means when one ends.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{FusedFuture, FutureExt};
use quinn::{ConnectionError, VarInt};
use tokio::sync::watch;

use super::close_message::CloseMessage;
use super::handshake::NodeConnection;
use super::silence::{self, SharedDuration};
use super::streams::{self, StreamDriver, StreamError};
use crate::Error;
use crate::backend::MeshBackend;
use crate::link_end::{Duplex, LinkEnd};

/// The connection between rank `own`, which is on this node, and rank `peer`.
pub(super) struct RankConnection {
    pub own: usize,
    pub peer: usize,
    pub connection: NodeConnection,
    /// This is kept up to date with how long the peer has been silent.
    pub silence: SharedDuration,
}

/// The backend of one rank.
pub(super) struct QuicBackend {
    rank: usize,
    /// This rank's links, by peer.
    links: HashMap<usize, Duplex>,
    /// The other ends of its links through memory. They must be told when this rank leaves.
    in_memory_peers: Vec<Arc<LinkEnd>>,
    mesh: Arc<NodeMesh>,
}

/// The part of a mesh that is on one node. The tasks of its connections keep it after the ranks have
/// left, until their data is delivered.
struct NodeMesh {
    /// The link ends of this node's ranks, by their own rank and their peer's.
    ends: HashMap<(usize, usize), Arc<LinkEnd>>,
    closed: watch::Sender<Option<CloseMessage>>,
    silence_limit: SharedDuration,
    received_bytes: AtomicU64,
}

/// Starts a task for each of `connections`, and returns a backend for each of `local_ranks`. Two local
/// ranks that have no connection talk through memory.
pub(super) fn start(
    local_ranks: &[usize],
    connections: Vec<RankConnection>,
    silence_limit: &SharedDuration,
) -> Vec<QuicBackend> {
    let mut ends = HashMap::new();
    for &own in local_ranks {
        ends.extend(local_ranks.iter().map(|&peer| ((own, peer), Arc::default())));
    }
    for &RankConnection { own, peer, .. } in &connections {
        ends.insert((own, peer), Arc::default());
    }
    let mesh = Arc::new(NodeMesh {
        ends,
        closed: watch::Sender::new(None),
        silence_limit: silence_limit.clone(),
        received_bytes: AtomicU64::new(0),
    });

    let mut send_queues = HashMap::new();
    for connection in connections {
        let (queue, driver) = streams::channel();
        send_queues.insert((connection.own, connection.peer), queue);
        tokio::spawn(mesh.clone().run_connection(connection, driver));
    }

    let backend = |&rank: &usize| {
        let mut links = HashMap::new();
        let mut in_memory_peers = Vec::new();
        for (&(_, peer), local) in mesh.ends.iter().filter(|((own, _), _)| *own == rank) {
            let link = match send_queues.remove(&(rank, peer)) {
                Some(queue) => Duplex { local: local.clone(), remote: Arc::new(queue) },
                None => {
                    let remote = mesh.ends[&(peer, rank)].clone();
                    in_memory_peers.push(remote.clone());
                    Duplex { local: local.clone(), remote }
                }
            };
            links.insert(peer, link);
        }
        QuicBackend { rank, links, in_memory_peers, mesh: mesh.clone() }
    };
    local_ranks.iter().map(backend).collect()
}

impl MeshBackend for QuicBackend {
    fn duplex(&self, peer: usize) -> Duplex {
        self.links[&peer].clone()
    }

    fn close(&self, reason: &str) {
        self.mesh.close(CloseMessage { rank: self.rank, reason: reason.to_owned() });
    }

    fn received_bytes(&self) -> u64 {
        self.mesh.received_bytes.load(Ordering::Relaxed)
    }
}

impl Drop for QuicBackend {
    fn drop(&mut self) {
        for end in &self.in_memory_peers {
            self.mesh.disconnect(end, &Error::Left { peer: self.rank });
        }
    }
}

impl NodeMesh {
    /// Runs one connection until it ends, or its peer has been silent for too long.
    async fn run_connection(self: Arc<Self>, mut ranks: RankConnection, driver: StreamDriver) {
        let quic = ranks.connection.quic.clone();
        let silence = ranks.silence.clone();
        let peer = ranks.peer;
        let end = &self.ends[&(ranks.own, peer)];
        tokio::select! {
            () = self.carry_messages(&mut ranks, driver, end) => {}
            () = silence::watch(&quic, &silence, &self.silence_limit) => {
                let cause = format!("it has been silent for {} s", silence.get().as_secs());
                self.disconnect(end, &Error::Lost { peer, cause, was_reset: false });
            }
        }
        // Closing a connection discards its unread data. So a side gets here only once it has read
        // all that it needs, and the side that wrote last waits for the other to close.
        quic.close(VarInt::default(), b"");
    }

    /// Carries messages until the peer leaves, the connection fails or the mesh is closed.
    async fn carry_messages(
        &self,
        ranks: &mut RankConnection,
        driver: StreamDriver,
        end: &LinkEnd,
    ) {
        let quic = ranks.connection.quic.clone();
        let mut closed = self.closed.subscribe();
        let mut closed_by_peer = pin!(CloseMessage::receive(&quic).fuse());
        let peer_must_be_told = tokio::select! {
            biased;
            Some(message) = &mut closed_by_peer => {
                self.close(message);
                false
            }
            _ = closed.wait_for(Option::is_some) => true,
            outcome = driver.run(&mut ranks.connection, end, &self.received_bytes) => {
                match error_for_ending(ranks.peer, outcome) {
                    error @ Error::Protocol { .. } => {
                        self.close(CloseMessage { rank: ranks.own, reason: error.to_string() });
                        true
                    }
                    error => {
                        self.disconnect(end, &error);
                        false
                    }
                }
            }
        };
        // Every rank passes the reason on, so no rank is seen to leave before the reason is known.
        let message = closed.borrow().clone().filter(|_| peer_must_be_told);
        if let Some(message) = message
            && !closed_by_peer.is_terminated()
        {
            message.send(&quic).await;
            // The peer knows of the close once it ends the connection, or sends its own message.
            closed_by_peer.await;
        }
    }

    /// Fails one link, unless the whole mesh is closed already.
    fn disconnect(&self, end: &LinkEnd, error: &Error) {
        // The borrow is held throughout, so that this cannot replace the reason of a close.
        let closed = self.closed.borrow();
        if closed.is_none() {
            end.disconnect(error);
        }
    }

    /// Fails every link of this node. Only the first call counts.
    fn close(&self, message: CloseMessage) {
        self.closed.send_if_modified(|closed| {
            if closed.is_some() {
                return false;
            }
            let error = Error::Closed { rank: message.rank, reason: message.reason.clone() };
            for end in self.ends.values() {
                end.abort(&error);
            }
            *closed = Some(message);
            true
        });
    }
}

/// The error that a link gives once its streams have ended with `outcome`.
fn error_for_ending(peer: usize, outcome: Result<(), StreamError>) -> Error {
    match outcome {
        Ok(()) | Err(StreamError::Connection(ConnectionError::ApplicationClosed(_))) => {
            Error::Left { peer }
        }
        Err(StreamError::Connection(cause)) => {
            let was_reset = cause == ConnectionError::Reset;
            Error::Lost { peer, cause: cause.to_string(), was_reset }
        }
        Err(error) => Error::Protocol { peer, cause: error.to_string() },
    }
}
