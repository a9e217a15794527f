//! A mesh across hosts, with a connection for each pair of ranks that memory does not join.

use std::cmp::Ordering;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use futures_util::future::try_join_all;

use super::carrier::{self, Peer};
use super::handshake::{Purpose, Wire};
use super::{Node, NodeId, NodeSettings};
use crate::{Error, Mesh, Result, Secret};

/// Where a rank is, as seen from one node. Of two nodes, one dials and the other awaits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// On this node. Two such ranks talk through memory.
    Here,
    /// On this node, but it talks over QUIC to the other ranks here too.
    Apart,
    /// On a node that this one calls.
    Dialled(NodeId, SocketAddr),
    /// On a node that calls this one.
    Awaited,
}

impl Node {
    /// A mesh for each rank on this node, in the order of `places`, which has an entry for every
    /// rank. All nodes give the same `session`, and a higher one for each later mesh.
    ///
    /// It waits for the others for up to the [silence limit](Self::set_silence_limit).
    pub async fn mesh(&self, session: u64, places: &[Place]) -> Result<Vec<Mesh>> {
        self.switchboard.forget_sessions_before(session);
        let is_here = |rank: &usize| matches!(places[*rank], Place::Here | Place::Apart);
        let ranks: Vec<_> = (0..places.len()).filter(is_here).collect();
        let pairs = ranks.iter().flat_map(|&own| (0..places.len()).map(move |peer| (own, peer)));
        let needs_wire = |&(own, peer): &(usize, usize)| {
            own != peer && (places[own], places[peer]) != (Place::Here, Place::Here)
        };
        let wires = pairs.filter(needs_wire).map(|pair| self.wire(session, pair, places[pair.1]));
        let carriers =
            carrier::start(&ranks, try_join_all(wires).await?, &self.switchboard.silence_limit);
        let mesh = |(&rank, carrier)| Mesh::new(rank, places.len(), carrier);
        Ok(ranks.iter().zip(carriers).map(mesh).collect())
    }

    async fn wire(&self, session: u64, (own, peer): (usize, usize), place: Place) -> Result<Peer> {
        let patience = self.switchboard.silence_limit.get();
        let wire = |caller, called| Wire { session, caller: caller as u32, called: called as u32 };
        let dialled = match place {
            Place::Dialled(node, address) => Some((node, address)),
            Place::Here | Place::Apart => (peer < own).then(|| (self.id(), self.own_address())),
            Place::Awaited => None,
        };
        let line = match dialled {
            Some((node, address)) => {
                let purpose = Purpose::Mesh(wire(own, peer));
                let line = self.dial(&[address], Some(node), purpose, patience).await;
                line.map_err(|error| error.to_string())
            }
            None => tokio::time::timeout(patience, self.switchboard.take(wire(peer, own)))
                .await
                .map_err(|_| format!("it did not call within {patience:?}")),
        };
        let line = line.map_err(|cause| Error::Connect { peer, cause })?;
        Ok(Peer { own, rank: peer, line, silence: Default::default() })
    }

    fn own_address(&self) -> SocketAddr {
        match self.address() {
            address if !address.ip().is_unspecified() => address,
            any => (Ipv4Addr::LOCALHOST, any.port()).into(),
        }
    }
}

pub(crate) const LOOPBACK: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// A node on 127.0.0.1 for each rank.
pub(crate) async fn loopback(ranks: usize) -> Result<Vec<Mesh>> {
    let (secret, settings) = (Secret::generate(), NodeSettings::default());
    let nodes = (0..ranks).map(|_| Node::bind(LOOPBACK, &secret, &settings));
    let nodes = nodes.collect::<Result<Vec<_>>>()?;
    try_join_all((0..ranks).map(|rank| one_rank_each(&nodes, rank))).await
}

/// The mesh of rank `own`, where each of `nodes` has one rank.
pub(crate) async fn one_rank_each(nodes: &[Node], own: usize) -> Result<Mesh> {
    let place = |(rank, node): (usize, &Node)| match rank.cmp(&own) {
        Ordering::Less => Place::Dialled(node.id(), node.address()),
        Ordering::Equal => Place::Here,
        Ordering::Greater => Place::Awaited,
    };
    let places: Vec<_> = nodes.iter().enumerate().map(place).collect();
    Ok(nodes[own].mesh(0, &places).await?.remove(0))
}
