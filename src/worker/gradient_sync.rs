//! Sums the replicas' gradients. Each bucket goes through a reduce-scatter, which leaves every shard's
//! sum on the worker that owns the shard.

use std::collections::BTreeSet;
use std::time::Instant;

use motley_transport::Reduced;

use super::bucket_queue::BucketQueue;
use super::channel::Channel;
use super::context::WorkerContext;
use super::mailbox::Incoming;
use super::parameter_store::ParameterStore;
use super::protocol::{GradSync, Task};
use super::setup::{Assignment, Setup};
use crate::autograd::Parameter;
use crate::error::Result;
use crate::events::Activity;
use crate::gpu::{Dtype, QUAD, Tensor};
use crate::ids::{Microbatch, Stage};
use crate::kernels::{Kernels, Site};
use crate::optim::{Finality, Fragment};
use crate::schedule::{Action, Work};

#[derive(Default)]
pub(super) struct GradientSync {
    finality: Finality,
    /// Whether a bucket may start as soon as its gradients are final.
    may_start: bool,
    queue: BucketQueue,
    /// Counts the steps that reduce, so that the messages of two never mix.
    round: u64,
    /// The parameters of the buckets in which a partial sum overflowed on this worker.
    overflowed: BTreeSet<Parameter>,
}

impl GradientSync {
    /// Notes which of a step's `actions` each gradient waits for, and whether reductions may overlap
    /// those actions. If the step reduces its gradients, this queues all buckets.
    pub fn begin_step(&mut self, assignment: &Assignment, task: Task, actions: &[Action]) {
        let setup = &assignment.setup;
        for action in actions {
            if matches!(action.work, Work::Input | Work::Backward) {
                for layer in assignment.layers(action.stage) {
                    for &parameter in &setup.model.layers[layer].parameters {
                        self.finality.expect(parameter, layer, action.microbatch);
                    }
                }
            }
        }
        let overlaps = match setup.grad_sync {
            GradSync::Overlap => true,
            GradSync::FirstStage => assignment.pipeline().rank_of(Stage(0)) == assignment.rank,
            GradSync::After => false,
        };
        // Without actions there is nothing to overlap, and the gradients may be the last step's.
        self.may_start = overlaps && !actions.is_empty();
        if matches!(task, Task::Train { reduce: Some(_), .. }) {
            // A backward pass finishes the buckets in the reverse of their order.
            self.queue.set_waiting(assignment.shared_buckets().rev());
            self.round += 1;
        }
    }

    /// Notes that the backward pass of `microbatch` through `layer` will add nothing more to the
    /// gradient of `parameter`.
    pub fn note_pass_done(&mut self, parameter: Parameter, layer: usize, microbatch: Microbatch) {
        self.finality.settle(parameter, layer, microbatch);
    }

    /// Lets the reductions start that were held back until the end of the backward work.
    pub fn note_backward_done(&mut self) {
        self.may_start = true;
    }

