//! RMSNorm and LayerNorm, and the sums over tokens that give a vector its gradient.

use super::Kernels;
use super::shader_files::shader;
use super::sizes::{LOOP_ROUNDS, QUADS_PER_SUM_GROUP};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};
use crate::ranges::blocks;

pub(super) const NORM: Shader = shader!("norm" after "rows_common");
const SUM_ROWS: Shader = shader!("sum_rows");
const ROWS_PER_PARTIAL: usize = 64;

/// What a norm multiplies its result by. `W` is a weight.
#[derive(Clone, Copy, Debug)]
pub enum Gain<W> {
    Plain(W),
    /// One plus the weight.
    PlusOne(W),
    /// Nothing. A weight would have `cols` numbers on a device.
    One {
        cols: usize,
    },
}

impl<W> Gain<W> {
    pub fn weight(&self) -> Option<&W> {
        match self {
            Self::Plain(weight) | Self::PlusOne(weight) => Some(weight),
            Self::One { .. } => None,
        }
    }

    pub fn try_map<V, E>(self, convert: impl FnOnce(W) -> Result<V, E>) -> Result<Gain<V>, E> {
        Ok(match self {
            Self::Plain(weight) => Gain::Plain(convert(weight)?),
            Self::PlusOne(weight) => Gain::PlusOne(convert(weight)?),
            Self::One { cols } => Gain::One { cols },
        })
    }
}

/// One use of a norm. A row of `x` may hold several parts as wide as `gain`, such as heads.
#[derive(Clone)]
pub struct Norm {
    pub x: Tensor,
    pub gain: Gain<Tensor>,
    /// A norm with a bias is LayerNorm, and one without is RMSNorm.
    pub bias: Option<Tensor>,
    /// The width of a part without its padding.
    pub width: usize,
    pub eps: f32,
}

impl Norm {
    fn parts(&self) -> usize {
        let cols = match &self.gain {
            Gain::Plain(weight) | Gain::PlusOne(weight) => weight.cols(),
            Gain::One { cols } => *cols,
        };
        assert!(self.x.cols().is_multiple_of(cols));
        self.x.cols() / cols
    }

    fn launch(&self, pass: &'static str) -> Launch {
        Launch::new(NORM)
            .choice("pass", pass)
            .constant("centered", usize::from(self.bias.is_some()))
            .constant("plus_one", usize::from(matches!(self.gain, Gain::PlusOne(_))))
            .read_some("gain", self.gain.weight().cloned())
            .uint("width", self.width)
            .float("eps", self.eps)
    }
}

impl Kernels {
    pub fn norm(&mut self, norm: &Norm, y: &Tensor) {
        self.norm_onto(norm, None, y);
    }

    /// Writes the norm's result plus `addend` to `y`.
    pub fn norm_onto(&mut self, norm: &Norm, addend: Option<&Tensor>, y: &Tensor) {
        let tensors: Vec<_> = [&norm.x, y].into_iter().chain(addend).collect();
        assert!(tensors.iter().all(|tensor| tensor.shape() == y.shape()));
        self.for_each_row(norm.parts(), &tensors, |rows| {
            let launch = norm
                .launch("forward")
                .read_some("bias", norm.bias.clone())
                .read_some("addend", addend.map(|addend| addend.slice_rows(rows)));
            launch.read("x", norm.x.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
    }

    /// Writes the gradient of `x` plus `addend` to `dx`. Returns the statistics that the gain's
    /// gradient needs.
    pub fn norm_backward(
        &mut self,
        norm: &Norm,
        dy: &Tensor,
        addend: Option<&Tensor>,
        dx: &Tensor,
    ) -> Tensor {
        let x = &norm.x;
        assert!(addend.into_iter().chain([dy, dx]).all(|tensor| tensor.shape() == x.shape()));
        let stats = self.per_token(Dtype::F32, x.rows(), norm.parts() * QUAD);
        let tensors: Vec<_> = [x, dy, dx, &stats].into_iter().chain(addend).collect();
        self.for_each_row(norm.parts(), &tensors, |rows| {
            norm.launch("backward")
                .read("x", x.slice_rows(rows))
                .read("dy", dy.slice_rows(rows))
                .read_some("addend", addend.map(|addend| addend.slice_rows(rows)))
                .write("dx", dx.slice_rows(rows))
                .write("stats", stats.slice_rows(rows))
        });
        stats
    }

    /// A few rows whose sum is the gradient of a bias. They are all that W then needs to keep.
    pub fn bias_partial_sums(&mut self, dy: &Tensor) -> Tensor {
        self.partial_sums(dy, None, None)
    }

    /// The same for the gain of `norm`, given the `stats` of its backward pass.
    pub fn gain_partial_sums(&mut self, dy: &Tensor, norm: &Norm, stats: &Tensor) -> Tensor {
        self.partial_sums(dy, Some(norm), Some(stats))
    }

    fn partial_sums(&mut self, dy: &Tensor, norm: Option<&Norm>, stats: Option<&Tensor>) -> Tensor {
        let x = norm.map(|norm| &norm.x);
        let parts = norm.map_or(1, Norm::parts);
        let step = self.rows_per_launch(ROWS_PER_PARTIAL, [dy].into_iter().chain(x).chain(stats));
        let sums_of = |rows: usize| rows.div_ceil(ROWS_PER_PARTIAL);
        let room: usize =
            blocks(dy.rows().max(self.token_capacity), step).map(|rows| sums_of(rows.len())).sum();
        let partials = self.stream.allocate(Dtype::F32, room * parts, dy.cols() / parts);
        let mut done = 0;
        let each = self.stream.gpu().limits.quads_per_invocation;
        for rows in blocks(dy.rows(), step) {
            let count = sums_of(rows.len());
            let launch = Launch::new(SUM_ROWS)
                .choice("pass", "partial")
                .constant("each", each)
                .read("dy", dy.slice_rows(&rows))
                .read_some("x", x.map(|x| x.slice_rows(&rows)))
                .read_some("stats", stats.map(|stats| stats.slice_rows(&rows)))
                .write("partial", partials.slice_rows(&(done..done + count * parts)))
                .uint("rows", rows.len())
                .uint("quads", partials.quads())
                .uint("parts", parts);
            self.stream.run(launch.groups([
                partials.quads().div_ceil(QUADS_PER_SUM_GROUP * each),
                count,
                parts,
            ]));
            done += count * parts;
        }
        partials.slice_rows(&(0..done))
    }

    /// Adds every row of `partials` to `sum`.
    pub fn sum_rows(&mut self, partials: &Tensor, sum: &Tensor) {
        assert_eq!(sum.shape(), [1, partials.cols()]);
        for rows in
            blocks(partials.rows(), self.rows_per_launch(usize::MAX, [partials]).min(LOOP_ROUNDS))
        {
            let launch = Launch::new(SUM_ROWS)
                .choice("pass", "total")
                .read("partial", partials.slice_rows(&rows))
                .change("sum", sum.clone())
                .uint("rows", rows.len())
                .uint("quads", sum.quads());
            self.stream.run(launch.groups([sum.quads().div_ceil(QUADS_PER_SUM_GROUP), 1, 1]));
        }
    }
}
