//! The number and the sizes of a delta net's heads.

use serde::{Deserialize, Serialize};

use crate::kernels::Axis;

/// The tokens of a chunk, and the size of the workgroup in `shaders/delta_chunk.wgsl`.
pub(super) const CHUNK_TOKENS: usize = 64;

/// The shape of a gated delta net. Its value heads share the key heads equally, and a key head has
/// a query head of the same size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeltaHeads {
    pub keys: usize,
    pub values: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaHeads {
    /// An axis of `size` numbers on which a head of either kind starts at a whole quad.
    fn axis(self, size: usize) -> Axis {
        let divides_both =
            |run: &usize| self.key_dim.is_multiple_of(*run) && self.value_dim.is_multiple_of(*run);
        let run = (1..=self.key_dim).rev().find(divides_both).expect("1 divides both");
        Axis::in_runs(size, run)
    }

    /// The axis of the queries, the keys and the values, one after the other.
    pub fn qkv_axis(self) -> Axis {
        self.axis(2 * self.keys * self.key_dim + self.values * self.value_dim)
    }

    /// The axis of the values, and of the output.
    pub fn value_axis(self) -> Axis {
        self.axis(self.values * self.value_dim)
    }

    pub fn value_head_axis(self) -> Axis {
        self.axis(self.value_dim)
    }

    /// The axis of the gates: b, and then a, each with a number for each value head.
    pub fn gates_axis(self) -> Axis {
        Axis::in_runs(2 * self.values, self.values)
    }

    /// The arithmetic of the forward pass's products.
    pub fn flops_per_token(self) -> usize {
        let Self { values, key_dim, value_dim, .. } = self;
        2 * values * (CHUNK_TOKENS * (3 * key_dim + 2 * value_dim) + 3 * key_dim * value_dim)
    }

    /// The stored size of one key head.
    pub(in crate::kernels) fn key_cols(self) -> usize {
        self.axis(self.key_dim).stored()
    }

    /// The stored size of one value head.
    pub(in crate::kernels) fn value_cols(self) -> usize {
        self.value_head_axis().stored()
    }

    /// Where the values start, after the queries and the keys.
    pub(in crate::kernels) fn first_value_col(self) -> usize {
        2 * self.keys * self.key_cols()
    }
}
