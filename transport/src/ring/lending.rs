//! A tensor that is sent from where it lies, while other parts of it are written.
//!
//! It is cut into the ring's slices. A slice that is sent is lent to the link, and comes back when the
//! link drops it: over QUIC, once the peer has acknowledged it.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use tokio::sync::oneshot;

use crate::buffer::{SLICE_BYTES, SliceBuffer};

/// A peer may hold back the acknowledgement of the last packet that it got for 25 ms. So a slice is
/// lent only if this much of its shard follows it, and is copied otherwise.
const TRAILING_BYTES: usize = 64 << 10;

pub(super) struct LendingTensor {
    lengths: Vec<usize>,
    /// The slices of each shard. One that is on loan is empty here.
    slices: Vec<Vec<BytesMut>>,
    loans: Vec<PendingReturn>,
}

struct PendingReturn {
    shard: usize,
    index: usize,
    slice: oneshot::Receiver<BytesMut>,
}

/// Gives its slice back when it is dropped.
struct Loan {
    slice: BytesMut,
    home: Option<oneshot::Sender<BytesMut>>,
}

impl LendingTensor {
    /// `whole` holds shards of these `lengths`, end to end.
    pub fn new(mut whole: BytesMut, lengths: &[usize]) -> Self {
        let mut cut = |&length: &usize| {
            let starts = (0..length).step_by(SLICE_BYTES);
            starts.map(|start| whole.split_to(SLICE_BYTES.min(length - start))).collect()
        };
        let slices = lengths.iter().map(&mut cut).collect();
        Self { lengths: lengths.to_vec(), slices, loans: Vec::new() }
    }

    /// Whether any shard is long enough to be lent from. It is the same for every member.
    pub fn lends(&self) -> bool {
        self.lengths.iter().any(|&length| length >= SLICE_BYTES + TRAILING_BYTES)
    }

    /// The slice at `range` of a shard. It must not be on loan.
    pub fn slice_mut(&mut self, shard: usize, range: &Range<usize>) -> &mut [u8] {
        let slice = &mut self.slices[shard][range.start / SLICE_BYTES];
        assert_eq!(slice.len(), range.len(), "a slice is whole, and not on loan");
        slice
    }

    /// That slice, to be sent. It must not be used again before [`reclaim`](Self::reclaim).
    pub fn lend(&mut self, shard: usize, range: &Range<usize>) -> Bytes {
        if range.end + TRAILING_BYTES > self.lengths[shard] {
            return SliceBuffer::copy_of(self.slice_mut(shard, range)).freeze();
        }
        let index = range.start / SLICE_BYTES;
        let (home, returned) = oneshot::channel();
        self.loans.push(PendingReturn { shard, index, slice: returned });
        let slice = std::mem::take(&mut self.slices[shard][index]);
        Bytes::from_owner(Loan { slice, home: Some(home) })
    }

    /// Waits for all loans. The next member must be known to have received them: a link keeps a message
    /// that nobody receives.
    pub async fn reclaim(&mut self) {
        for PendingReturn { shard, index, slice } in std::mem::take(&mut self.loans) {
            self.slices[shard][index] = slice.await.expect("a loan returns when it is dropped");
        }
    }

    /// The tensor in one piece again. Its slices are still neighbours, so nothing is copied.
    pub fn into_whole(self) -> Bytes {
        assert!(self.loans.is_empty(), "all slices have been reclaimed");
        let mut whole = BytesMut::new();
        self.slices.into_iter().flatten().for_each(|slice| whole.unsplit(slice));
        whole.freeze()
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.slice
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(home) = self.home.take() {
            _ = home.send(std::mem::take(&mut self.slice));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_slice_is_sent_from_its_place_and_awaited_unless_it_ends_its_shard() {
        let lengths = [SLICE_BYTES + TRAILING_BYTES, 0, 5];
        let whole = BytesMut::zeroed(lengths.iter().sum());
        let address = whole.as_ptr();
        let mut tensor = LendingTensor::new(whole, &lengths);
        let lent = tensor.lend(0, &(0..SLICE_BYTES));
        let _copied = tensor.lend(0, &(SLICE_BYTES..lengths[0]));
        assert_eq!(lent.as_ptr(), address);
        tensor.slice_mut(2, &(0..5)).fill(7);
        {
            let mut reclaim = std::pin::pin!(tensor.reclaim());
            assert!((&mut reclaim).now_or_never().is_none());
            drop(lent);
            assert!(reclaim.now_or_never().is_some());
        }
        let whole = tensor.into_whole();
        assert_eq!((whole.as_ptr(), &whole[lengths[0]..]), (address, &[7; 5][..]));
    }
}
