//! All-reduce in place: a reduce-scatter and an all-gather that add to the tensor straight from the
//! packets that arrive, and send from where it lies.

use std::sync::Mutex;

use bytes::{Buf, Bytes, BytesMut};

use super::header::Collective;
use super::lending::LendingTensor;
use super::member::Ring;
use super::reduce_scatter::Reduced;
use crate::message::ChunkedMessage;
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
        let own_length = lengths[self.position];

        let mut values = BytesMut::from(values);
        let mut overflow = self.size == 1 && dtype.clamp(&mut values);
        let mut tensor = LendingTensor::new(values, &lengths);

        // The reduce-scatter leaves this member with the sum of its own shard.
        let add = |own: &mut [u8], partial| overflow |= dtype.accumulate(own, partial);
        self.relay_in_place(tag, &lengths, self.before(self.position, 1), &mut tensor, add).await?;
        // A member passes on headers only after it has received all slices.
        let (_, overflow) = self.gather_lengths(tag, collective, own_length, overflow).await?;
        tensor.reclaim().await;

        // The all-gather brings it the sums of all the others.
        let replace = |own: &mut [u8], mut sum: ChunkedMessage| sum.copy_to_slice(own);
        self.relay_in_place(tag, &lengths, self.position, &mut tensor, replace).await?;
        if tensor.lends() {
            self.gather_lengths(tag, collective, own_length, overflow).await?;
            tensor.reclaim().await;
        }
        Ok(Reduced { sum: tensor.into_whole(), overflow })
    }

    /// A [relay](Self::relay) that lets `merge` take each slice that arrives into its place in
    /// `tensor`, and sends the result on from there.
    async fn relay_in_place(
        &self,
        tag: Tag,
        lengths: &[usize],
        first: usize,
        tensor: &mut LendingTensor,
        mut merge: impl FnMut(&mut [u8], ChunkedMessage),
    ) -> Result<()> {
        // The sending half of a relay reads the tensor while the receiving half writes it.
        let tensor = Mutex::new(tensor);
        let last = (first + 1) % self.size;
        self.relay(
            tag,
            lengths,
            first,
            |range| lock(&tensor).lend(first, &range),
            |slice, payload| {
                let mut tensor = lock(&tensor);
                merge(tensor.slice_mut(slice.shard, &slice.range), payload);
                match slice.shard == last {
                    true => ChunkedMessage::default(),
                    false => tensor.lend(slice.shard, &slice.range).into(),
                }
            },
        )
        .await
    }
}
