//! What a layer asks of attention.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::kernels::Heads;

/// Causal attention: its heads, how far back a token sees, and the factor on its scores. [`Heads`]
/// convert into the usual kind, which sees the whole example and divides by the root of a head's size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub(crate) heads: Heads,
    pub(crate) window: Option<usize>,
    pub(crate) scale: f32,
}

impl From<Heads> for Attention {
    fn from(heads: Heads) -> Self {
        Self { heads, window: None, scale: (heads.dim as f32).sqrt().recip() }
    }
}

impl Attention {
    /// With a sliding window, a token sees only that many tokens, itself included.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// A score is `scale` times the product of its query and its key.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.window == Some(0) {
            return Err(Error::input("a sliding window must hold at least one token"));
        }
        self.heads.check()?;
        if !self.scale.is_finite() {
            return Err(Error::input(format!("attention cannot scale scores by {}", self.scale)));
        }
        Ok(())
    }

    /// The same attention on examples of at most `longest` tokens, without a window that hides nothing.
    pub(super) fn within(self, longest: usize) -> Self {
        self.with_window(self.window.filter(|&window| window < longest))
    }

    /// The most keys that a query sees, if no example is longer than `longest`.
    pub(super) fn reach(self, longest: usize) -> usize {
        self.window.map_or(longest, |window| window.min(longest))
    }

    /// The keys that lie in the window of some of `queries`, whatever their examples.
    pub(in crate::kernels) fn keys_of(self, queries: &Range<usize>) -> Range<usize> {
        self.window.map_or(0, |window| (queries.start + 1).saturating_sub(window))..queries.end
    }

    /// The queries in whose window some of `keys` lie, whatever their examples.
    pub(in crate::kernels) fn queries_of(self, keys: &Range<usize>) -> Range<usize> {
        keys.start..self.window.map_or(usize::MAX, |window| keys.end.saturating_add(window - 1))
    }
}
