//! Collectives over a ring of ranks.

mod all_reduce;
mod gather;
mod reduce;
mod relay;
mod terms;

use bytes::Bytes;

use self::terms::{Operation, Terms};
use crate::tag::Scope;
use crate::{Dtype, Error, Link, Mesh, Result, Tag};

/// The result of a reduction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reduced {
    /// Finite values, in the dtype of the addends.
    pub sum: Bytes,
    /// Whether a value was clamped because it was out of range, infinite or NaN.
    pub overflow: bool,
}

/// One member's handle on a ring, from [`Mesh::ring`].
///
/// Every member calls the same collective with the same tag. Collectives with different tags may
/// run at once, and a tag may be used again once its collective has returned. Tags never collide
/// with those of a [`Link`], or of a ring with another list of members.
///
/// A collective that fails closes the mesh, because the other members would wait for ever. One
/// that is cancelled leaves them waiting, and its tag must not be used again.
#[derive(Clone, Debug)]
pub struct Ring {
    mesh: Mesh,
    size: usize,
    position: usize,
    previous: Link,
    next: Link,
}

impl Ring {
    pub(crate) fn new(mesh: Mesh, members: &[usize]) -> Self {
        let Some(position) = members.iter().position(|&member| member == mesh.rank()) else {
            panic!("rank {} is not in the ring {members:?}", mesh.rank());
        };
        let (size, scope) = (members.len(), Scope::of_ring(members));
        let previous = mesh.scoped_link(members[(position + size - 1) % size], scope);
        let next = mesh.scoped_link(members[(position + 1) % size], scope);
        Self { mesh, size, position, previous, next }
    }

    /// Sums `shards[i]` over all members and gives the result to member `i`.
    ///
    /// Shards may be unequal or empty. Each is summed in ring order, from the member after its
    /// owner to its owner, so the bits repeat. The overflow flag is raised only on the member
    /// that clamped a value, which need not be that value's owner.
    pub async fn reduce_scatter(
        &self,
        tag: Tag,
        dtype: Dtype,
        shards: Vec<Bytes>,
    ) -> Result<Reduced> {
        self.close_on_error(self.reduce(tag, Operation::ReduceScatter(dtype), dtype, shards).await)
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), but leaves out each owner's own addend, so
    /// that the owner can add it at full precision.
    ///
    /// This member's own entry of `shards` is ignored, and the sum has the length that the others
    /// gave it. In a ring of one the sum is empty.
    pub async fn reduce_scatter_others(
        &self,
        tag: Tag,
        dtype: Dtype,
        mut shards: Vec<Bytes>,
    ) -> Result<Reduced> {
        if let Some(own) = shards.get_mut(self.position) {
            own.clear();
        }
        let operation = Operation::ReduceScatterOthers(dtype);
        self.close_on_error(self.reduce(tag, operation, dtype, shards).await)
    }

    /// Gives every member the bytes of all members, in ring order. Their lengths may differ.
    pub async fn all_gather(&self, tag: Tag, mine: Bytes) -> Result<Vec<Bytes>> {
        self.close_on_error(self.gather_apart(tag, mine).await)
    }

    /// Sums `values` over all members. Every member gets the same bits and the same flag.
    ///
    /// The sum reuses the memory of `values` if nothing else refers to it.
    pub async fn all_reduce(&self, tag: Tag, dtype: Dtype, values: Bytes) -> Result<Reduced> {
        self.close_on_error(self.reduce_in_place(tag, dtype, values).await)
    }

    fn close_on_error<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.mesh.close(&error.to_string()))
    }

    /// The position `steps` before `position`, going round the ring.
    fn before(&self, position: usize, steps: usize) -> usize {
        (position + self.size - steps) % self.size
    }

    /// Sends `ours` on, and returns the previous member's terms if they are of the same kind.
    async fn exchange(&self, tag: Tag, ours: &Terms) -> Result<Terms> {
        let ((), theirs) =
            tokio::try_join!(self.next.send(tag, ours.encode()), self.previous.recv(tag))?;
        match Terms::decode(&theirs) {
            Some(theirs) if theirs.operation != ours.operation => {
                Err(self.mismatch(theirs.operation, ours.operation))
            }
            Some(theirs) if theirs.lengths.len() == ours.lengths.len() => Ok(theirs),
            _ => Err(self.violation(format!("{tag:?} is in use by another collective"))),
        }
    }

    fn mismatch(&self, theirs: impl ToString, ours: impl ToString) -> Error {
        let (theirs, ours) = (theirs.to_string(), ours.to_string());
        Error::Mismatch { peer: self.previous.peer(), theirs, ours }
    }

    fn violation(&self, cause: String) -> Error {
        Error::Protocol { peer: self.previous.peer(), cause }
    }

    /// Reserves room for a length that came from a peer, which must not be able to abort us.
    fn buffer(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut buffer = Vec::new();
        match buffer.try_reserve_exact(bytes) {
            Ok(()) => Ok(buffer),
            Err(_) => Err(self.violation(format!("a shard of {bytes} bytes cannot be held"))),
        }
    }
}
