//! Gradients on their way to their owners, and new weights on their way back.
//!
//! Every worker starts its buckets in the same order, used or not, and only a few at a time. So
//! the earliest unfinished bucket is always under way on all of its ring, and memory is bounded.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use motley_transport::{Divisors, Reduced, Tag};

use super::Worker;
use super::mailbox::{Channel, Event};
use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::events::Activity;
use crate::gpu::{Dtype, QUAD, Tensor};
use crate::kernels::Site;
use crate::optim::{Bucket, Finality, Piece};

/// The buckets that a worker reduces, or gathers, at one time.
pub const BUCKETS_IN_FLIGHT: usize = 4;

/// Buckets that wait their turn, and those under way.
#[derive(Default)]
struct Queue {
    waiting: VecDeque<usize>,
    running: Vec<usize>,
}

impl Queue {
    fn start_next(&mut self, is_ready: impl Fn(usize) -> bool) -> Option<usize> {
        let has_room = self.running.len() < BUCKETS_IN_FLIGHT;
        let bucket = self.waiting.pop_front_if(|&mut bucket| has_room && is_ready(bucket))?;
        self.running.push(bucket);
        Some(bucket)
    }

    fn unfinished(&self) -> impl Iterator<Item = usize> {
        self.running.iter().chain(&self.waiting).copied()
    }
}

#[derive(Default)]
pub(super) struct Sync {
    pub finality: Finality,
    /// Whether final gradients may start now.
    pub released: bool,
    /// The parameters of the buckets in which a sum overflowed on its way through this host.
    pub overflowed: BTreeSet<Parameter>,
    reducing: Queue,
    reduce_round: u64,
    gathering: Queue,
    gather_round: u64,
}

impl Sync {
    pub fn is_reduced(&self) -> bool {
        self.reducing.unfinished().next().is_none()
    }

    /// Whether every number of these parameters has its newest value here.
    pub fn has_weights(&self, buckets: &[Bucket], parameters: &[Parameter]) -> bool {
        let holds_one = |bucket: usize| {
            buckets[bucket].pieces().any(|piece| parameters.contains(&piece.parameter))
        };
        !self.gathering.unfinished().any(holds_one)
    }

    pub fn is_gathered(&self) -> bool {
        self.gathering.unfinished().next().is_none()
    }
}

impl Worker {
    /// The buckets that this worker shares with others, in the order of a forward pass.
    fn shared_buckets(&self) -> VecDeque<usize> {
        let shared = |bucket: &Bucket| bucket.ring.len() > 1 && bucket.place(self.rank).is_some();
        self.setup
            .buckets
            .iter()
            .enumerate()
            .filter(|(_, bucket)| shared(bucket))
            .map(|(index, _)| index)
            .collect()
    }

    /// Lines up every bucket, in the order in which a backward pass finishes them.
    pub(super) fn queue_reductions(&mut self) {
        self.sync.reducing.waiting = self.shared_buckets().into_iter().rev().collect();
        self.sync.reduce_round += 1;
    }

    /// Starts handing out the weights that this worker owns. A round that is still under way is
    /// stale: its results are dropped, and what has not started goes empty, as the ring waits for it.
    pub(super) fn gather_weights(&mut self) {
        for bucket in std::mem::take(&mut self.sync.gathering).waiting {
            self.start_gather(bucket, &[]);
        }
        self.sync.gather_round += 1;
        self.sync.gathering.waiting = self.shared_buckets();
        self.advance_sync();
    }

    /// Starts whatever can start now.
    pub(super) fn advance_sync(&mut self) {
        let setup = self.setup.clone();
        while let Some(bucket) = self.sync.gathering.start_next(|_| true) {
            let owned = setup.buckets[bucket].owned_by(self.rank);
            self.start_gather(
                bucket,
                &owned.iter().map(|piece| self.working(piece)).collect::<Vec<_>>(),
            );
        }
        while self.sync.released {
            let Sync { reducing, finality, .. } = &mut self.sync;
            let is_final = |bucket: usize| {
                setup.buckets[bucket].pieces().all(|piece| finality.is_final(piece.parameter))
            };
            let Some(bucket) = reducing.start_next(is_final) else { break };
            self.start_reduction(bucket);
        }
    }

    /// A replica's gradient is its share of the mean, so it is first made whole: times the number
    /// of replicas. The two divisors then undo that.
    fn factors(&self) -> (f32, f32) {
        let Divisors { pre, post, .. } = self.setup.divisors;
        (self.setup.plan.replicas.len() as f32 / pre, post.recip())
    }

