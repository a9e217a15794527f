//! Cutting attention into launches.

use std::ops::Range;

use crate::kernels::Attention;
use crate::kernels::Packed;
use crate::ranges::blocks;

/// The queries and keys of one launch.
pub struct AttentionBlock {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// Whether it continues from the results of earlier blocks.
    pub resume: bool,
}

impl AttentionBlock {
    /// All blocks of at most `side` tokens a side in which some query of `packed` sees a key. Each is
    /// cut down to the corner that a sliding window touches.
    pub fn covering(packed: &Packed, attention: Attention, side: usize) -> Vec<Self> {
        let starts: Vec<_> = packed.spans().map(|span| span.start).collect();
        let all = blocks(starts.len(), side);
        // The diagonal comes first, for there every query sees a key and every key a query.
        let diagonal =
            all.clone().map(|own| Self { queries: own.clone(), keys: own, resume: false });
        let mut covering: Vec<_> = diagonal.collect();
        for queries in all {
            let in_window = attention.keys_of(&queries);
            let first_seen = starts[queries.start].max(in_window.start);
            covering.extend((first_seen / side..queries.start / side).map(|index| {
                let keys = (index * side).max(in_window.start)..(index + 1) * side;
                let end = queries.end.min(attention.queries_of(&keys).end);
                Self { queries: queries.start..end, keys, resume: true }
            }));
        }
        covering
    }

    /// The blocks for the tokens at `places` of one text, which see its earlier tokens too.
    pub fn continuing(places: &Range<usize>, attention: Attention, side: usize) -> Vec<Self> {
        let mut all = Vec::new();
        for rows in blocks(places.len(), side) {
            let queries = places.start + rows.start..places.start + rows.end;
            let seen = attention.keys_of(&queries);
            // In the first block every query must see a key. Without a window, all see the text's
            // first key. With one, the blocks go back from the queries' own keys.
            all.extend(blocks(seen.len(), side).map(|part| Self {
                queries: queries.clone(),
                resume: part.start > 0,
                keys: match attention.window {
                    None => part,
                    Some(_) => seen.end - part.end..seen.end - part.start,
                },
            }));
        }
        all
    }

    pub fn any_resumes(blocks: &[Self]) -> bool {
        blocks.iter().rev().any(|block| block.resume)
    }

    /// An upper bound on its scores, if no example is longer than `longest`.
    pub fn scores(&self, attention: Attention, longest: usize) -> usize {
        let in_window = |query| {
            let seen = attention.keys_of(&(query..query + 1));
            seen.end.min(self.keys.end).saturating_sub(seen.start.max(self.keys.start))
        };
        let in_examples = self.scores_in_examples(longest);
        match attention.window {
            None => in_examples,
            Some(_) => in_examples.min(self.queries.clone().map(in_window).sum()),
        }
    }

    fn scores_in_examples(&self, longest: usize) -> usize {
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
