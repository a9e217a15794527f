//! Reduce-scatter: each shard picks up an addend at every member on the way to its owner.

use bytes::Bytes;

use super::terms::{Operation, Terms};
use super::{Reduced, Ring};
use crate::message::Message;
use crate::{Dtype, Error, Result, Tag};

impl Ring {
    pub(super) async fn reduce(
        &self,
        tag: Tag,
        operation: Operation,
        dtype: Dtype,
        shards: Vec<Bytes>,
    ) -> Result<Reduced> {
        let owners_add = operation != Operation::ReduceScatterOthers(dtype);
        let lengths = self
            .agree_on_lengths(tag, operation, dtype, shards.iter().map(Bytes::len).collect())
            .await?;
        let mut sum = self.buffer(lengths[self.position])?;
        let mut overflow = false;

        if self.size == 1 {
            sum.extend_from_slice(&shards[0]);
            overflow = dtype.accumulate(&mut sum, None);
        }
        let first = self.before(self.position, 1);
        self.relay(
            tag,
            &lengths,
            first,
            |part| shards[first].slice(part),
            |slice, partial| {
                let addend = || &shards[slice.shard][slice.range.clone()];
                if slice.shard == self.position {
                    partial.parts().for_each(|part| sum.extend_from_slice(part));
                    // Run even with nothing to add: in a ring of two, nobody has checked these values.
                    overflow |=
                        dtype.accumulate(&mut sum[slice.range.clone()], owners_add.then(addend));
                    partial
                } else {
                    add_on_the_way(dtype, partial, addend(), &mut overflow)
                }
            },
        )
        .await?;
        Ok(Reduced { sum: sum.into(), overflow })
    }

    fn check_lengths(&self, dtype: Dtype, lengths: &[usize]) -> Result<()> {
        let problem = if lengths.len() != self.size {
            format!("{} shards for a ring of {}", lengths.len(), self.size)
        } else if let Some(i) = lengths.iter().position(|n| !n.is_multiple_of(dtype.bytes())) {
            format!("shard {i} has {} bytes, which are not whole {dtype} values", lengths[i])
        } else {
            return Ok(());
        };
        Err(Error::InvalidInput(problem))
    }

    /// Compares lengths with the previous member. That is enough: no member passes on a slice
    /// before its own check, so a slice that arrives was agreed on by all who added to it.
    pub(super) async fn agree_on_lengths(
        &self,
        tag: Tag,
        operation: Operation,
        dtype: Dtype,
        lengths: Vec<usize>,
    ) -> Result<Vec<usize>> {
        self.check_lengths(dtype, &lengths)?;
        let mut ours = Terms { operation, overflow: false, lengths };
        let mut theirs = self.exchange(tag, &ours).await?;
        if operation == Operation::ReduceScatterOthers(dtype) {
            // Neither of us knows the length of our own shard, but each knows the other's.
            let previous = self.before(self.position, 1);
            ours.lengths[self.position] = theirs.lengths[self.position];
            theirs.lengths[previous] = ours.lengths[previous];
        }
        match (0..self.size).find(|&shard| theirs.lengths[shard] != ours.lengths[shard]) {
            None => Ok(ours.lengths),
            Some(shard) => Err(self.mismatch(
                format!("{} bytes for shard {shard}", theirs.lengths[shard]),
                ours.lengths[shard],
            )),
        }
    }
}

/// What a member that is not its owner passes on.
pub(super) fn add_on_the_way(
    dtype: Dtype,
    partial: Message,
    addend: &[u8],
    overflow: &mut bool,
) -> Message {
    let mut sum = partial.copy();
    *overflow |= dtype.accumulate(&mut sum, Some(addend));
    sum.freeze().into()
}