    fn start_reduction(&mut self, index: usize) {
        let (setup, (before, _)) = (self.setup.clone(), self.factors());
        let (bucket, dtype) = (&setup.buckets[index], setup.wire);
        self.heartbeat.beat(format!("reducing bucket {index}"));
        let sent = |place: usize| {
            if bucket.ring[place] == self.rank { &[][..] } else { &bucket.shards[place][..] }
        };
        let shards: Vec<_> = (0..bucket.ring.len()).map(sent).collect();
        let pieces = shards.concat();
        let wire = self.kernels.stream.allocate(dtype, numbers(&pieces) / QUAD, QUAD);
        for (piece, part) in parts_of(&wire, &pieces) {
            let gradient = self.gradient(piece);
            let part = self.on_wire(piece, part);
            self.kernels.pre_divide(&gradient, before, &part);
        }

        let sizes: Vec<_> = shards.iter().map(|pieces| numbers(pieces) * dtype.bytes()).collect();
        let (download, ring) =
            (self.kernels.stream.download(&[wire]), self.mailbox.mesh.ring(&bucket.ring));
        let tag = Tag {
            channel: Channel::Reduce as u32,
            round: self.sync.reduce_round,
            index: index as u64,
        };
        let spans = self.timeline.spans.clone();
        self.mailbox.spawn(async move {
            let (mut bytes, start) = (download.await?, Instant::now());
            let shards = sizes.into_iter().map(|size| bytes.split_to(size)).collect();
            let others = ring.reduce_scatter_others(tag, dtype, shards).await?;
            spans.end(Activity::Sync, format!("reduce bucket {index}"), start);
            Ok(Some(Event::Reduced { bucket: index, others }))
        });
    }

    pub(super) fn finish_reduction(&mut self, index: usize, others: &Reduced) -> Result<()> {
        let (setup, (before, after)) = (self.setup.clone(), self.factors());
        let owned = setup.buckets[index].owned_by(self.rank);
        let wire = self.kernels.stream.allocate(setup.wire, numbers(owned) / QUAD, QUAD);
        self.receive(std::slice::from_ref(&wire), &others.sum)?;
        for (piece, part) in parts_of(&wire, owned) {
            let gradient = self.gradient(piece);
            let part = self.on_wire(piece, part);
            self.kernels.post_divide(&gradient, before, Some(&part), after);
        }
        if others.overflow {
            self.sync.overflowed.extend(setup.buckets[index].pieces().map(|piece| piece.parameter));
        }
        self.sync.reducing.running.retain(|&running| running != index);
        Ok(())
    }

    /// A ring adds the stored numbers, so all its members give a parameter the same scale.
    fn on_wire(&mut self, piece: &Piece, part: Tensor) -> Tensor {
        match part.dtype() {
            Dtype::F16 => {
                part.with_scale(self.kernels.sites.scale_of(Site::Wire(piece.parameter.0)))
            }
            _ => part,
        }
    }

    fn start_gather(&mut self, index: usize, owned: &[Tensor]) {
        let (round, spans) = (self.sync.gather_round, self.timeline.spans.clone());
        let (download, ring) = (
            self.kernels.stream.download(owned),
            self.mailbox.mesh.ring(&self.setup.buckets[index].ring),
        );
        let tag = Tag { channel: Channel::Gather as u32, round, index: index as u64 };
        self.mailbox.spawn(async move {
            let (mine, start) = (download.await?, Instant::now());
            let shards = ring.all_gather(tag, mine).await?;
            spans.end(Activity::Sync, format!("gather bucket {index}"), start);
            Ok(Some(Event::Gathered { bucket: index, round, shards }))
        });
    }

    pub(super) fn finish_gather(
        &mut self,
        index: usize,
        round: u64,
        shards: &[Bytes],
    ) -> Result<()> {
        let setup = self.setup.clone();
        let members =
            setup.buckets[index].ring.iter().zip(&setup.buckets[index].shards).zip(shards);
        // A member that sent nothing has heard already that the guess was wrong. So will we.
        let withdrawn =
            members.clone().any(|((_, pieces), bytes)| bytes.is_empty() && !pieces.is_empty());
        if round != self.sync.gather_round || withdrawn {
            return Ok(());
        }
        let rank = self.rank;
        for ((_, pieces), bytes) in members.filter(|((member, _), _)| **member != rank) {
            self.receive(
                &pieces.iter().map(|piece| self.working(piece)).collect::<Vec<_>>(),
                bytes,
            )?;
        }
        self.sync.gathering.running.retain(|&running| running != index);
        Ok(())
    }

    /// Uploads what another worker sent into `tensors`, end to end.
    pub(super) fn receive(&mut self, tensors: &[Tensor], mut bytes: &[u8]) -> Result<()> {
        let expected: usize = tensors.iter().map(Tensor::bytes).sum();
        if bytes.len() != expected {
            return Err(Error::other(format!(
                "a peer sent {} bytes instead of {expected}",
                bytes.len()
            )));
        }
        for tensor in tensors {
            let (own, rest) = bytes.split_at(tensor.bytes());
            self.kernels.stream.upload(tensor, own);
            bytes = rest;
        }
        Ok(())
    }

    fn working(&self, piece: &Piece) -> Tensor {
        self.weights[&piece.parameter].working.flat(&piece.numbers)
    }

    pub(super) fn gradient(&self, piece: &Piece) -> Tensor {
        self.weights[&piece.parameter]
            .gradient
            .as_ref()
            .expect("a trained weight")
            .flat(&piece.numbers)
    }
}

fn numbers(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.numbers.len()).sum()
}

/// Each piece with its part of a tensor that holds them end to end.
fn parts_of<'a>(
    whole: &'a Tensor,
    pieces: &'a [Piece],
) -> impl Iterator<Item = (&'a Piece, Tensor)> {
    pieces.iter().scan(0, move |at, piece| {
        let start = std::mem::replace(at, *at + piece.numbers.len());
        Some((piece, whole.flat(&(start..*at))))
    })
}
