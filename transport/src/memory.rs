//! The backend for ranks in one process, whose link ends deliver straight into one another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::backend::MeshBackend;
use crate::link_end::{Duplex, LinkEnd};
use crate::{Error, lock};

/// Makes a backend for each rank of a new mesh.
pub(crate) fn backends(ranks: usize) -> Vec<MemoryBackend> {
    let mesh = Arc::new(Mutex::new(MemoryMesh {
        ends: vec![HashMap::new(); ranks],
        has_left: vec![false; ranks],
        closed: None,
    }));
    (0..ranks).map(|rank| MemoryBackend { rank, mesh: mesh.clone() }).collect()
}

pub(crate) struct MemoryBackend {
    rank: usize,
    mesh: Arc<Mutex<MemoryMesh>>,
}

/// The state that all ranks share. It is locked to make or end links, and never to send.
struct MemoryMesh {
    /// `ends[peer][rank]` is the end that `rank` has of its link to `peer`. Ends are made on first
    /// use, because a ring of a thousand ranks needs two thousand of them and not a million.
    ends: Vec<HashMap<usize, Arc<LinkEnd>>>,
    has_left: Vec<bool>,
    closed: Option<Error>,
}

impl MemoryMesh {
    fn end(&mut self, rank: usize, peer: usize) -> Arc<LinkEnd> {
        let end = self.ends[peer].entry(rank).or_insert_with(|| {
            let end = LinkEnd::default();
            if let Some(error) = &self.closed {
                end.abort(error);
            } else if self.has_left[peer] {
                end.disconnect(&Error::Left { peer });
            }
            Arc::new(end)
        });
        end.clone()
    }
}

impl MeshBackend for MemoryBackend {
    fn duplex(&self, peer: usize) -> Duplex {
        let mut mesh = lock(&self.mesh);
        Duplex { local: mesh.end(self.rank, peer), remote: mesh.end(peer, self.rank) }
    }

    fn close(&self, reason: &str) {
        let mut mesh = lock(&self.mesh);
        if mesh.closed.is_none() {
            let error = Error::Closed { rank: self.rank, reason: reason.to_owned() };
            for end in mesh.ends.iter().flat_map(HashMap::values) {
                end.abort(&error);
            }
            mesh.closed = Some(error);
        }
    }
}

impl Drop for MemoryBackend {
    fn drop(&mut self) {
        let mut mesh = lock(&self.mesh);
        mesh.has_left[self.rank] = true;
        if mesh.closed.is_none() {
            for end in mesh.ends[self.rank].values() {
                end.disconnect(&Error::Left { peer: self.rank });
            }
        }
    }
}
