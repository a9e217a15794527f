//! All-gather: each member's shard is copied by every other member on its way round.

use bytes::Bytes;

use super::Ring;
use super::terms::{Operation, Terms};
use crate::{Result, Tag};

impl Ring {
    /// Gathers shards of any lengths, each into a buffer of its own.
    pub(super) async fn gather_apart(&self, tag: Tag, mine: Bytes) -> Result<Vec<Bytes>> {
        let (lengths, _) = self.announce(tag, Operation::AllGather, mine.len(), false).await?;
        let buffer = |shard| self.buffer(if shard == self.position { 0 } else { lengths[shard] });
        let mut shards = (0..self.size).map(buffer).collect::<Result<Vec<_>>>()?;

        self.relay(
            tag,
            &lengths,
            self.position,
            |part| mine.slice(part),
            |slice, payload| {
                payload.parts().for_each(|part| shards[slice.shard].extend_from_slice(part));
                payload
            },
        )
        .await?;
        let mut shards: Vec<Bytes> = shards.into_iter().map(Bytes::from).collect();
        shards[self.position] = mine;
        Ok(shards)
    }

    /// Passes each member's length and flag round. Returns the lengths, and whether any flag is up.
    pub(super) async fn announce(
        &self,
        tag: Tag,
        operation: Operation,
        length: usize,
        mut overflow: bool,
    ) -> Result<(Vec<usize>, bool)> {
        let mut lengths = vec![length; self.size];
        let mut terms = Terms { operation, overflow, lengths: vec![length] };
        // A ring of one still talks to itself, so that it notices a closed mesh.
        for hops in 1..self.size.max(2) {
            terms = self.exchange(tag, &terms).await?;
            lengths[self.before(self.position, hops)] = terms.lengths[0];
            overflow |= terms.overflow;
        }
        Ok((lengths, overflow))
    }
}
