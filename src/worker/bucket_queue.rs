//! The order in which a worker runs the collectives of its buckets.
//!
//! Every worker starts its buckets in the same order, whether or not the step used them, and only a
//! few at a time. So the earliest unfinished bucket is always under way on all members of its ring,
//! which rules out a deadlock, and the memory for transfers is bounded.

use std::collections::VecDeque;

/// How many buckets a worker reduces, or gathers, at one time.
pub const BUCKETS_IN_FLIGHT: usize = 4;

/// The indices of the buckets that have yet to start, and of those that are under way.
#[derive(Default)]
pub(super) struct BucketQueue {
    waiting: VecDeque<usize>,
    running: Vec<usize>,
}

impl BucketQueue {
    pub fn set_waiting(&mut self, buckets: impl Iterator<Item = usize>) {
        self.waiting = buckets.collect();
    }

    /// Marks the first waiting bucket as under way and returns it, if it is ready and there is room.
    pub fn start_next(&mut self, is_ready: impl Fn(usize) -> bool) -> Option<usize> {
        let has_room = self.running.len() < BUCKETS_IN_FLIGHT;
        let bucket = self.waiting.pop_front_if(|&mut bucket| has_room && is_ready(bucket))?;
        self.running.push(bucket);
        Some(bucket)
    }

    pub fn finish(&mut self, bucket: usize) {
        self.running.retain(|&running| running != bucket);
    }

    /// Forgets all buckets, and returns those that had not started.
    pub fn clear(&mut self) -> VecDeque<usize> {
        std::mem::take(self).waiting
    }

    pub fn unfinished(&self) -> impl Iterator<Item = usize> {
        self.running.iter().chain(&self.waiting).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }
}
