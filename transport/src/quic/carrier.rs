//! A rank's established connections, and what it means when one of them ends.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{FusedFuture, FutureExt};
use quinn::{ConnectionError, VarInt};
use tokio::sync::watch;

use super::handshake::Peer;
use super::notice::Notice;
use super::pump::{self, Fault, Pump};
use crate::Error;
use crate::mesh::Carrier;
use crate::port::{Port, Route};

pub(crate) struct QuicCarrier {
    routes: HashMap<usize, Route>,
    shared: Arc<Shared>,
}

/// What the connections' tasks keep, also after the rank has left and until its data is delivered.
struct Shared {
    rank: usize,
    ports: Vec<Arc<Port>>,
    closed: watch::Sender<Option<Notice>>,
}

impl QuicCarrier {
    pub(super) fn start(rank: usize, peers: impl Iterator<Item = Peer>) -> Self {
        let own = Arc::<Port>::default();
        let mut routes = HashMap::from([(rank, Route { near: own.clone(), far: own })]);
        let mut pumps = Vec::new();
        for peer in peers {
            let (outbox, pump) = pump::channel();
            routes.insert(peer.rank, Route { near: Arc::default(), far: Arc::new(outbox) });
            pumps.push((peer, pump));
        }
        let shared = Arc::new(Shared {
            rank,
            ports: routes.values().map(|route| route.near.clone()).collect(),
            closed: watch::Sender::new(None),
        });
        for (peer, pump) in pumps {
            let port = routes[&peer.rank].near.clone();
            tokio::spawn(shared.clone().serve(peer, pump, port));
        }
        Self { routes, shared }
    }
}

impl Carrier for QuicCarrier {
    fn route(&self, peer: usize) -> Route {
        self.routes[&peer].clone()
    }

    fn close(&self, reason: &str) {
        self.shared.close(Notice { rank: self.shared.rank, reason: reason.to_owned() });
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, mut peer: Peer, pump: Pump, port: Arc<Port>) {
        let (rank, connection) = (peer.rank, peer.connection.clone());
        let mut closed = self.closed.subscribe();
        let mut heard = pin!(Notice::receive(&connection).fuse());
        let peer_must_be_told = tokio::select! {
            biased;
            Some(notice) = &mut heard => {
                self.close(notice);
                false
            }
            _ = closed.wait_for(Option::is_some) => true,
            outcome = pump.run(&mut peer, &port) => match ending(rank, outcome) {
                error @ Error::Protocol { .. } => {
                    self.close(Notice { rank: self.rank, reason: error.to_string() });
                    true
                }
                error => {
                    self.disconnect(&port, &error);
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
        // Closing discards unread data, so it falls to the side that has read the last word.
        connection.close(VarInt::default(), b"");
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
                self.ports.iter().for_each(|port| port.abort(&error));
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
        Err(Fault::Connection(cause)) => Error::Lost { peer, cause: cause.to_string() },
        Err(fault) => Error::Protocol { peer, cause: fault.to_string() },
    }
}
