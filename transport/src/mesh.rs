//! One rank's view of a job.

use std::fmt;
use std::sync::Arc;

use crate::backend::{MeshBackend, MeshHandle};
use crate::tag::TagScope;
use crate::throttle::Throttle;
use crate::{Link, Ring, memory};

/// One rank's links to its peers.
///
/// The rank leaves the job when the last clone of its mesh, links and rings is dropped. Its peers
/// still receive all that it sent, provided that its runtime goes on running, and then get
/// [`Error::Left`](crate::Error::Left).
#[derive(Clone)]
pub struct Mesh(MeshHandle);

impl Mesh {
    /// A mesh for each of `ranks` ranks in this process. Messages pass by reference.
    pub fn in_memory(ranks: usize) -> Vec<Mesh> {
        let backends = memory::backends(ranks).into_iter().enumerate();
        backends.map(|(rank, backend)| Self::new(rank, ranks, backend)).collect()
    }

    pub(crate) fn new(rank: usize, ranks: usize, backend: impl MeshBackend + 'static) -> Self {
        Self(MeshHandle { rank, ranks, backend: Arc::new(backend), throttle: None })
    }

    /// Makes the links and rings taken from the result share one rate limit, as if they left
    /// through one slow network card. This is meant for benchmarks.
    ///
    /// # Panics
    /// If the rate is not positive.
    #[must_use]
    pub fn throttled(self, bytes_per_second: f64) -> Mesh {
        let throttle = Some(Arc::new(Throttle::new(bytes_per_second)));
        Mesh(MeshHandle { throttle, ..self.0 })
    }

    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The link to `peer`. A rank's link to itself receives what it sends.
    ///
    /// # Panics
    /// If the job has no such rank.
    pub fn link(&self, peer: usize) -> Link {
        Link::new(self.0.clone(), peer, TagScope::POINT_TO_POINT)
    }

    /// The ring of `members`, which every one of them must list in the same order.
    ///
    /// # Panics
    /// Unless the members are distinct ranks of the job, with this one among them.
    pub fn ring(&self, members: &[usize]) -> Ring {
        Ring::new(self.0.clone(), members)
    }

    /// Stops the whole job: every pending and later operation, on every rank, fails with
    /// [`Error::Closed`](crate::Error::Closed) and this reason. Messages not yet received are lost.
    ///
    /// Closing a closed mesh does nothing, so the first reason stands.
    pub fn close(&self, reason: &str) {
        self.0.backend.close(reason);
    }

    /// How many bytes the ranks of this node have received from the network in this mesh. It grows
    /// while a long message arrives, and so tells a slow link from a dead one.
    pub fn received_bytes(&self) -> u64 {
        self.0.backend.received_bytes()
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
