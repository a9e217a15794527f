//! The number and the size of attention's heads.

use std::ops::Range;

use super::Axis;
use crate::error::{Error, Result};

/// The shape of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) dim: usize,
}

impl Heads {
    /// `queries` heads of an even size `dim`, which share `keys` key and value heads equally.
    pub fn new(queries: usize, keys: usize, dim: usize) -> Self {
        Self { queries, keys, dim }
    }

    /// The axis of the queries, and of attention's output.
    pub fn query_axis(self) -> Axis {
        Axis::heads(self.queries, self.dim)
    }

    /// The axis of the keys, and of the values.
    pub fn key_axis(self) -> Axis {
        Axis::heads(self.keys, self.dim)
    }

    /// How many query heads use each key head.
    pub(crate) fn sharing(self) -> usize {
        self.queries / self.keys
    }

    pub(crate) fn head_cols(self) -> usize {
        Axis::heads(1, self.dim).stored()
    }

    pub(crate) fn qkv_axis(self) -> Axis {
        Axis::heads(self.queries + 2 * self.keys, self.dim)
    }

    pub(crate) fn qkv_cols(self) -> usize {
        self.qkv_axis().stored()
    }

    pub(crate) fn check(self) -> Result<()> {
        let Self { queries, keys, dim } = self;
        if queries * dim > 0 && queries.is_multiple_of(keys) && dim.is_multiple_of(2) {
            Ok(())
        } else {
            Err(Error::input(format!(
                "attention needs an even head size, and query heads that share the key heads \
                 equally, not {self:?}"
            )))
        }
    }

    /// Where the keys and then the values lie, after the queries.
    pub(super) fn kv_columns(self) -> Range<usize> {
        self.query_axis().stored()..self.qkv_cols()
    }
}
