//! The product of a matrix and a single token's row, which is bound by reading the matrix.

use itertools::iproduct;

use super::encoded::{EncodedMatrix, Slab};
use super::shader_files::shader;
use super::variants::{MOST_ADDENDS, MatmulOrder, Team};
use super::{Activation, Axis, Gain, Kernels, Norm, WeightValues};
use crate::gpu::{Dtype, ElementType, Launch, QUAD, Residence, Shader, Tensor};
use crate::quant::Format;
use crate::ranges::{blocks, overlap};

const MATVEC: Shader =
    shader!("matvec" after "rows_common", "formats_common", "gates_common", "gelu");

/// Up to this many tokens, reading a matrix once for each is faster than decoding it for all.
const MOST_SINGLE_ROWS: usize = 4;

/// What a product does besides, each of which saves a launch.
#[derive(Default)]
pub struct Fusion {
    /// An RMS norm with a weight, which the input goes through first.
    pub norm: Option<Norm>,
    /// The matrix has the gates above their values, and the output is their gated unit.
    pub activation: Option<Activation>,
}

impl Fusion {
    /// `y` is the output.
    fn bound_to(&self, mut launch: Launch, y: &Tensor) -> Launch {
        if let Some(Norm { gain, eps, .. }) = &self.norm {
            launch = launch
                .read("gain", gain.weight().expect("a norm with a weight").clone())
                .float("added_to_gain", if matches!(gain, Gain::PlusOne(_)) { 1.0 } else { 0.0 })
                .float("eps", *eps);
        }
        let activation = match self.activation {
            Some(Activation::Silu) => "silu",
            Some(Activation::Gelu) => "gelu",
            None => return launch,
        };
        launch.choice("activation", activation).uint("up_quads", y.quads())
    }

