//! All-reduce in place: a reduce-scatter and an all-gather that hold nothing but slices in flight.

use std::ops::Range;
use std::sync::Mutex;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::header::Collective;
use super::member::Ring;
use super::reduce_scatter::{Reduced, add_to_partial_sum};
use crate::buffer::SliceBuffer;
use crate::{Dtype, Result, Tag, lock};

impl Ring {
    /// Sums `values` over all members. Every member gets the same bits and the same flag.
    ///
    /// The sum reuses the memory of `values` if nothing else refers to it.
    pub async fn all_reduce(&self, tag: Tag, dtype: Dtype, values: Bytes) -> Result<Reduced> {
        self.close_on_error(self.reduce_in_place(tag, dtype, values).await)
    }

    async fn reduce_in_place(&self, tag: Tag, dtype: Dtype, values: Bytes) -> Result<Reduced> {
        let collective = Collective::AllReduce(dtype);
        let shard_bytes = values.len().div_ceil(dtype.bytes() * self.size) * dtype.bytes();
        let starts: Vec<_> = (0..=self.size).map(|at| values.len().min(at * shard_bytes)).collect();
        let lengths: Vec<_> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let lengths = self.agree_on_lengths(tag, collective, dtype, lengths).await?;

        // The sending half of a relay reads the tensor while the receiving half writes it.
        let tensor = Mutex::new(BytesMut::from(values));
        let within = |shard: usize, part: &Range<usize>| {
            starts[shard] + part.start..starts[shard] + part.end
        };
        let copy =
            |shard, part| SliceBuffer::copy_of(&lock(&tensor)[within(shard, &part)]).freeze();
        let mut overflow = self.size == 1 && dtype.accumulate(&mut lock(&tensor), None);

        // The reduce-scatter leaves this member with the sum of its own shard.
        let first = self.before(self.position, 1);
        self.relay(
            tag,
            &lengths,
            first,
            |part| copy(first, part),
            |slice, mut partial| {
                let own = &mut lock(&tensor)[within(slice.shard, &slice.range)];
                if slice.shard != self.position {
                    return add_to_partial_sum(dtype, partial, own, &mut overflow);
                }
                // A chunk may end in the middle of a value, so the bytes are first copied to a block
                // that fits the L1 cache.
                let mut staged = [0; 8 << 10];
                for block in own.chunks_mut(staged.len()) {
                    partial.copy_to_slice(&mut staged[..block.len()]);
                    overflow |= dtype.accumulate(block, Some(&staged[..block.len()]));
                }
                partial
            },
        )
        .await?;

        // The all-gather brings it the sums of all the others.
        let (_, overflow) =
            self.gather_lengths(tag, collective, lengths[self.position], overflow).await?;
        self.relay(
            tag,
            &lengths,
            self.position,
            |part| copy(self.position, part),
            |slice, sum| {
                let mut own = &mut lock(&tensor)[within(slice.shard, &slice.range)];
                sum.chunks().for_each(|chunk| own.put_slice(chunk));
                sum
            },
        )
        .await?;
        Ok(Reduced { sum: std::mem::take(&mut *lock(&tensor)).freeze(), overflow })
    }
}
