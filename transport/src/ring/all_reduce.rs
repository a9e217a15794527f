//! All-reduce in place: a reduce-scatter and an all-gather that hold nothing but slices in flight.

use std::ops::Range;
use std::sync::Mutex;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::reduce::add_on_the_way;
use super::terms::Operation;
use super::{Reduced, Ring};
use crate::buffer::Buffer;
use crate::{Dtype, Result, Tag, lock};

impl Ring {
    pub(super) async fn reduce_in_place(
        &self,
        tag: Tag,
        dtype: Dtype,
        values: Bytes,
    ) -> Result<Reduced> {
        let operation = Operation::AllReduce(dtype);
        let shard_bytes = values.len().div_ceil(dtype.bytes() * self.size) * dtype.bytes();
        let starts: Vec<_> = (0..=self.size).map(|at| values.len().min(at * shard_bytes)).collect();
        let lengths: Vec<_> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let lengths = self.agree_on_lengths(tag, operation, dtype, lengths).await?;

        // The sending and the receiving half take turns at it.
        let tensor = Mutex::new(BytesMut::from(values));
        let within = |shard: usize, part: &Range<usize>| {
            starts[shard] + part.start..starts[shard] + part.end
        };
        let copy = |shard, part| Buffer::copy_of(&lock(&tensor)[within(shard, &part)]).freeze();
        let mut overflow = self.size == 1 && dtype.accumulate(&mut lock(&tensor), None);

        let first = self.before(self.position, 1);
        self.relay(
            tag,
            &lengths,
            first,
            |part| copy(first, part),
            |slice, mut partial| {
                let own = &mut lock(&tensor)[within(slice.shard, &slice.range)];
                if slice.shard != self.position {
                    return add_on_the_way(dtype, partial, own, &mut overflow);
                }
                // Packets end anywhere, so whole values are staged in a block that fits the L1 cache.
                let mut staged = [0; 8 << 10];
                for block in own.chunks_mut(staged.len()) {
                    partial.copy_to_slice(&mut staged[..block.len()]);
                    overflow |= dtype.accumulate(block, Some(&staged[..block.len()]));
                }
                partial
            },
        )
        .await?;

        let (_, overflow) = self.announce(tag, operation, lengths[self.position], overflow).await?;
        self.relay(
            tag,
            &lengths,
            self.position,
            |part| copy(self.position, part),
            |slice, sum| {
                let mut own = &mut lock(&tensor)[within(slice.shard, &slice.range)];
                sum.parts().for_each(|part| own.put_slice(part));
                sum
            },
        )
        .await?;
        Ok(Reduced { sum: std::mem::take(&mut *lock(&tensor)).freeze(), overflow })
    }
}
