//! The keys and values that generation keeps.

use std::ops::Range;

use crate::gpu::{Residence, Tensor};
use crate::kernels::{Kernels, TextLimits};

/// The keys and values of a text's tokens in one layer.
#[derive(Clone)]
pub struct KvCache {
    kv: Tensor,
    /// The place of the first row's token. Earlier ones have left the sliding window.
    first: usize,
    window: Option<usize>,
}

impl KvCache {
    /// Holds the tokens from the first on.
    pub(super) fn whole(kv: Tensor) -> Self {
        Self { kv, first: 0, window: None }
    }

    /// Whether the text can go on from an earlier `place`: it still holds all that a token there sees.
    pub fn reaches_back_to(&self, place: usize) -> bool {
        self.window.is_none_or(|window| (place + 1).saturating_sub(window) >= self.first)
    }

    /// Whether a text of `context` tokens makes it move into another buffer.
    pub fn slides_in(&self, context: usize) -> bool {
        self.capacity() < context
    }

    pub fn bytes(&self) -> u64 {
        self.kv.buffer_bytes()
    }

    /// The rows of the tokens at `places`.
    pub(super) fn rows(&self, places: &Range<usize>) -> Tensor {
        self.kv.slice_rows(&(places.start - self.first..places.end - self.first))
    }

    /// How many tokens it has room for.
    pub(in crate::kernels) fn capacity(&self) -> usize {
        self.kv.rows()
    }
}

impl Kernels {
    /// A cache for the tokens at `needed`. It has those of `past`, and room for the last ones, whose
    /// keys and values the caller stores.
    pub(super) fn extend_cache(
        &mut self,
        past: Option<KvCache>,
        [new_tokens, cols]: [usize; 2],
        needed: &Range<usize>,
        window: Option<usize>,
    ) -> KvCache {
        let kept = needed.start..needed.end - new_tokens;
        match past {
            Some(cache) if cache.first + cache.capacity() >= needed.end => cache,
            full => {
                // A sliding window gets room to slide, so that its rows are seldom moved.
                let rows = match (self.sampling, window) {
                    (Some(TextLimits { context, .. }), None) => context,
                    (Some(TextLimits { context, piece }), Some(window)) => {
                        context.min(window.saturating_add(piece))
                    }
                    (None, _) => {
                        let spare = if needed.start > 0 { kept.len() / 2 } else { 0 };
                        (needed.len() + spare).next_power_of_two()
                    }
                };
                let kv = self.stream.allocate_exactly(Residence::Device, self.operands, rows, cols);
                let cache = KvCache { kv, first: needed.start, window };
                if let Some(full) = full.filter(|_| !kept.is_empty()) {
                    self.combine(&full.rows(&kept), None, &cache.rows(&kept));
                }
                cache
            }
        }
    }
}
