//! Launching the shaders that reduce rows.

use std::ops::Range;

use super::Kernels;
use super::sizes::{NEIGHBOURS, row_blocks};
use super::variants::Team;
use crate::gpu::{Launch, Tensor};

/// The teams of one workgroup.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub team: Team,
    lanes: usize,
    pub group_rows: usize,
}

impl Teams {
    /// For few and long rows. A CPU driver gets the smallest workgroups that fill its vectors, so
    /// that all its threads have work.
    pub fn for_few_rows(self) -> Self {
        if self.team == Team::Alone { Self { group_rows: NEIGHBOURS, ..self } } else { self }
    }

    /// Gives a launch all that `shaders/rows_common.wgsl` needs.
    pub fn covering(self, launch: Launch, rows: usize, quads: usize, parts: usize) -> Launch {
        launch
            .choice("team", self.team.name())
            .constant("lanes", self.lanes)
            .constant("group_rows", self.group_rows)
            .uint("rows", rows)
            .uint("quads", quads)
            .groups([rows.div_ceil(self.group_rows), 1, parts])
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
        self.run_in_teams(tensors[0].rows() * parts, quads, |kernels, teams| {
            let step = kernels.rows_per_launch(teams.group_rows, tensors.iter().copied());
            let block =
                |rows: Range<usize>| teams.covering(launch(&rows), rows.len(), quads, parts);
            row_blocks(tensors, step).map(block).collect()
        });
    }

    /// Runs the `launches` for the device's way to reduce `rows` rows of `quads`.
    pub(super) fn run_in_teams(
        &mut self,
        rows: usize,
        quads: usize,
        launches: impl Fn(&Self, Teams) -> Vec<Launch>,
    ) {
        let team = match self.tuning.team(rows, quads) {
            Ok(team) => team,
            Err(error) => return self.stream.fail(error),
        };
        for team in [team, Team::Shared] {
            let [lanes, group_rows] = team.shape(quads, &self.stream.gpu().limits);
            let launches = launches(self, Teams { team, lanes, group_rows });
            // A team is checked in only one shader, and a driver may fail to compile it in another.
            let is_refused = team == Team::Subgroup
                && launches.first().is_some_and(|first| self.tuning.must_avoid(first));
            if !is_refused {
                return launches.into_iter().for_each(|launch| self.stream.run(launch));
            }
        }
    }
}
