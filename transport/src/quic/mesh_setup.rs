//! Makes a mesh across hosts. Every two ranks that do not talk through memory get a connection.

use std::net::{Ipv4Addr, SocketAddr};

use futures_util::future::try_join_all;

use super::backend::{self, RankConnection};
use super::handshake::{ConnectionPurpose, MeshConnectionId};
use super::node::Node;
use super::node_id::NodeId;
use super::silence::SharedDuration;
use crate::{Error, Mesh, Result};

/// Where a rank is, as seen from one node. Of two nodes, one dials and the other awaits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// The rank is on this node. Two such ranks talk through memory.
    Here,
    /// The rank is on this node, but uses QUIC even to talk to the other ranks here.
    Apart,
    /// The rank is on a node that this one calls.
    Dialled(NodeId, SocketAddr),
    /// The rank is on a node that calls this one.
    Awaited,
}

impl Node {
    /// Makes a mesh for each rank on this node, in the order of `places`, which has an entry for every
    /// rank of the job. All nodes give the same `session`, and a higher one for each later mesh.
    ///
    /// This waits for the other nodes for up to the [silence limit](Self::set_silence_limit).
    pub async fn mesh(&self, session: u64, places: &[Place]) -> Result<Vec<Mesh>> {
        self.acceptor.forget_sessions_before(session);
        let is_local = |rank: &usize| matches!(places[*rank], Place::Here | Place::Apart);
        let local_ranks: Vec<_> = (0..places.len()).filter(is_local).collect();

        let mut connecting = Vec::new();
        for &own in &local_ranks {
            for (peer, &place) in places.iter().enumerate() {
                let share_memory = places[own] == Place::Here && place == Place::Here;
                if own != peer && !share_memory {
                    connecting.push(self.connect_ranks(session, own, peer, place));
                }
            }
        }
        let connections = try_join_all(connecting).await?;
        let backends = backend::start(&local_ranks, connections, &self.acceptor.silence_limit);
        let meshes = std::iter::zip(local_ranks, backends);
        Ok(meshes.map(|(rank, backend)| Mesh::new(rank, places.len(), backend)).collect())
    }

    /// Connects rank `own` of this node to rank `peer`, which is at `place`.
    async fn connect_ranks(
        &self,
        session: u64,
        own: usize,
        peer: usize,
        place: Place,
    ) -> Result<RankConnection> {
        let timeout = self.acceptor.silence_limit.get();
        let id = |caller: usize, called: usize| MeshConnectionId {
            session,
            caller: caller as u32,
            called: called as u32,
        };
        let target = match place {
            Place::Dialled(node, address) => Some((node, address)),
            // Of two ranks on this node, the higher one calls.
            Place::Here | Place::Apart => (peer < own).then(|| (self.id(), self.own_address())),
            Place::Awaited => None,
        };
        let connected = match target {
            Some((node, address)) => {
                let purpose = ConnectionPurpose::Mesh(id(own, peer));
                let dialled = self.dial(&[address], Some(node), purpose, timeout).await;
                dialled.map_err(|error| error.to_string())
            }
            None => tokio::time::timeout(timeout, self.acceptor.claim(id(peer, own)))
                .await
                .map_err(|_| format!("it did not call within {timeout:?}")),
        };
        let connection = connected.map_err(|cause| Error::Connect { peer, cause })?;
        Ok(RankConnection { own, peer, connection, silence: SharedDuration::default() })
    }

    /// An address at which this node can call itself.
    fn own_address(&self) -> SocketAddr {
        let address = self.address();
        if address.ip().is_unspecified() {
            (Ipv4Addr::LOCALHOST, address.port()).into()
        } else {
            address
        }
    }
}
