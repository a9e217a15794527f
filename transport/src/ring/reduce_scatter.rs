//! Reduce-scatter: each shard picks up an addend at every member on the way to its owner.

use bytes::Bytes;

use super::header::{Collective, CollectiveHeader};
use super::member::Ring;
use crate::{Dtype, Error, Result, Tag};

/// The result of a reduction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reduced {
    /// The sums, which are all finite, in the dtype of the addends.
    pub sum: Bytes,
    /// Whether a value was clamped because it was out of range, infinite or NaN.
    pub overflow: bool,
}

impl Ring {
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
        self.close_on_error(self.reduce(tag, Collective::ReduceScatter(dtype), dtype, shards).await)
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
        let collective = Collective::ReduceScatterOthers(dtype);
        self.close_on_error(self.reduce(tag, collective, dtype, shards).await)
    }

    async fn reduce(
        &self,
        tag: Tag,
        collective: Collective,
        dtype: Dtype,
        shards: Vec<Bytes>,
    ) -> Result<Reduced> {
        let owners_add = collective != Collective::ReduceScatterOthers(dtype);
        let lengths = self
            .agree_on_lengths(tag, collective, dtype, shards.iter().map(Bytes::len).collect())
            .await?;
        let mut sum = self.allocate_shard(lengths[self.position])?;
        let mut overflow = false;

        if self.size == 1 {
            sum.extend_from_slice(&shards[0]);
            overflow = dtype.clamp(&mut sum);
        }
        let first = self.before(self.position, 1);
        self.relay(
            tag,
            &lengths,
            first,
            |part| shards[first].slice(part),
            |slice, partial| {
                let addend = || &shards[slice.shard][slice.range.clone()];
                if slice.shard != self.position {
                    let mut forwarded = partial.copy();
                    overflow |= dtype.accumulate(&mut forwarded, addend());
                    return forwarded.freeze().into();
                }
                partial.chunks().for_each(|chunk| sum.extend_from_slice(chunk));
                let arrived = &mut sum[slice.range.clone()];
                overflow |= match owners_add {
                    true => dtype.accumulate(arrived, addend()),
                    // In a ring of two, no member has checked these values yet.
                    false => dtype.clamp(arrived),
                };
                partial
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
        collective: Collective,
        dtype: Dtype,
        lengths: Vec<usize>,
    ) -> Result<Vec<usize>> {
        self.check_lengths(dtype, &lengths)?;
        let mut ours = CollectiveHeader { collective, overflow: false, lengths };
        let mut theirs = self.exchange_headers(tag, &ours).await?;
        if collective == Collective::ReduceScatterOthers(dtype) {
            // Neither of the two members knows the length of its own shard, but each knows the
            // other's.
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
