//! The routes between hosts, which are found and measured before any weights move.

use std::sync::Arc;

use super::device::Device;
use super::message::{Question, Route};
use super::peer::{Answered, COORDINATOR_ID, Peer, PendingAnswer};
use crate::error::{Error, Result};
use crate::profile::TransferTimes;
use crate::threads::lock;

/// One host's attempt to reach another.
#[derive(Clone, Copy)]
struct Dial<'a> {
    from: &'a Arc<Peer>,
    /// None is the coordinator, which never dials.
    to: Option<&'a Arc<Peer>>,
}

struct FailedDial<'a> {
    dial: Dial<'a>,
    cause: Error,
}

impl Dial<'_> {
    fn ids(&self) -> [usize; 2] {
        [self.from.id, id_of(self.to)]
    }

    fn has_both_hosts(&self) -> bool {
        self.from.is_present() && self.to.is_none_or(|to| to.is_present())
    }

    fn ask(&self) -> PendingAnswer<Result<Route>> {
        let node = self.to.map_or(self.from.coordinator.node.id(), |to| to.node);
        let addresses = self.to.map_or(Vec::new(), |to| to.addresses.clone());
        self.from.ask(Question::FindRoute { node: node.0, addresses })
    }
}

fn id_of(host: Option<&Arc<Peer>>) -> usize {
    host.map_or(COORDINATOR_ID, |peer| peer.id)
}

/// The route of whichever of the two dials the other.
fn route_between(a: Option<&Arc<Peer>>, b: Option<&Arc<Peer>>) -> Option<Route> {
    let route = |from: Option<&Arc<Peer>>, to| lock(&from?.routes).get(&id_of(to)).copied();
    route(a, b).or_else(|| route(b, a))
}

/// Finds a route between every two hosts. Of two that have none, the one that came later is expelled.
pub(super) fn find_all(peers: &[Arc<Peer>]) -> Result<()> {
    let mut dials = Vec::new();
    for (at, later) in peers.iter().enumerate() {
        let earlier = [None].into_iter().chain(peers[..at].iter().map(Some));
        dials.extend(earlier.map(|earlier| Dial { from: later, to: earlier }));
    }
    dials.retain(|dial| route_between(Some(dial.from), dial.to).is_none());

    let first_failures = dial_all(dials)?;
    // A firewall or a NAT often stops only one direction, so the other is tried too.
    let mut reversed = Vec::new();
    for FailedDial { dial, cause } in &first_failures {
        match dial.to {
            Some(earlier) => reversed.push(Dial { from: earlier, to: Some(dial.from) }),
            None => dial
                .from
                .expel(cause.clone().within("it cannot exchange data with the coordinator")),
        }
    }
    for back in dial_all(reversed)? {
        let [earlier_id, later_id] = back.dial.ids();
        let forth = first_failures.iter().find(|forth| forth.dial.ids() == [later_id, earlier_id]);
        let forth = forth.expect("only a dial that failed is reversed");
        let earlier = back.dial.from;
        let later = forth.dial.from;
        if earlier.is_present() {
            later.expel(Error::input(format!(
                "{} and {} cannot reach each other: {}; and {}. Open the port on one of them, or \
                 put both on one network",
                later.name, earlier.name, forth.cause, back.cause
            )));
        }
    }
    Ok(())
}

/// Stores the routes that are found. Returns the dials that failed while both hosts were there.
fn dial_all(mut waiting: Vec<Dial>) -> Result<Vec<FailedDial>> {
    let mut failed = Vec::new();
    while !waiting.is_empty() {
        let round = take_round(&mut waiting);
        let answers: Vec<_> = round.iter().map(Dial::ask).collect();
        for (dial, answer) in round.into_iter().zip(answers) {
            match answer.wait()? {
                Answered::Received(Ok(route)) => {
                    _ = lock(&dial.from.routes).insert(id_of(dial.to), route)
                }
                // A host that has gone silent has its own deadline, and is dialled again meanwhile.
                _ if dial.to.is_some_and(|to| to.is_silent()) => waiting.push(dial),
                Answered::Received(Err(cause)) | Answered::Failed(cause) => {
                    failed.push(FailedDial { dial, cause });
                }
            }
        }
    }
    failed.retain(|failure| failure.dial.has_both_hosts());
    Ok(failed)
}

/// Takes dials that can be measured at once: a host in two of them would show half its bandwidth.
fn take_round<'a>(waiting: &mut Vec<Dial<'a>>) -> Vec<Dial<'a>> {
    let mut busy = Vec::new();
    let claims_hosts = |dial: &mut Dial| {
        let are_free = !dial.ids().iter().any(|id| busy.contains(id));
        if are_free {
            busy.extend(dial.ids());
        }
        are_free
    };
    waiting.extract_if(.., claims_hosts).filter(Dial::has_both_hosts).collect()
}

/// The times of a message between the hosts of two devices, or None if they are on one host.
pub fn wire_times(from: &Device, to: &Device) -> Option<TransferTimes> {
    let route = route_between(from.peer(), to.peer())?;
    // Rounded to a power of √2, so that noise does not make equal links look different to the planner.
    let coarse = |figure: f64| ((2.0 * figure.log2()).round() / 2.0).exp2();
    let delay_seconds = coarse(route.round_trip.as_secs_f64() / 2.0);
    Some(TransferTimes::from_rate(delay_seconds, coarse(route.bytes_per_second)))
}
