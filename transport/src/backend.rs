//! What a rank's mesh, links and rings have in common: the backend that carries their messages.

use std::fmt;
use std::sync::Arc;

use crate::link_end::Duplex;
use crate::throttle::Throttle;

/// Carries one rank's messages, in memory or over QUIC. When it is dropped, the rank leaves the job,
/// and its peers still get what it has sent.
pub(crate) trait MeshBackend: Send + Sync {
    fn duplex(&self, peer: usize) -> Duplex;

    /// Aborts every link of every rank. If several ranks do so, the first reason is kept.
    fn close(&self, reason: &str);

    fn received_bytes(&self) -> u64 {
        0
    }
}

/// A rank's membership of a mesh. The rank stays in the job for as long as any clone lives.
#[derive(Clone)]
pub(crate) struct MeshHandle {
    pub rank: usize,
    pub ranks: usize,
    pub backend: Arc<dyn MeshBackend>,
    pub throttle: Option<Arc<Throttle>>,
}

impl MeshHandle {
    pub fn assert_has_rank(&self, rank: usize) {
        assert!(rank < self.ranks, "no rank {rank} in a job of {}", self.ranks);
    }
}

impl fmt::Debug for MeshHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mesh(rank {} of {})", self.rank, self.ranks)
    }
}
