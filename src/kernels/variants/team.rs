//! The ways to reduce rows, for norms, the softmax and a gradient's squares.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::gpu::{DeviceKind, Limits};
use crate::kernels::sizes::LOOP_ROUNDS;

/// The most times that a shader walks over its row.
const WALKS: usize = 3;

/// The invocations that reduce one row together, as `shaders/rows_common.wgsl` describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Team {
    Alone,
    Shared,
    Subgroup,
}

impl Team {
    /// The teams that a device can form, the likeliest winners on its kind first.
    pub fn candidates(kind: DeviceKind, limits: &Limits) -> Vec<Self> {
        let alone = (kind == DeviceKind::Software).then_some(Self::Alone);
        let subgroup = limits.subgroup_sizes.is_some().then_some(Self::Subgroup);
        alone.into_iter().chain(subgroup).chain([Self::Shared]).collect()
    }

    /// Whether a row of `quads` stays under the loop limit, even in subgroups of four.
    pub fn suits(self, quads: usize) -> bool {
        match self {
            Self::Alone => WALKS * quads <= LOOP_ROUNDS,
            Self::Subgroup => WALKS * quads <= 4 * LOOP_ROUNDS,
            Self::Shared => true,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Alone => "alone",
            Self::Shared => "shared",
            Self::Subgroup => "subgroup",
        }
    }

    /// The number of invocations for a row, and the number of rows in a workgroup.
    pub fn shape(self, quads: usize, limits: &Limits) -> [usize; 2] {
        let lanes = match self {
            Self::Alone => return [1, 32],
            // Eight lanes already read whole cache lines; long rows need more to fill a GPU.
            Self::Shared if quads > 256 => 32,
            Self::Shared => 8,
            Self::Subgroup => limits.likely_subgroups().into_iter().min().unwrap_or(4),
        };
        [lanes, 256 / lanes]
    }
}

impl fmt::Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
