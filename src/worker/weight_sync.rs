//! Gives updated weights to all replicas. Each worker updates only the shards that it owns, and each
//! bucket then goes through an all-gather.

use std::time::Instant;

use bytes::Bytes;

use super::bucket_queue::BucketQueue;
use super::channel::Channel;
use super::context::WorkerContext;
use super::mailbox::Incoming;
use super::parameter_store::ParameterStore;
use crate::autograd::Parameter;
use crate::error::Result;
use crate::events::Activity;
use crate::gpu::Tensor;
use crate::optim::Bucket;

#[derive(Default)]
pub(super) struct WeightSync {
    queue: BucketQueue,
    /// Counts the times that the weights were handed out, so that stale results are recognised.
    round: u64,
}

impl WeightSync {
    /// Queues all buckets, after the weights that this worker owns have changed.
    ///
    /// A round that is still under way is now stale, and its results will be dropped. This worker
    /// still joins that round's remaining buckets, with empty shards, as their rings wait for it.
    pub fn begin_round(&mut self, context: &mut WorkerContext) {
        for bucket in self.queue.clear() {
            self.start_bucket(context, bucket, &[]);
        }
        self.round += 1;
        self.queue.set_waiting(context.assignment.shared_buckets());
    }

    pub fn is_finished(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether this worker has the newest value of every number in `parameters`.
    pub fn is_current(&self, buckets: &[Bucket], parameters: &[Parameter]) -> bool {
        let mut awaited = self.queue.unfinished().flat_map(|bucket| buckets[bucket].fragments());
        !awaited.any(|fragment| parameters.contains(&fragment.parameter))
    }

    /// Starts as many of the queued buckets as there is room for.
    pub fn advance(&mut self, context: &mut WorkerContext, parameters: &ParameterStore) {
        while let Some(index) = self.queue.start_next(|_| true) {
            let bucket = &context.assignment.setup.buckets[index];
            let owned = parameters.working_weights(bucket.owned_by(context.assignment.rank));
            self.start_bucket(context, index, &owned);
        }
    }

    fn start_bucket(&self, context: &mut WorkerContext, index: usize, owned: &[Tensor]) {
        let round = self.round;
        let download = context.kernels.stream.download(owned);
        let ring = context.mesh.ring(&context.assignment.setup.buckets[index].ring);
        let spans = context.spans.log();
        context.spawner.spawn(async move {
            let own_shard = download.await?;
            let start = Instant::now();
            let tag = Channel::Gather.tag(round, index as u64);
            let shards = ring.all_gather(tag, own_shard).await?;
            spans.end(Activity::Sync, format!("gather bucket {index}"), start);
            Ok(Some(Incoming::Gathered { bucket: index, round, shards }))
        });
    }

    /// Uploads the other members' `shards` into the working weights, unless they are stale.
    pub fn finish_bucket(
        &mut self,
        context: &mut WorkerContext,
        parameters: &ParameterStore,
        index: usize,
        round: u64,
        shards: &[Bytes],
    ) -> Result<()> {
        let setup = context.assignment.setup.clone();
        let bucket = &setup.buckets[index];
        // A member that sends an empty shard already knows that this round's guessed update was
        // wrong. The same verdict will reach this worker, and start a new round.
        let is_withdrawn = std::iter::zip(&bucket.shards, shards)
            .any(|(fragments, bytes)| bytes.is_empty() && !fragments.is_empty());
        if round != self.round || is_withdrawn {
            return Ok(());
        }
        for (position, &member) in bucket.ring.iter().enumerate() {
            if member != context.assignment.rank {
                let weights = parameters.working_weights(&bucket.shards[position]);
                context.upload_received(&weights, &shards[position])?;
            }
        }
        self.queue.finish(index);
        Ok(())
    }
}
