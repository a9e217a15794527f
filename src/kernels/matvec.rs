//! The product of a matrix and a single token's row, which is bound by reading the matrix.

use super::encoded::{EncodedMatrix, Slab};
use super::shader_files::shader;
use super::variants::{MOST_ADDENDS, MatmulOrder, Team};
use super::{Axis, Kernels};
use crate::gpu::{Dtype, Launch, QUAD, Residence, Shader, Tensor};
use crate::quant::Format;
use crate::ranges::{blocks, overlap};

const MATVEC: Shader = shader!("matvec" after "rows_common", "formats_common");

/// Up to this many tokens, reading a matrix once for each is faster than decoding it for all.
const MOST_SINGLE_ROWS: usize = 4;

/// How a lane goes along a row. The shader's header describes each pass.
#[derive(Clone, Copy)]
struct Stepping {
    pass: &'static str,
    quads: usize,
}

impl Stepping {
    fn of(format: Format, cols: Axis) -> Self {
        let (pass, numbers, whole) = match format {
            Format::Float(dtype) => ("floats", 16 / dtype.bytes(), 16 / dtype.bytes()),
            // Its steps are unbroken, so a row may start in the middle of a block.
            Format::Nf4 => ("blocks", 32, 32),
            _ => ("blocks", 32, format.block_len()),
        };
        if cols.is_padded() || !cols.size().is_multiple_of(whole) {
            return Self { pass: "quads", quads: 1 };
        }
        Self { pass, quads: numbers / QUAD }
    }

    /// How many quads of outputs a team makes. A CPU gains more from sharing the loads of its input
    /// than from further teams.
    fn team_quads(self, team: Team) -> usize {
        if self.pass != "quads" && team == Team::Alone { 2 } else { 1 }
    }

    fn launch(self, slab: &Slab, cols: Axis, team: Team) -> Launch {
        let places = slab.places();
        let launch = slab
            .bound_to(Launch::new(MATVEC).choice("pass", self.pass), cols)
            .constant("step_quads", self.quads)
            .constant("team_quads", self.team_quads(team))
            .uint("part_start", slab.part_start)
            .uint("first_place", places.start)
            .uint("places", places.len());
        match (team, slab.format, self.pass) {
            (Team::Alone, format, _) => launch
                .uint("row_bytes", format.bytes(cols.size()))
                .uint("all_bytes", slab.bytes.bytes())
                .uint("zero", 0),
            (_, Format::Nf4, "blocks") => launch.constant("prepares_workgroup", 1),
            _ => launch,
        }
    }
}

impl Kernels {
    /// Whether the product of `x` and some `matrices`, each of which has its own rows of it, should
    /// be a [`matvec`](Self::matvec).
    pub(super) fn takes_rows_singly(
        &self,
        order: MatmulOrder,
        x: &Tensor,
        matrices: usize,
    ) -> bool {
        self.sampling.is_some()
            && order == MatmulOrder::Nt
            && x.rows() <= MOST_SINGLE_ROWS * matrices
    }

    /// Each row of `y` becomes `matrix` times that of `x`, plus those of `addends`, all in f32. With
    /// `spans`, `matrix` holds one matrix above another, and each span of rows takes its own.
    pub(super) fn matvec(
        &mut self,
        x: &Tensor,
        matrix: &EncodedMatrix,
        spans: Option<&Tensor>,
        addends: &[Tensor],
        y: &Tensor,
    ) {
        let groups = spans.map_or(1, Tensor::rows);
        assert_eq!(matrix.shape(), [groups * y.cols(), x.cols()]);
        assert!(addends.len() <= MOST_ADDENDS && x.rows() == y.rows());
        let per_token = [x, y].into_iter().chain(addends);
        let most_tokens = self.rows_per_launch(1, per_token);
        let most_groups = self.stream.gpu().limits.groups;
        for slab in &matrix.slabs {
            let Some(places) = overlap(&slab.places(), &matrix.rows) else { continue };
            // Which rows a token needs is known only on the device if there are several matrices.
            let [first, end] = [places.start, places.end].map(|place| place - matrix.rows.start);
            let quads = if groups == 1 { first / QUAD..end.div_ceil(QUAD) } else { 0..y.quads() };
            let stepping = Stepping::of(slab.format, matrix.cols);
            self.run_in_teams(quads.len(), x.quads(), |_, teams| {
                let teams = teams.for_few_rows();
                let team_quads = stepping.team_quads(teams.team);
                let most_quads = most_groups.saturating_mul(teams.group_rows * team_quads);
                let mut launches = Vec::new();
                for tokens in blocks(x.rows(), most_tokens) {
                    for some in blocks(quads.len(), most_quads) {
                        let cols =
                            (quads.start + some.start) * QUAD..(quads.start + some.end) * QUAD;
                        let part_of = |all: &Tensor| all.slice_rows(&tokens).slice_cols(&cols);
                        let x = x.slice_rows(&tokens);
                        // Tensors that are never read stand in for absent ones, which saves shaders.
                        let addend = |index: usize| addends.get(index).map_or(x.clone(), part_of);
                        let unread = || slab.bytes.slice_rows(&(0..1));
                        let numbers = tokens.len() * cols.len() * x.cols();
                        let launch = stepping
                            .launch(slab, matrix.cols, teams.team)
                            .uint("first_output", matrix.rows.start + cols.start)
                            .uint("output_quads", some.len())
                            .uint("first_token", tokens.start)
                            .uint("groups", groups)
                            .uint("rows_each", y.cols())
                            .uint("addends", addends.len())
                            .read("spans", spans.map_or_else(unread, Tensor::clone))
                            .read("addend0", addend(0))
                            .read("addend1", addend(1))
                            .read("x", x.clone())
                            .write("y", part_of(y))
                            .moving(slab.format.bytes(numbers));
                        let rows = some.len().div_ceil(team_quads);
                        launches.push(teams.covering(launch, rows, x.quads(), tokens.len()));
                    }
                }
                launches
            });
        }
    }

    /// Launches each format's shaders, for an inventory of all that sampling could compile.
    pub(super) fn launch_every_matvec(&mut self) {
        for format in Dtype::ALL.map(Format::Float).into_iter().chain(Format::QUANTIZED) {
            for cols in [Axis::from(256), Axis::heads(128, 2)] {
                let matrix = self.encoded_zeros(&[(QUAD.into(), format)], cols, Residence::Device);
                let [x, y] = [cols.stored(), QUAD].map(|cols| self.per_token(Dtype::F32, 1, cols));
                self.matvec(&x, &matrix, None, &[], &y);
            }
        }
    }
}
