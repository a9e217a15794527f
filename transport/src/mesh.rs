//! One rank's view of a job.

use std::fmt;
use std::sync::Arc;

use crate::port::Route;
use crate::tag::Scope;
use crate::throttle::Throttle;
use crate::{Link, Result, Ring, memory, quic};

/// What carries one rank's messages. Dropping it leaves the job, after delivering what was sent.
pub(crate) trait Carrier: Send + Sync {
    fn route(&self, peer: usize) -> Route;
    /// Aborts every port of every rank. The first reason wins.
    fn close(&self, reason: &str);
    fn received_bytes(&self) -> u64 {
        0
    }
}

/// One rank's links to its peers.
///
/// The rank leaves the job when the last clone of its mesh, links and rings is dropped. Its peers
/// still receive all that it sent, provided that its runtime goes on running, and then get
/// [`Error::Left`](crate::Error::Left).
#[derive(Clone)]
pub struct Mesh {
    rank: usize,
    ranks: usize,
    carrier: Arc<dyn Carrier>,
    throttle: Option<Arc<Throttle>>,
}

impl Mesh {
    /// A mesh for each of `ranks` ranks in this process. Messages pass by reference.
    pub fn in_memory(ranks: usize) -> Vec<Mesh> {
        let mesh = |(rank, carrier)| Self::new(rank, ranks, carrier);
        memory::carriers(ranks).into_iter().enumerate().map(mesh).collect()
    }

    /// A mesh for each of `ranks` ranks, each with its own [`Node`](crate::Node) on 127.0.0.1.
    ///
    /// The ranks authenticate one another with a secret made for this job alone. The
    /// connections run on the calling tokio runtime.
    pub async fn quic_loopback(ranks: usize) -> Result<Vec<Mesh>> {
        quic::loopback(ranks).await
    }

    pub(crate) fn new(rank: usize, ranks: usize, carrier: impl Carrier + 'static) -> Self {
        Self { rank, ranks, carrier: Arc::new(carrier), throttle: None }
    }

    /// Makes the links and rings taken from the result share one rate limit, as if they left
    /// through one slow network card. For benchmarks.
    ///
    /// # Panics
    /// If the rate is not positive.
    #[must_use]
    pub fn throttled(self, bytes_per_second: f64) -> Mesh {
        Mesh { throttle: Some(Arc::new(Throttle::new(bytes_per_second))), ..self }
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The link to `peer`. A rank's link to itself receives what it sends.
    ///
    /// # Panics
    /// If the job has no such rank.
    pub fn link(&self, peer: usize) -> Link {
        self.scoped_link(peer, Scope::POINT_TO_POINT)
    }

    /// The ring of `members`, which every one of them must list in the same order.
    ///
    /// # Panics
    /// Unless the members are distinct ranks of the job, with this one among them.
    pub fn ring(&self, members: &[usize]) -> Ring {
        let mut listed = vec![false; self.ranks];
        for &member in members {
            assert!(member < self.ranks, "no rank {member} in a job of {}", self.ranks);
            assert!(!listed[member], "rank {member} is twice in the ring {members:?}");
            listed[member] = true;
        }
        Ring::new(self.clone(), members)
    }

    /// Stops the whole job: every pending and later operation, on every rank, fails with
    /// [`Error::Closed`](crate::Error::Closed) and this reason. Messages not yet received are lost.
    ///
    /// Closing a closed mesh does nothing, so the first reason stands.
    pub fn close(&self, reason: &str) {
        self.carrier.close(reason);
    }

    /// What the ranks of this node have had from the network in this mesh: a sign of life during a
    /// long message.
    pub fn received_bytes(&self) -> u64 {
        self.carrier.received_bytes()
    }

    pub(crate) fn scoped_link(&self, peer: usize, scope: Scope) -> Link {
        assert!(peer < self.ranks, "no rank {peer} in a job of {}", self.ranks);
        Link::new(self.clone(), peer, scope, self.carrier.route(peer))
    }

    pub(crate) fn throttle(&self) -> Option<&Throttle> {
        self.throttle.as_deref()
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mesh(rank {} of {})", self.rank, self.ranks)
    }
}
