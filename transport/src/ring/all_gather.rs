//! All-gather: each member's shard is copied by every other member on its way round.

use bytes::Bytes;

use super::header::{Collective, CollectiveHeader};
use super::member::Ring;
use crate::{Result, Tag};

impl Ring {
    /// Gives every member the bytes of all members, in ring order. Their lengths may differ.
    pub async fn all_gather(&self, tag: Tag, mine: Bytes) -> Result<Vec<Bytes>> {
        self.close_on_error(self.gather(tag, mine).await)
    }

    async fn gather(&self, tag: Tag, mine: Bytes) -> Result<Vec<Bytes>> {
        let (lengths, _) =
            self.gather_lengths(tag, Collective::AllGather, mine.len(), false).await?;
        let buffer =
            |shard| self.allocate_shard(if shard == self.position { 0 } else { lengths[shard] });
        let mut shards = (0..self.size).map(buffer).collect::<Result<Vec<_>>>()?;

        self.relay(
            tag,
            &lengths,
            self.position,
            |part| mine.slice(part),
            |slice, payload| {
                payload.chunks().for_each(|chunk| shards[slice.shard].extend_from_slice(chunk));
                payload
            },
        )
        .await?;
        let mut shards: Vec<Bytes> = shards.into_iter().map(Bytes::from).collect();
        shards[self.position] = mine;
        Ok(shards)
    }

    /// Passes each member's shard length and overflow flag round the ring. Returns all lengths, and
    /// whether any member has seen an overflow.
    pub(super) async fn gather_lengths(
        &self,
        tag: Tag,
        collective: Collective,
        length: usize,
        mut overflow: bool,
    ) -> Result<(Vec<usize>, bool)> {
        let mut lengths = vec![length; self.size];
        let mut header = CollectiveHeader { collective, overflow, lengths: vec![length] };
        // A ring of one still talks to itself, so that it notices a closed mesh.
        for hops in 1..self.size.max(2) {
            header = self.exchange_headers(tag, &header).await?;
            lengths[self.before(self.position, hops)] = header.lengths[0];
            overflow |= header.overflow;
        }
        Ok((lengths, overflow))
    }
}