    /// How many rows of the matrix make one output.
    fn rows_per_output(&self) -> usize {
        if self.activation.is_some() { 2 } else { 1 }
    }
}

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
    fn team_outputs(self, team: Team, fusion: &Fusion) -> usize {
        if self.pass != "quads" && team == Team::Alone && fusion.rows_per_output() == 1 {
            2
        } else {
            1
        }
    }

    fn launch(self, slab: &Slab, cols: Axis, team: Team) -> Launch {
        let places = slab.places();
        let launch = slab
            .bound_to(Launch::new(MATVEC).choice("pass", self.pass), cols)
            .constant("step_quads", self.quads)
            .uint("part_start", slab.part_start)
            .uint("first_place", places.start)
            .uint("places", places.len());
        match (team, slab.format, self.pass) {
            (Team::Alone, ..) => launch.uint("all_bytes", slab.bytes.bytes()).uint("zero", 0),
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
        self.launch_matvec(x, matrix, spans, addends, &Fusion::default(), y);
    }

    /// Whether [`fused_matvec`](Self::fused_matvec) takes these two. A gate and its value must lie in
    /// one binding. Quantised matrices already spend more loads on `x` than on their own bytes, so a
    /// norm's weights would cost them more than its launch.
    pub fn can_fuse(&self, x: &Tensor, weight: &WeightValues) -> bool {
        let is_one_slab_of_floats = |matrix: EncodedMatrix| match &matrix.slabs[..] {
            [slab] => Stepping::of(slab.format, matrix.cols).pass == "floats",
            _ => false,
        };
        self.takes_rows_singly(MatmulOrder::Nt, x, 1)
            && is_one_slab_of_floats(self.as_encoded(weight))
    }

    /// A [`matvec`](Self::matvec) with all that `fusion` adds. `addends` have a column for each row
    /// of the matrix.
    pub fn fused_matvec(
        &mut self,
        x: &Tensor,
        weight: &WeightValues,
        addends: &[Tensor],
        fusion: &Fusion,
        y: &Tensor,
    ) {
        self.launch_matvec(x, &self.as_encoded(weight), None, addends, fusion, y);
    }

    fn as_encoded(&self, weight: &WeightValues) -> EncodedMatrix {
        match weight {
            WeightValues::Dense(tensor) => self.viewed_as_encoded(tensor),
            WeightValues::Encoded(matrix) => matrix.clone(),
        }
    }

    fn launch_matvec(
        &mut self,
        x: &Tensor,
        matrix: &EncodedMatrix,
        spans: Option<&Tensor>,
        addends: &[Tensor],
        fusion: &Fusion,
        y: &Tensor,
    ) {
        let groups = spans.map_or(1, Tensor::rows);
        let rows_per_output = fusion.rows_per_output();
        assert_eq!(matrix.shape(), [groups * rows_per_output * y.cols(), x.cols()]);
        assert!(rows_per_output == 1 || matrix.slabs.len() == 1);
        assert!(addends.len() <= MOST_ADDENDS && x.rows() == y.rows());
        let per_token = [x, y].into_iter().chain(addends);
        let most_tokens = self.rows_per_launch(1, per_token);
        let most_groups = self.stream.gpu().limits.groups;
        for slab in &matrix.slabs {
            let Some(places) = overlap(&slab.places(), &matrix.rows) else { continue };
            // Which rows a token needs is known only on the device if there are several matrices.
            let [first, end] = [places.start, places.end].map(|place| place - matrix.rows.start);
            let quads = if groups == 1 {
                first / QUAD..end.div_ceil(QUAD).min(y.quads())
            } else {
                0..y.quads()
            };
            let stepping = Stepping::of(slab.format, matrix.cols);
            assert!(fusion.norm.is_none() || stepping.pass == "floats");
            self.run_in_teams(quads.len(), x.quads(), |_, teams| {
                let teams = teams.for_few_rows();
                let team_outputs = stepping.team_outputs(teams.team, fusion);
                let most_quads = most_groups.saturating_mul(teams.group_rows * team_outputs);
                let mut launches = Vec::new();
                for tokens in blocks(x.rows(), most_tokens) {
                    for some in blocks(quads.len(), most_quads) {
                        let cols =
                            (quads.start + some.start) * QUAD..(quads.start + some.end) * QUAD;
                        let x = x.slice_rows(&tokens);
                        let added = cols.start..cols.end + (rows_per_output - 1) * y.cols();
                        // A tensor that is never read stands in for an absent one, which saves shaders.
                        let addend = |index: usize| match addends.get(index) {
                            Some(addend) => addend.slice_rows(&tokens).slice_cols(&added),
                            None => x.clone(),
                        };
                        let numbers = tokens.len() * rows_per_output * cols.len() * x.cols();
                        let mut launch = fusion
                            .bound_to(stepping.launch(slab, matrix.cols, teams.team), y)
                            .constant("team_quads", team_outputs * rows_per_output)
                            .uint("first_output", matrix.rows.start + cols.start)
                            .uint("output_quads", some.len())
                            .uint("addends", addends.len())
                            .read("addend0", addend(0))
                            .read("addend1", addend(1))
                            .read("x", x.clone())
                            .write("y", y.slice_rows(&tokens).slice_cols(&cols));
                        if let Some(spans) = spans {
                            launch = launch
                                .read("spans", spans.clone())
                                .uint("first_token", tokens.start)
                                .uint("groups", groups)
                                .uint("rows_each", y.cols());
                        }
                        let launch = launch.moving(slab.format.bytes(numbers));
                        let rows = some.len().div_ceil(team_outputs);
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
            // The second shape is padded, as odd sizes of heads are.
            for (rows, cols) in [(Axis::from(8), Axis::from(256)), (5.into(), Axis::heads(128, 2))]
            {
                let matrix = self.encoded_zeros(&[(rows, format)], cols, Residence::Device);
                let [x, y] = [cols, rows].map(|axis| self.per_token(Dtype::F32, 1, axis.stored()));
                self.matvec(&x, &matrix, None, &[], &y);
                if !rows.is_padded() {
                    let spans = self.per_token(ElementType::U32, 1, QUAD);
                    self.matvec(&x, &matrix, Some(&spans), &[], &y);
                }
            }
        }
        for dtype in Dtype::ALL {
            let parts = [(Axis::from(2 * QUAD), Format::Float(dtype))];
            let matrix = self.encoded_zeros(&parts, 256.into(), Residence::Device);
            let x = self.per_token(Dtype::F32, 1, 256);
            let gain = Gain::Plain(x.clone());
            let norm = Norm { x: x.clone(), gain, bias: None, width: 256, eps: 0.0 };
            let activations = [None, Some(Activation::Silu), Some(Activation::Gelu)];
            for (norm, activation) in iproduct!([None, Some(norm)], activations) {
                let fusion = Fusion { norm, activation };
                let y = self.per_token(Dtype::F32, 1, 2 * QUAD / fusion.rows_per_output());
                self.launch_matvec(&x, &matrix, None, &[], &fusion, &y);
            }
        }
    }
}
