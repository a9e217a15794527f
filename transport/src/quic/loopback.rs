//! A whole mesh over QUIC on 127.0.0.1, for tests and benchmarks.

use std::cmp::Ordering;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use futures_util::future::try_join_all;

use super::mesh_setup::Place;
use super::node::{Node, NodeSettings};
use crate::{Mesh, Result, Secret};

/// 127.0.0.1, with a port that the system chooses.
pub(crate) const LOOPBACK: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

impl Mesh {
    /// A mesh for each of `ranks` ranks, each with its own [`Node`] on 127.0.0.1.
    ///
    /// The ranks authenticate one another with a secret made for this job alone. The
    /// connections run on the calling tokio runtime.
    pub async fn quic_loopback(ranks: usize) -> Result<Vec<Mesh>> {
        let secret = Secret::generate();
        let nodes = (0..ranks).map(|_| Node::bind(LOOPBACK, &secret, &NodeSettings::default()));
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        try_join_all((0..ranks).map(|rank| mesh_with_one_rank_per_node(&nodes, rank))).await
    }
}

/// Connects rank `own` to a job in which rank `i` is on `nodes[i]`.
pub(crate) async fn mesh_with_one_rank_per_node(nodes: &[Node], own: usize) -> Result<Mesh> {
    let place = |rank: usize| match rank.cmp(&own) {
        Ordering::Less => Place::Dialled(nodes[rank].id(), nodes[rank].address()),
        Ordering::Equal => Place::Here,
        Ordering::Greater => Place::Awaited,
    };
    let places: Vec<_> = (0..nodes.len()).map(place).collect();
    Ok(nodes[own].mesh(0, &places).await?.remove(0))
}
