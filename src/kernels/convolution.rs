//! The causal depthwise convolution with SiLU, which starts afresh at each example.

use std::ops::Range;

use super::shader_files::shader;
use super::sizes::QUADS_PER_SUM_GROUP;
use super::{Kernels, Tokens};
use crate::gpu::{Dtype, Launch, Shader, Tensor};
use crate::ranges::blocks;

const CONVOLUTION: Shader = shader!("convolution" after "gates_common", "quads_common");
const FILTER_GRADIENT: Shader = shader!("convolution");
const ROWS_PER_PARTIAL: usize = 64;
/// The shader keeps every tap in registers.
pub const MOST_TAPS: usize = 32;

/// One use of a convolution.
#[derive(Clone)]
pub struct Convolution {
    /// A row for each of `tokens`. In generation, those of earlier tokens come first.
    pub x: Tensor,
    /// The f32 taps of each channel, with that of a token itself last.
    pub weights: Tensor,
    pub taps: usize,
    pub tokens: Tokens,
}

impl Convolution {
    fn launch(&self, shader: Shader, pass: &'static str, rows: &Range<usize>) -> Launch {
        Launch::new(shader)
            .choice("pass", pass)
            .constant("taps", self.taps)
            .read("spans", self.tokens.spans.slice_rows(rows))
            .uint("first", rows.start)
    }

    /// A launch that reads `rows` of the input, and those before them that its taps reach.
    fn reading_input(&self, shader: Shader, pass: &'static str, rows: &Range<usize>) -> Launch {
        let past = self.x.rows() - self.tokens.count();
        let halo = (past + rows.start).min(self.taps - 1);
        self.launch(shader, pass, rows)
            .read("x", self.x.slice_rows(&(past + rows.start - halo..past + rows.end)))
            .uint("halo", halo)
            .uint("past", past)
    }
}

impl Kernels {
    pub fn convolve(&mut self, convolution: &Convolution) -> Tensor {
        let y = self.per_token(self.operands, convolution.tokens.count(), convolution.x.cols());
        self.convolution_pass(convolution, &y, |rows| {
            let launch = convolution.reading_input(CONVOLUTION, "forward", rows);
            launch.write("y", y.slice_rows(rows))
        });
        y
    }

    /// Convolves the next tokens of a text. `tail` holds the last rows of the input so far, and is
    /// brought up to date.
    pub fn convolve_on(&mut self, convolution: &Convolution, tail: &mut Option<Tensor>) -> Tensor {
        let [tokens, cols] = convolution.x.shape();
        let past = tail.as_ref().map_or(0, Tensor::rows);
        let x = self.stream.allocate(Dtype::F32, past + tokens, cols);
        if let Some(tail) = tail {
            self.stream.copy(tail, &x.slice_rows(&(0..past)));
        }
        self.combine(&convolution.x, None, &x.slice_rows(&(past..past + tokens)));
        let kept = x.rows().min(convolution.taps - 1);
        let new_tail = tail.insert(self.stream.allocate(Dtype::F32, kept, cols));
        self.stream.copy(&x.slice_rows(&(x.rows() - kept..x.rows())), new_tail);
        self.convolve(&Convolution { x, ..convolution.clone() })
    }

    /// The gradient of the sums that SiLU was applied to, and that of the input.
    pub fn convolve_backward(&mut self, convolution: &Convolution, dy: &Tensor) -> [Tensor; 2] {
        assert_eq!(convolution.x.shape(), dy.shape());
        let [d_sum, dx] = [(); 2].map(|()| self.per_token(self.operands, dy.rows(), dy.cols()));
        self.convolution_pass(convolution, dy, |rows| {
            let launch = convolution.reading_input(CONVOLUTION, "slope", rows);
            launch.read("dy", dy.slice_rows(rows)).write("d_sum", d_sum.slice_rows(rows))
        });
        self.convolution_pass(convolution, &dx, |rows| {
            let reached = rows.start..dy.rows().min(rows.end + convolution.taps - 1);
            let launch = convolution.launch(CONVOLUTION, "input", rows);
            launch.read("d_sum", d_sum.slice_rows(&reached)).write("dx", dx.slice_rows(rows))
        });
        [d_sum, dx]
    }

    /// A few rows whose sum is the gradient of the weights, laid out as one row.
    pub fn filter_partial_sums(&mut self, convolution: &Convolution, d_sum: &Tensor) -> Tensor {
        let cols = convolution.weights.rows() * convolution.weights.cols();
        let limits = &self.stream.gpu().limits;
        let most_partials = (limits.binding_bytes / (cols * 4)).clamp(1, limits.groups);
        let step = self.convolution_rows(convolution, d_sum).min(most_partials * ROWS_PER_PARTIAL);
        let sums_of = |rows: &Range<usize>| rows.len().div_ceil(ROWS_PER_PARTIAL);
        let room = blocks(d_sum.rows().max(self.token_capacity), step).map(|rows| sums_of(&rows));
        let partials = self.stream.allocate(Dtype::F32, room.sum(), cols);
        let mut done = 0;
        for rows in blocks(d_sum.rows(), step) {
            let count = sums_of(&rows);
            let launch = convolution
                .reading_input(FILTER_GRADIENT, "filter", &rows)
                .read("d_sum", d_sum.slice_rows(&rows))
                .write("partial", partials.slice_rows(&(done..done + count)))
                .uint("rows", rows.len())
                .uint("quads", d_sum.quads());
            self.stream.run(launch.groups([d_sum.quads().div_ceil(QUADS_PER_SUM_GROUP), count, 1]));
            done += count;
        }
        partials.slice_rows(&(0..done))
    }

    /// The most rows for one launch. Half of a binding is left for the rows that the taps reach.
    fn convolution_rows(&self, convolution: &Convolution, other: &Tensor) -> usize {
        let bound = [&convolution.x, &convolution.tokens.spans, other];
        self.rows_per_launch(usize::MAX, bound).div_ceil(2)
    }

    /// Visits every quad of `rows`, which has a row for each token.
    fn convolution_pass(
        &mut self,
        convolution: &Convolution,
        rows: &Tensor,
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        assert_eq!(convolution.weights.rows(), rows.cols());
        for block in blocks(rows.rows(), self.convolution_rows(convolution, rows)) {
            self.for_each_quad(rows.quads(), &[&rows.slice_rows(&block)], |within| {
                launch(&(block.start + within.start..block.start + within.end))
                    .read("weights", convolution.weights.clone())
            });
        }
    }
}
