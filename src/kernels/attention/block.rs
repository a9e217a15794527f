//! Cutting attention into launches.

use std::ops::Range;

use crate::kernels::Packed;
use crate::kernels::sizes::blocks;

/// The queries and keys of one launch.
pub struct AttentionBlock {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// Whether it continues from the results of earlier blocks.
    pub resume: bool,
}

impl AttentionBlock {
    /// All blocks of at most `side` tokens a side in which some query of `packed` sees a key.
    pub fn covering(packed: &Packed, side: usize) -> Vec<Self> {
        let starts: Vec<_> = packed.spans().map(|span| span.start).collect();
        let all = blocks(starts.len(), side);
        // The diagonal comes first, for there every query sees a key and every key a query.
        let diagonal =
            all.clone().map(|own| Self { queries: own.clone(), keys: own, resume: false });
        let mut covering: Vec<_> = diagonal.collect();
        for queries in all.clone() {
            let seen =
                |keys: &Range<usize>| keys.end <= queries.start && keys.end > starts[queries.start];
            let block = |keys| Self { queries: queries.clone(), keys, resume: true };
            covering.extend(all.clone().filter(seen).map(block));
        }
        covering
    }

    pub fn any_resumes(blocks: &[Self]) -> bool {
        blocks.iter().rev().any(|block| block.resume)
    }

    /// An upper bound on its scores, if no example is longer than `longest`.
    pub fn scores(&self, longest: usize) -> usize {
        let Self { queries, keys, .. } = self;
        let seen = queries.len() * keys.len().min(longest);
        if keys.end <= queries.start {
            // Only one example can span two blocks.
            seen.min(longest.pow(2) / 4)
        } else if queries == keys {
            seen / 2
        } else {
            seen
        }
    }
}
