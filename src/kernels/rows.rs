//! Launching the shaders that reduce rows.

use std::ops::Range;

use super::Kernels;
use super::sizes::row_blocks;
use super::variants::Team;
use crate::gpu::{Launch, Tensor};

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
            let mut launches = row_blocks(tensors, step).map(block).peekable();
            // A team is checked in only one shader, and a driver may fail to compile it in another.
            let is_refused = team == Team::Subgroup
                && launches.peek().is_some_and(|first| self.tuning.must_avoid(first));
            if !is_refused {
                return launches.for_each(|launch| self.stream.run(launch));
            }
        }
    }
}