    pub fn is_finished(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn take_overflowed(&mut self) -> BTreeSet<Parameter> {
        std::mem::take(&mut self.overflowed)
    }

    /// Starts the reductions that can start now.
    pub fn advance(&mut self, context: &mut WorkerContext, parameters: &ParameterStore) {
        while self.may_start {
            let buckets = &context.assignment.setup.buckets;
            let is_final = |bucket: usize| {
                buckets[bucket]
                    .fragments()
                    .all(|fragment| self.finality.is_final(fragment.parameter))
            };
            let Some(bucket) = self.queue.start_next(is_final) else { break };
            self.start_bucket(context, parameters, bucket);
        }
    }

    /// Sends this worker's addends for the shards that others own. Its addend for its own shard stays
    /// on the device, where it is added at full precision.
    fn start_bucket(&self, context: &mut WorkerContext, parameters: &ParameterStore, index: usize) {
        let Assignment { setup, rank, .. } = &context.assignment;
        let kernels = &mut context.kernels;
        let bucket = &setup.buckets[index];
        context.heartbeat.beat(format!("reducing bucket {index}"));

        let shards: Vec<&[Fragment]> = std::iter::zip(&bucket.ring, &bucket.shards)
            .map(|(owner, fragments)| if owner == rank { &[][..] } else { &fragments[..] })
            .collect();
        let fragments = shards.concat();
        let addends = kernels.stream.allocate(setup.wire, total_len(&fragments) / QUAD, QUAD);
        for (fragment, addend) in split_by_fragments(&addends, &fragments) {
            let addend = with_wire_scale(kernels, fragment.parameter, addend);
            kernels.pre_divide(&parameters.gradient(fragment), factor_before_sum(setup), &addend);
        }

        let shard_bytes: Vec<_> =
            shards.iter().map(|fragments| total_len(fragments) * setup.wire.bytes()).collect();
        let download = kernels.stream.download(&[addends]);
        let ring = context.mesh.ring(&bucket.ring);
        let tag = Channel::Reduce.tag(self.round, index as u64);
        let dtype = setup.wire;
        let spans = context.spans.log();
        context.spawner.spawn(async move {
            let mut bytes = download.await?;
            let start = Instant::now();
            let shards = shard_bytes.into_iter().map(|size| bytes.split_to(size)).collect();
            let others = ring.reduce_scatter_others(tag, dtype, shards).await?;
            spans.end(Activity::Sync, format!("reduce bucket {index}"), start);
            Ok(Some(Incoming::Reduced { bucket: index, others }))
        });
    }

    /// Adds the sum of the `others` to this worker's own gradients, and finishes the division.
    pub fn finish_bucket(
        &mut self,
        context: &mut WorkerContext,
        parameters: &ParameterStore,
        index: usize,
        others: &Reduced,
    ) -> Result<()> {
        let setup = context.assignment.setup.clone();
        let bucket = &setup.buckets[index];
        let owned = bucket.owned_by(context.assignment.rank);
        let sums = context.kernels.stream.allocate(setup.wire, total_len(owned) / QUAD, QUAD);
        context.upload_received(std::slice::from_ref(&sums), &others.sum)?;

        let before = factor_before_sum(&setup);
        let after = setup.divisors.post.recip();
        for (fragment, sum) in split_by_fragments(&sums, owned) {
            let sum = with_wire_scale(&mut context.kernels, fragment.parameter, sum);
            context.kernels.post_divide(&parameters.gradient(fragment), before, Some(&sum), after);
        }
        if others.overflow {
            self.overflowed.extend(bucket.fragments().map(|fragment| fragment.parameter));
        }
        self.queue.finish(index);
        Ok(())
    }
}

/// What each replica multiplies its gradient by before the sum. That gradient is already divided by
/// the token count of all replicas, so multiplying by the number of replicas brings it to the size of
/// one replica's mean. The divisors before and after the sum together undo that.
fn factor_before_sum(setup: &Setup) -> f32 {
    setup.plan.replicas.len() as f32 / setup.divisors.pre
}

/// A ring adds f16 numbers as they are stored, so all its members give a parameter the same scale.
fn with_wire_scale(kernels: &mut Kernels, parameter: Parameter, tensor: Tensor) -> Tensor {
    match tensor.dtype() {
        Dtype::F16 => tensor.with_scale(kernels.sites.scale_of(Site::Wire(parameter.0))),
        _ => tensor,
    }
}

fn total_len(fragments: &[Fragment]) -> usize {
    fragments.iter().map(|fragment| fragment.numbers.len()).sum()
}

/// Gives each fragment with its part of `whole`, which holds the fragments end to end.
fn split_by_fragments<'a>(
    whole: &'a Tensor,
    fragments: &'a [Fragment],
) -> impl Iterator<Item = (&'a Fragment, Tensor)> {
    let mut end = 0;
    fragments.iter().map(move |fragment| {
        let start = end;
        end += fragment.numbers.len();
        (fragment, whole.flat(&(start..end)))
    })
}
