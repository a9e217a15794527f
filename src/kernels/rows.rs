//! The ways to reduce rows, for norms, the softmax and a gradient's squares.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Kernels, LOOP_ROUNDS, blocks};
use crate::gpu::{DeviceKind, Launch, Limits, Tensor};

/// The most walks of a shader over its row.
const WALKS: usize = 3;

/// Who reduces a row, as `shaders/rows_common.wgsl` describes it.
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

    fn name(self) -> &'static str {
        match self {
            Self::Alone => "alone",
            Self::Shared => "shared",
            Self::Subgroup => "subgroup",
        }
    }

    /// The invocations for a row, and the rows of a workgroup.
    fn shape(self, quads: usize, limits: &Limits) -> [usize; 2] {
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

impl Kernels {
    /// Runs a shader that reduces each of the `parts` of every row of `tensors[0]`, in blocks of
    /// rows. `launch` binds a block of `tensors`.
    pub(super) fn for_each_row(
        &mut self,
        parts: usize,
        tensors: &[&Tensor],
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        let quads = tensors[0].quads() / parts;
        let team = match self.tuning.team(tensors[0].rows() * parts, quads) {
            Ok(team) => team,
            Err(error) => return self.stream.fail(error),
        };
        for team in [team, Team::Shared] {
            let [lanes, group_rows] = team.shape(quads, &self.stream.gpu().limits);
            let step = self.rows_per_launch(group_rows, tensors.iter().copied());
            let block = |rows: Range<usize>| {
                launch(&rows)
                    .choice("team", team.name())
                    .constant("lanes", lanes)
                    .constant("group_rows", group_rows)
                    .uint("rows", rows.len())
                    .uint("quads", quads)
                    .groups([rows.len().div_ceil(group_rows), 1, parts])
            };
            let mut launches = blocks(tensors[0].rows(), step).map(block).peekable();
            // A team is checked on one shader, and a driver may fail to compile it in another.
            let is_refused = team == Team::Subgroup
                && launches.peek().is_some_and(|first| self.tuning.must_avoid(first));
            if !is_refused {
                return launches.for_each(|launch| self.stream.run(launch));
            }
        }
    }
}
