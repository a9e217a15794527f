//! Ranks in one process, whose ports deliver straight into one another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::Error;
use crate::mesh::Carrier;
use crate::port::{Port, Route};

pub(crate) fn carriers(ranks: usize) -> Vec<MemoryCarrier> {
    let hub = Hub { ports: vec![HashMap::new(); ranks], left: vec![false; ranks], closed: None };
    let hub = Arc::new(Mutex::new(hub));
    (0..ranks).map(|rank| MemoryCarrier { rank, hub: hub.clone() }).collect()
}

pub(crate) struct MemoryCarrier {
    rank: usize,
    hub: Arc<Mutex<Hub>>,
}

/// Locked to make or end links, never to send.
struct Hub {
    /// `ports[peer][rank]` is the port through which `rank` talks to `peer`. Ports are made on
    /// first use: a ring of a thousand ranks needs two thousand, not a million.
    ports: Vec<HashMap<usize, Arc<Port>>>,
    left: Vec<bool>,
    closed: Option<Error>,
}

impl Hub {
    fn port(&mut self, rank: usize, peer: usize) -> Arc<Port> {
        let port = self.ports[peer].entry(rank).or_insert_with(|| {
            let port = Port::default();
            if let Some(error) = &self.closed {
                port.abort(error);
            } else if self.left[peer] {
                port.disconnect(&Error::Left { peer });
            }
            Arc::new(port)
        });
        port.clone()
    }
}

impl MemoryCarrier {
    fn hub(&self) -> MutexGuard<'_, Hub> {
        crate::lock(&self.hub)
    }
}

impl Carrier for MemoryCarrier {
    fn route(&self, peer: usize) -> Route {
        let mut hub = self.hub();
        Route { near: hub.port(self.rank, peer), far: hub.port(peer, self.rank) }
    }

    fn close(&self, reason: &str) {
        let mut hub = self.hub();
        if hub.closed.is_none() {
            let error = Error::Closed { rank: self.rank, reason: reason.to_owned() };
            hub.ports.iter().flat_map(HashMap::values).for_each(|port| port.abort(&error));
            hub.closed = Some(error);
        }
    }
}

impl Drop for MemoryCarrier {
    fn drop(&mut self) {
        let mut hub = self.hub();
        hub.left[self.rank] = true;
        if hub.closed.is_none() {
            let error = Error::Left { peer: self.rank };
            hub.ports[self.rank].values().for_each(|port| port.disconnect(&error));
        }
    }
}
