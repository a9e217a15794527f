//! An encrypted all-reduce over QUIC, with nothing of Motley but its transport.
//!
//! Three nodes on loopback stand for three hosts. Real hosts would each run one `rank`, after
//! sharing the secret and their ids and addresses.

use std::net::{Ipv4Addr, SocketAddr};

use motley_transport::{Bytes, Dtype, Node, NodeId, NodeSettings, Place, Result, Secret, Tag};
use tokio::task::JoinSet;

async fn rank(rank: usize, node: Node, all: Vec<(NodeId, SocketAddr)>) -> Result<Vec<f32>> {
    // Of two nodes, one dials and the other awaits it.
    let place = |(other, &(id, address)): (usize, _)| match other {
        _ if other < rank => Place::Dialled(id, address),
        _ if other > rank => Place::Awaited,
        _ => Place::Here,
    };
    let places: Vec<_> = all.iter().enumerate().map(place).collect();
    let mesh = node.mesh(0, &places).await?.remove(0);
    let ring = mesh.ring(&Vec::from_iter(0..all.len()));

    let own = [1.0, rank as f32, 10_f32.powi(rank as i32)];
    let addend: Bytes = own.into_iter().flat_map(f32::to_le_bytes).collect();
    let reduced =
        ring.all_reduce(Tag { channel: 0, round: 0, index: 0 }, Dtype::F32, addend).await?;
    let sum: Vec<_> = reduced.sum.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    println!("rank {rank} at {}: {own:?} became {sum:?}", node.address());
    // Others may still lack what this rank has sent.
    drop((ring, mesh));
    node.leave().await;
    Ok(sum)
}

#[tokio::main]
async fn main() -> Result<()> {
    let secret = Secret::generate();
    let bind = |_| Node::bind((Ipv4Addr::LOCALHOST, 0).into(), &secret, &NodeSettings::default());
    let nodes = (0..3).map(bind).collect::<Result<Vec<_>>>()?;
    let all: Vec<_> = nodes.iter().map(|node| (node.id(), node.address())).collect();
    let ranks: JoinSet<_> =
        nodes.into_iter().enumerate().map(|(own, node)| rank(own, node, all.clone())).collect();
    for sum in ranks.join_all().await {
        assert_eq!(sum?, [3.0, 3.0, 111.0]);
    }
    Ok(())
}
