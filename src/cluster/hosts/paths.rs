//! The ways between hosts: found and measured before any weights move, and then used for a mesh.

use std::sync::Arc;

use motley_transport::{Mesh, Place};

use super::Peer;
use super::message::{Question, Start, Way, Whereabouts};
use crate::cluster::Transport;
use crate::cluster::device::Device;
use crate::cluster::layout::Layout;
use crate::cluster::profile::PROBE_BYTES;
use crate::error::{Error, Result};
use crate::threads::lock;
use crate::worker::{ReplySink, Setup};

/// A guest, and another or else the coordinator.
type Pair<'a> = (&'a Arc<Peer>, Option<&'a Arc<Peer>>);

fn id_of(host: Option<&Arc<Peer>>) -> usize {
    host.map_or(0, |peer| peer.id)
}

/// Whichever of the two dials the other.
fn way_between(a: Option<&Arc<Peer>>, b: Option<&Arc<Peer>>) -> Option<Way> {
    let from = |from: Option<&Arc<Peer>>, to| lock(&from?.ways).get(&id_of(to)).copied();
    from(a, b).or_else(|| from(b, a))
}

/// Finds a way between every two hosts. Of two that have none, the later is expelled.
pub(super) fn connect(peers: &[Arc<Peer>]) -> Result<()> {
    let mut pairs = Vec::<Pair>::new();
    for (at, later) in peers.iter().enumerate() {
        let earlier = [None].into_iter().chain(peers[..at].iter().map(Some));
        pairs.extend(earlier.map(|earlier| (later, earlier)));
    }
    pairs.retain(|&(later, earlier)| way_between(Some(later), earlier).is_none());
    // A firewall or a NAT often stops only one direction.
    let mut turned = Vec::new();
    for ((later, earlier), cause) in measure(pairs)? {
        match earlier {
            Some(earlier) => turned.push(((earlier, Some(later)), cause)),
            None => later.expel(cause.within("it cannot exchange data with the coordinator")),
        }
    }
    for (pair @ (earlier, later), back) in measure(turned.iter().map(|(pair, _)| *pair).collect())?
    {
        let is_it = |((a, b), _): &&(Pair, Error)| (a.id, id_of(*b)) == (pair.0.id, id_of(pair.1));
        let (Some(later), Some((_, forth))) = (later, turned.iter().find(is_it)) else { continue };
        if earlier.check().is_ok() {
            later.expel(Error::input(format!(
                "{} and {} cannot reach each other: {forth}; and {back}. Open the port on one of \
                 them, or put both on one network",
                later.name, earlier.name
            )));
        }
    }
    Ok(())
}

/// Has the first of each pair dial the second, and returns those that failed while both were there.
fn measure(mut pairs: Vec<Pair>) -> Result<Vec<(Pair, Error)>> {
    let is_present =
        |(from, to): &Pair| from.check().is_ok() && to.is_none_or(|to| to.check().is_ok());
    let mut failed = Vec::new();
    while !pairs.is_empty() {
        // No host is in two pairs of one round, which would halve its figures.
        let mut busy = Vec::new();
        let is_free = |(from, to): &mut Pair| {
            let ids = [from.id, id_of(*to)];
            let is_free = !ids.iter().any(|id| busy.contains(id));
            busy.extend(ids.iter().filter(|_| is_free));
            is_free
        };
        let ask = |(from, to): Pair| {
            let node = to.map_or(from.own_node.id(), |to| to.node);
            let addresses = to.map_or(Vec::new(), |to| to.addresses.clone());
            from.ask::<Result<Way>>(Question::Measure(node.0, addresses))
        };
        let round: Vec<_> = pairs.extract_if(.., is_free).filter(is_present).collect();
        let asked: Vec<_> = round.iter().copied().map(ask).collect();
        for (pair, answer) in round.into_iter().zip(asked) {
            match answer.wait()?.flatten() {
                Ok(way) => _ = lock(&pair.0.ways).insert(id_of(pair.1), way),
                // One that has gone silent has its own deadline, and is asked again if it is back.
                Err(_) if pair.1.is_some_and(|to| to.is_silent()) => pairs.push(pair),
                Err(cause) => failed.push((pair, cause)),
            }
        }
    }
    failed.retain(|(pair, _)| is_present(pair));
    Ok(failed)
}

/// The seconds of a small and of a large message, or None within one host.
pub fn wire_seconds(from: &Device, to: &Device) -> Option<[f64; 2]> {
    let way = way_between(from.peer(), to.peer())?;
    // Coarse, so that noise does not make equal links look different to the planner.
    let coarse = |figure: f64| ((2.0 * figure.log2()).round() / 2.0).exp2();
    let small = coarse(way.round_trip.as_secs_f64() / 2.0);
    Some([small, PROBE_BYTES[1] as f64 / coarse(way.bytes_per_second)])
}

/// Tells the guests of a layout to start. Gives the meshes of this host's workers, and then the
/// coordinator's own.
pub fn start_workers(
    crew: u64,
    setup: &Setup,
    layout: &Layout,
    transport: Transport,
    replies: &ReplySink,
) -> impl Future<Output = Result<Vec<Mesh>>> + use<> {
    let (peers, descriptions) = (layout.peers(), layout.worker_names(&setup.model));
    let hosts = || layout.devices.iter().map(Device::peer).chain([None]);
    let (node, are_apart) = (peers[0].own_node.clone(), transport == Transport::Quic);
    for guest in &peers {
        let whereabouts = |(rank, host): (usize, Option<&Arc<Peer>>)| {
            if id_of(host) == guest.id {
                let (device, description) = (&layout.devices[rank], descriptions[rank].clone());
                let (adapter, choices) = (device.info().index, device.choices().to_vec());
                return Whereabouts::Here { adapter, choices, description };
            }
            match lock(&guest.ways).get(&id_of(host)) {
                Some(way) => {
                    Whereabouts::Dialled(host.map_or(node.id(), |host| host.node).0, way.address)
                }
                None => Whereabouts::Awaited,
            }
        };
        let (setup, places) = (setup.clone(), hosts().enumerate().map(whereabouts).collect());
        guest.start(Start { crew, setup, operands: layout.operands, places, are_apart }, replies);
    }
    let here = if are_apart { Place::Apart } else { Place::Here };
    let places: Vec<_> = hosts().map(|host| host.map_or(here, |_| Place::Awaited)).collect();
    async move { Ok(node.mesh(crew, &places).await?) }
}
