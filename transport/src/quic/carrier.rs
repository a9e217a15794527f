//! The established connections of one node's ranks, and what it means when one of them ends.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{FusedFuture, FutureExt};
use quinn::{ConnectionError, VarInt};
use tokio::sync::watch;

use super::handshake::Line;
use super::notice::Notice;
use super::pump::{self, Fault, Pump};
use super::silence::{self, Gauge};
use crate::Error;
use crate::mesh::Carrier;
use crate::port::{Port, Route};

/// The connection from rank `own` to another.
pub(super) struct Peer {
    pub own: usize,
    pub rank: usize,
    pub line: Line,
    pub silence: Gauge,
}

pub(super) struct QuicCarrier {
    rank: usize,
    routes: HashMap<usize, Route>,
    /// The ports through which the ranks beside this one talk to it.
    neighbours: Vec<Arc<Port>>,
    shared: Arc<Shared>,
}

/// What the connections' tasks keep, also after the ranks have left and until their data is delivered.
struct Shared {
    /// By their own rank and their peer's.
    ports: HashMap<(usize, usize), Arc<Port>>,
    closed: watch::Sender<Option<Notice>>,
    silence_limit: Gauge,
    received_bytes: AtomicU64,
}

/// A carrier for each of `ranks`. Two of them that are not `peers` deliver straight to each other.
pub(super) fn start(ranks: &[usize], peers: Vec<Peer>, silence_limit: &Gauge) -> Vec<QuicCarrier> {
    let here = ranks.iter().flat_map(|&own| ranks.iter().map(move |&other| (own, other)));
    let pairs = here.chain(peers.iter().map(|peer| (peer.own, peer.rank)));
    let shared = Arc::new(Shared {
        ports: pairs.map(|pair| (pair, Arc::default())).collect(),
        closed: watch::Sender::new(None),
        silence_limit: silence_limit.clone(),
        received_bytes: AtomicU64::new(0),
    });
    let mut outboxes = HashMap::new();
    for peer in peers {
        let (outbox, pump) = pump::channel();
        outboxes.insert((peer.own, peer.rank), outbox);
        tokio::spawn(shared.clone().serve(peer, pump));
    }
    let carrier = |&rank: &usize| {
        let (mut routes, mut neighbours) = (HashMap::new(), Vec::new());
        for (&(_, peer), near) in shared.ports.iter().filter(|((own, _), _)| *own == rank) {
            let route = match outboxes.remove(&(rank, peer)) {
                Some(outbox) => Route { near: near.clone(), far: Arc::new(outbox) },
                None => {
                    let far = shared.ports[&(peer, rank)].clone();
                    neighbours.push(far.clone());
                    Route { near: near.clone(), far }
                }
            };
            routes.insert(peer, route);
        }
        QuicCarrier { rank, routes, neighbours, shared: shared.clone() }
    };
    ranks.iter().map(carrier).collect()
}

impl Carrier for QuicCarrier {
    fn route(&self, peer: usize) -> Route {
        self.routes[&peer].clone()
    }

    fn close(&self, reason: &str) {
        self.shared.close(Notice { rank: self.rank, reason: reason.to_owned() });
    }

    fn received_bytes(&self) -> u64 {
        self.shared.received_bytes.load(Ordering::Relaxed)
    }
}

impl Drop for QuicCarrier {
    fn drop(&mut self) {
        let left = Error::Left { peer: self.rank };
        self.neighbours.iter().for_each(|port| self.shared.disconnect(port, &left));
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, mut peer: Peer, pump: Pump) {
        let (connection, silence) = (peer.line.connection.clone(), peer.silence.clone());
        let (port, rank) = (&self.ports[&(peer.own, peer.rank)], peer.rank);
        tokio::select! {
            () = self.converse(&mut peer, pump, port) => {}
            () = silence::watch(&connection, &silence, &self.silence_limit) => {
                let cause = format!("it has been silent for {} s", silence.get().as_secs());
                self.disconnect(port, &Error::Lost { peer: rank, cause, was_reset: false });
            }
        }
        // Closing discards unread data, so it falls to the side that has read the last word.
        connection.close(VarInt::default(), b"");
    }

    async fn converse(&self, peer: &mut Peer, pump: Pump, port: &Port) {
        let (own, rank, connection) = (peer.own, peer.rank, peer.line.connection.clone());
        let mut closed = self.closed.subscribe();
        let mut heard = pin!(Notice::receive(&connection).fuse());
        let peer_must_be_told = tokio::select! {
            biased;
            Some(notice) = &mut heard => {
                self.close(notice);
                false
            }
            _ = closed.wait_for(Option::is_some) => true,
            outcome = pump.run(&mut peer.line, port, &self.received_bytes) => match ending(rank, outcome) {
                error @ Error::Protocol { .. } => {
                    self.close(Notice { rank: own, reason: error.to_string() });
                    true
                }
                error => {
                    self.disconnect(port, &error);
                    false
                }
            },
        };
        // Every rank passes the news on, so none is seen to leave before the reason is known.
        let notice = closed.borrow().clone().filter(|_| peer_must_be_told);
        if let Some(notice) = notice
            && !heard.is_terminated()
        {
            notice.send(&connection).await;
            // The peer knows once it hangs up, or once its own notice crosses ours.
            heard.await;
        }
    }

    fn disconnect(&self, port: &Port, error: &Error) {
        // The borrow is held throughout, so that this cannot replace the reason of a close.
        let closed = self.closed.borrow();
        if closed.is_none() {
            port.disconnect(error);
        }
    }

    fn close(&self, notice: Notice) {
        self.closed.send_if_modified(|closed| {
            let first = closed.is_none();
            if first {
                let error = Error::Closed { rank: notice.rank, reason: notice.reason.clone() };
                self.ports.values().for_each(|port| port.abort(&error));
                *closed = Some(notice);
            }
            first
        });
    }
}

fn ending(peer: usize, outcome: Result<(), Fault>) -> Error {
    match outcome {
        Ok(()) | Err(Fault::Connection(ConnectionError::ApplicationClosed(_))) => {
            Error::Left { peer }
        }
        Err(Fault::Connection(cause)) => Error::Lost {
            peer,
            cause: cause.to_string(),
            was_reset: cause == ConnectionError::Reset,
        },
        Err(fault) => Error::Protocol { peer, cause: fault.to_string() },
    }
}
