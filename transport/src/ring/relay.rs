//! The pipeline under every collective: each shard travels once round the ring, in slices.

use std::ops::Range;

use bytes::{Buf, Bytes};
use tokio::sync::mpsc;

use super::member::Ring;
use crate::buffer::SLICE_BYTES;
use crate::message::ChunkedMessage;
use crate::{Result, Tag};

/// How many slices of one shard travel together, so that one is summed while others move.
const BATCH_SLICES: usize = 4;

/// How many slices may wait in a member between being received and being sent on. With room for two
/// batches, a member stops receiving only when its own sending is a whole hop behind that of the
/// previous member. So the member that is furthest behind can always send, and there is no deadlock.
const QUEUE_SLICES: usize = 2 * BATCH_SLICES;

/// A part of a shard, as it crosses one link of the ring.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Slice {
    pub shard: usize,
    pub range: Range<usize>,
    /// How many links it has crossed before this one.
    hop: usize,
}

impl Ring {
    /// Sends shard `first`, whose bytes `source` gives, and forwards the shards that arrive.
    ///
    /// `visit` sees each slice that arrives, in order within its shard, and returns what to send
    /// on. Shard `first + 1` ends its round here, so nothing of it is sent on.
    pub(super) async fn relay(
        &self,
        tag: Tag,
        lengths: &[usize],
        first: usize,
        source: impl Fn(Range<usize>) -> Bytes,
        mut visit: impl FnMut(&Slice, ChunkedMessage) -> ChunkedMessage,
    ) -> Result<()> {
        let (forward, mut forwarded) = mpsc::channel(QUEUE_SLICES);
        let send = async {
            for slice in slice_order(lengths, first) {
                let payload = match slice.hop {
                    0 => source(slice.range),
                    _ => forwarded.recv().await.expect("the sender outlives both halves"),
                };
                self.next.send(tag, payload).await?;
            }
            Ok(())
        };
        let receive = async {
            for slice in slice_order(lengths, self.before(first, 1)) {
                let payload = self.previous.recv_chunks(tag).await?;
                if payload.remaining() != slice.range.len() {
                    return Err(self.protocol_error(format!(
                        "a slice of {} bytes instead of {}",
                        payload.remaining(),
                        slice.range.len()
                    )));
                }
                let payload = visit(&slice, payload);
                if slice.hop + 2 < self.size {
                    forward.send(payload.join()).await.expect("the receiver outlives both halves");
                }
            }
            Ok(())
        };
        tokio::try_join!(send, receive).map(|_| ())
    }
}

/// The slices that cross the link out of the member that starts shard `first`, in order.
///
/// Every shard's first batch goes all the way round before any second batch starts, which keeps
/// what is in flight independent of the shards' lengths. Empty shards cost nothing.
fn slice_order(lengths: &[usize], first: usize) -> impl Iterator<Item = Slice> {
    const BATCH_BYTES: usize = BATCH_SLICES * SLICE_BYTES;
    let size = lengths.len();
    let longest = lengths.iter().copied().max().unwrap_or(0);
    (0..longest).step_by(BATCH_BYTES).flat_map(move |batch| {
        (0..size - 1).flat_map(move |hop| {
            let shard = (first + size - hop) % size;
            let end = lengths[shard].min(batch + BATCH_BYTES);
            (batch..end).step_by(SLICE_BYTES).map(move |start| Slice {
                shard,
                range: start..end.min(start + SLICE_BYTES),
                hop,
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use futures_util::future::try_join_all;

    use super::*;
    use crate::Mesh;

    /// How many slices two members of three take in while the third never shows up.
    async fn slices_taken_in(shard_bytes: usize) -> usize {
        let meshes = Mesh::in_memory(3);
        let tag = Tag { channel: 0, round: 0, index: 0 };
        let source = Bytes::from(vec![0; shard_bytes]);
        let taken = AtomicUsize::new(0);
        let lengths = [shard_bytes; 3];
        let relays = meshes[..2].iter().map(async |mesh| {
            let count = |_: &Slice, payload| {
                taken.fetch_add(1, Ordering::Relaxed);
                payload
            };
            mesh.ring(&[0, 1, 2])
                .relay(tag, &lengths, mesh.rank(), |part| source.slice(part), count)
                .await
        });
        // The clock is paused, so this ends just when nothing can move.
        tokio::time::timeout(Duration::from_secs(1), try_join_all(relays)).await.unwrap_err();
        taken.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_ring_holds_one_batch_however_long_the_shards() {
        assert_eq!(slices_taken_in(16 * SLICE_BYTES).await, BATCH_SLICES);
        assert_eq!(slices_taken_in(256 * SLICE_BYTES).await, BATCH_SLICES);
    }
}
