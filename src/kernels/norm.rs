//! RMSNorm.

use super::{Kernels, LOOP_ROUNDS, blocks, shader};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

const RMS_NORM: Shader = shader!("rms_norm");
const SUM_ROWS: Shader = shader!("sum_rows");
const ROWS_PER_PARTIAL: usize = 64;

/// One use of a norm.
#[derive(Clone)]
pub struct Norm {
    pub x: Tensor,
    pub weight: Tensor,
    /// The width of `x` without its padding.
    pub width: usize,
    pub eps: f32,
}

impl Norm {
    fn launch(&self, pass: &'static str) -> Launch {
        assert_eq!(self.weight.shape(), [1, self.x.cols()]);
        let launch = Launch::new(RMS_NORM).choice("pass", pass).read("weight", self.weight.clone());
        launch.float("width", self.width as f32).float("eps", self.eps)
    }
}

impl Kernels {
    pub fn rms_norm(&mut self, norm: &Norm) -> Tensor {
        let x = &norm.x;
        let y = self.per_token(self.operands, x.rows(), x.cols());
        self.for_each_row(&[x, &y], |rows| {
            norm.launch("forward").read("x", x.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
        y
    }

    /// The gradient of `x` plus `addend`, and a few rows whose sum is the weight's gradient.
    pub fn rms_norm_backward(
        &mut self,
        norm: &Norm,
        dy: &Tensor,
        addend: Option<&Tensor>,
    ) -> (Tensor, Tensor) {
        let x = &norm.x;
        assert!(addend.into_iter().chain([dy]).all(|tensor| tensor.shape() == x.shape()));
        let dx = self.per_token(x.dtype(), x.rows(), x.cols());
        let scales = self.per_token(Dtype::F32, x.rows(), QUAD);
        let tensors: Vec<_> = [x, dy, &dx, &scales].into_iter().chain(addend).collect();
        self.for_each_row(&tensors, |rows| {
            norm.launch("input")
                .read("x", x.slice_rows(rows))
                .read("dy", dy.slice_rows(rows))
                .read_some("addend", addend.map(|addend| addend.slice_rows(rows)))
                .write("dx", dx.slice_rows(rows))
                .write("scales", scales.slice_rows(rows))
        });

        let step = self.rows_per_launch(ROWS_PER_PARTIAL, tensors);
        let partials_for =
            |tokens| blocks(tokens, step).map(|rows| rows.len().div_ceil(ROWS_PER_PARTIAL)).sum();
        let room = partials_for(x.rows().max(self.token_capacity));
        let partials = self.stream.allocate(Dtype::F32, room, x.cols());
        let mut done = 0;
        for rows in blocks(x.rows(), step) {
            let count = rows.len().div_ceil(ROWS_PER_PARTIAL);
            let launch = Launch::new(RMS_NORM)
                .choice("pass", "weight")
                .read("x", x.slice_rows(&rows))
                .read("dy", dy.slice_rows(&rows))
                .read("scales", scales.slice_rows(&rows))
                .write("partial", partials.slice_rows(&(done..done + count)))
                .uint("rows", rows.len())
                .uint("quads", x.quads());
            self.stream.run(launch.groups([x.quads().div_ceil(32), count, 1]));
            done += count;
        }
        (dx, partials.slice_rows(&(0..done)))
    }

    /// Adds every row of `x` to `sum`.
    pub fn sum_rows(&mut self, x: &Tensor, sum: &Tensor) {
        assert_eq!(sum.shape(), [1, x.cols()]);
        for rows in blocks(x.rows(), self.rows_per_launch(usize::MAX, [x]).min(LOOP_ROUNDS)) {
            let launch =
                Launch::new(SUM_ROWS).read("x", x.slice_rows(&rows)).write("sum", sum.clone());
            let launch = launch.uint("rows", rows.len()).uint("quads", x.quads());
            self.stream.run(launch.groups([x.quads().div_ceil(32), 1, 1]));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Matrix, each_setup, numeric_gradient};
    use super::*;

    const EPS: f32 = 1e-2;

    fn rms_norm(x: &Matrix, weight: &Matrix, width: usize) -> Matrix {
        let squares = |t| x.row(t).iter().map(|x| x * x).sum::<f64>();
        let rms: Vec<_> =
            (0..x.rows).map(|t| (squares(t) / width as f64 + f64::from(EPS)).sqrt()).collect();
        Matrix::from_fn(x.rows, x.cols, |t, c| x[(t, c)] / rms[t] * weight[(0, c)])
    }

    #[test]
    fn the_norm_and_both_gradients_match_the_cpu() {
        each_setup(|kernels| {
            for (tokens, width) in [(1, 5), (333, 70), (3, 1030)] {
                let [x, dy, addend] = [1, 2, 3].map(|seed| Matrix::padded(tokens, width, seed));
                let [weight, earlier] = [4, 5].map(|seed| Matrix::padded(1, width, seed));
                let norm =
                    Norm { x: x.wide(kernels), weight: weight.wide(kernels), width, eps: EPS };
                let y = kernels.rms_norm(&norm);
                rms_norm(&x, &weight, width).assert_matches(kernels, &y);

                let (dy_on_device, addend_on_device) = (dy.operand(kernels), addend.wide(kernels));
                let (dx, partials) =
                    kernels.rms_norm_backward(&norm, &dy_on_device, Some(&addend_on_device));
                let expected = numeric_gradient(&x, &dy, |x| rms_norm(x, &weight, width));
                expected.plus(&addend).assert_matches(kernels, &dx);

                let d_weight = earlier.wide(kernels);
                kernels.sum_rows(&partials, &d_weight);
                let unit = rms_norm(&x, &Matrix::from_fn(1, x.cols, |_, _| 1.0), width);
                let sum = |_, c| (0..tokens).map(|t| unit[(t, c)] * dy[(t, c)]).sum();
                Matrix::from_fn(1, x.cols, sum).plus(&earlier).assert_matches(kernels, &d_weight);
            }
        });
    }
}
