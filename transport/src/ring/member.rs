//! One member's position in a ring, and its links to its two neighbours.

use super::header::CollectiveHeader;
use crate::backend::MeshHandle;
use crate::tag::TagScope;
use crate::{Error, Link, Result, Tag};

/// One member's handle on a ring, from [`Mesh::ring`](crate::Mesh::ring).
///
/// Every member calls the same collective with the same tag. Collectives with different tags may
/// run at once, and a tag may be used again once its collective has returned. Tags never collide
/// with those of a [`Link`], or of a ring with another list of members.
///
/// A collective that fails closes the mesh, because the other members would wait for ever. One
/// that is cancelled leaves them waiting, and its tag must not be used again.
#[derive(Clone, Debug)]
pub struct Ring {
    mesh: MeshHandle,
    pub(super) size: usize,
    pub(super) position: usize,
    pub(super) previous: Link,
    pub(super) next: Link,
}

impl Ring {
    pub(crate) fn new(mesh: MeshHandle, members: &[usize]) -> Self {
        let mut is_listed = vec![false; mesh.ranks];
        for &member in members {
            mesh.assert_has_rank(member);
            assert!(!is_listed[member], "rank {member} is twice in the ring {members:?}");
            is_listed[member] = true;
        }
        let Some(position) = members.iter().position(|&member| member == mesh.rank) else {
            panic!("rank {} is not in the ring {members:?}", mesh.rank);
        };
        let size = members.len();
        let scope = TagScope::of_ring(members);
        let previous = Link::new(mesh.clone(), members[(position + size - 1) % size], scope);
        let next = Link::new(mesh.clone(), members[(position + 1) % size], scope);
        Self { mesh, size, position, previous, next }
    }

    pub(super) fn close_on_error<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.mesh.backend.close(&error.to_string()))
    }

    /// The position `steps` before `position`, going round the ring.
    pub(super) fn before(&self, position: usize, steps: usize) -> usize {
        (position + self.size - steps) % self.size
    }

    /// Sends `ours` to the next member, and returns the header of the previous member. Fails unless
    /// both are for the same collective.
    pub(super) async fn exchange_headers(
        &self,
        tag: Tag,
        ours: &CollectiveHeader,
    ) -> Result<CollectiveHeader> {
        let ((), theirs) =
            tokio::try_join!(self.next.send(tag, ours.encode()), self.previous.recv(tag))?;
        match CollectiveHeader::decode(&theirs) {
            Some(theirs) if theirs.collective != ours.collective => {
                Err(self.mismatch(theirs.collective, ours.collective))
            }
            Some(theirs) if theirs.lengths.len() == ours.lengths.len() => Ok(theirs),
            _ => Err(self.protocol_error(format!("{tag:?} is in use by another collective"))),
        }
    }

    pub(super) fn mismatch(&self, theirs: impl ToString, ours: impl ToString) -> Error {
        let peer = self.previous.peer();
        Error::Mismatch { peer, theirs: theirs.to_string(), ours: ours.to_string() }
    }

    pub(super) fn protocol_error(&self, cause: String) -> Error {
        Error::Protocol { peer: self.previous.peer(), cause }
    }

    /// Reserves room for a shard. Its length came from a peer, so a failure to allocate is an error
    /// and does not abort the process.
    pub(super) fn allocate_shard(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut buffer = Vec::new();
        match buffer.try_reserve_exact(bytes) {
            Ok(()) => Ok(buffer),
            Err(_) => Err(self.protocol_error(format!("a shard of {bytes} bytes cannot be held"))),
        }
    }
}
