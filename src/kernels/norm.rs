//! RMSNorm and LayerNorm, and the sums over tokens that give a vector its gradient.

use super::{Kernels, LOOP_ROUNDS, blocks, shader};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

const NORM: Shader = shader!("norm");
const SUM_ROWS: Shader = shader!("sum_rows");
const ROWS_PER_PARTIAL: usize = 64;

/// One use of a norm. A row of `x` may hold several parts as wide as `gain`, such as heads.
#[derive(Clone)]
pub struct Norm {
    pub x: Tensor,
    pub gain: Tensor,
    /// With one it is LayerNorm.
    pub bias: Option<Tensor>,
    /// The width of a part without its padding.
    pub width: usize,
    pub eps: f32,
}

impl Norm {
    fn parts(&self) -> usize {
        self.x.cols() / self.gain.cols()
    }

    fn launch(&self, pass: &'static str) -> Launch {
        assert!(self.x.cols().is_multiple_of(self.gain.cols()));
        Launch::new(NORM)
            .choice("pass", pass)
            .constant("centered", usize::from(self.bias.is_some()))
            .read("gain", self.gain.clone())
            .uint("width", self.width)
            .float("eps", self.eps)
    }
}

impl Kernels {
    pub fn norm(&mut self, norm: &Norm, y: &Tensor) {
        assert_eq!(norm.x.shape(), y.shape());
        self.for_each_row(norm.parts(), &[&norm.x, y], |rows| {
            let launch = norm.launch("forward").read_some("bias", norm.bias.clone());
            launch.read("x", norm.x.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
    }

    /// Writes the gradient of `x` plus `addend` to `dx`. Returns statistics for the gain's.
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

    /// A few rows whose sum is the gradient of a bias, or with a norm and its statistics that of
    /// the gain. They are all that W then needs to keep.
    pub fn partial_sums(&mut self, dy: &Tensor, normed: Option<(&Norm, &Tensor)>) -> Tensor {
        let (x, stats) = normed.map(|(norm, stats)| (&norm.x, stats)).unzip();
        let parts = normed.map_or(1, |(norm, _)| norm.parts());
        let step = self.rows_per_launch(ROWS_PER_PARTIAL, [dy].into_iter().chain(x).chain(stats));
        let sums_of = |rows: usize| rows.div_ceil(ROWS_PER_PARTIAL);
        let room: usize =
            blocks(dy.rows().max(self.token_capacity), step).map(|rows| sums_of(rows.len())).sum();
        let (partials, mut done) =
            (self.stream.allocate(Dtype::F32, room * parts, dy.cols() / parts), 0);
        for rows in blocks(dy.rows(), step) {
            let count = sums_of(rows.len());
            let launch = Launch::new(SUM_ROWS)
                .choice("pass", "partial")
                .read("dy", dy.slice_rows(&rows))
                .read_some("x", x.map(|x| x.slice_rows(&rows)))
                .read_some("stats", stats.map(|stats| stats.slice_rows(&rows)))
                .write("partial", partials.slice_rows(&(done..done + count * parts)))
                .uint("rows", rows.len())
                .uint("quads", partials.quads())
                .uint("parts", parts);
            self.stream.run(launch.groups([partials.quads().div_ceil(32), count, parts]));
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
                .write("sum", sum.clone())
                .uint("rows", rows.len())
                .uint("quads", sum.quads());
            self.stream.run(launch.groups([sum.quads().div_ceil(32), 1, 1]));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Matrix, each_setup, numeric_gradient};
    use super::*;

    const EPS: f32 = 1e-2;

    /// Each part of each row, before the gain.
    fn normalise(x: &Matrix, width: usize, centered: bool) -> Matrix {
        let mut y = Matrix::zeros(x.rows, x.cols);
        let stored = width.next_multiple_of(QUAD);
        for (x, y) in x.values.chunks(stored).zip(y.values.chunks_mut(stored)) {
            let mean = if centered { x[..width].iter().sum::<f64>() / width as f64 } else { 0.0 };
            let square = x[..width].iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
            (0..width).for_each(|c| y[c] = (x[c] - mean) / (square + f64::from(EPS)).sqrt());
        }
        y
    }

    fn check(kernels: &mut Kernels, tokens: usize, parts: usize, width: usize, centered: bool) {
        let rows = |seed| {
            let by_part = Matrix::padded(tokens * parts, width, seed);
            Matrix { rows: tokens, cols: by_part.cols * parts, values: by_part.values }
        };
        let [x, dy, addend] = [1, 2, 3].map(rows);
        let [gain, bias, earlier] = [4, 5, 6].map(|seed| Matrix::padded(1, width, seed));
        let forward = |x: &Matrix| {
            let (unit, shift) = (normalise(x, width, centered), f64::from(centered));
            Matrix::from_fn(tokens, x.cols, |t, c| {
                unit[(t, c)] * gain[(0, c % gain.cols)] + shift * bias[(0, c % gain.cols)]
            })
        };
        let on_device = centered.then(|| bias.wide(kernels));
        let norm =
            Norm { x: x.wide(kernels), gain: gain.wide(kernels), bias: on_device, width, eps: EPS };
        let y = x.operand(kernels);
        kernels.norm(&norm, &y);
        forward(&x).assert_matches(kernels, &y);

        let (dy_on_device, addend_on_device, dx) =
            (dy.operand(kernels), addend.wide(kernels), x.wide(kernels));
        let stats = kernels.norm_backward(&norm, &dy_on_device, Some(&addend_on_device), &dx);
        numeric_gradient(&x, &dy, forward).plus(&addend).assert_matches(kernels, &dx);

        let unit = normalise(&x, width, centered);
        for normed in [Some((&norm, &stats))].into_iter().chain(centered.then_some(None)) {
            let (partials, sum) =
                (kernels.partial_sums(&dy_on_device, normed), earlier.wide(kernels));
            kernels.sum_rows(&partials, &sum);
            let term =
                |at: usize| dy.values[at] * if normed.is_some() { unit.values[at] } else { 1.0 };
            let column = |_, c| (c..dy.values.len()).step_by(gain.cols).map(term).sum();
            Matrix::from_fn(1, gain.cols, column).plus(&earlier).assert_matches(kernels, &sum);
        }
    }

    #[test]
    fn both_norms_and_all_their_gradients_match_the_cpu() {
        each_setup(|kernels| {
            for centered in [false, true] {
                check(kernels, 1, 1, 5, centered);
                check(kernels, 333, 1, 38, centered);
                check(kernels, 2, 1, 1030, centered);
            }
            check(kernels, 170, 5, 6, false);
        });
    }
}
