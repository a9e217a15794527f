//! Norms against the CPU.

use super::matrix::{Matrix, numeric_gradient};
use crate::error::Result;
use crate::gpu::{QUAD, Tensor};
use crate::kernels::{Gain, Kernels, Norm};

const EPS: f32 = 1e-2;

/// Normalises each part of each row, without the gain.
fn normalise(x: &Matrix, width: usize, centered: bool) -> Matrix {
    let mut y = Matrix::zeros(x.rows, x.cols);
    let stored = width.next_multiple_of(QUAD);
    for (x, y) in x.values.chunks(stored).zip(y.values.chunks_mut(stored)) {
        let mean = if centered { x[..width].iter().sum::<f64>() / width as f64 } else { 0.0 };
        let square = x[..width].iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
        let deviation = (square + f64::from(EPS)).sqrt();
        for c in 0..width {
            y[c] = (x[c] - mean) / deviation;
        }
    }
    y
}

/// The inputs of a norm, with the CPU's output and gradients.
pub struct NormCheck {
    width: usize,
    x: Matrix,
    dy: Matrix,
    addend: Matrix,
    gain: Matrix,
    /// LayerNorm has a bias, and RMSNorm has none.
    bias: Option<Matrix>,
    /// What the gradients of the gain and the bias are added to.
    earlier: Matrix,
    y: Matrix,
    dx: Matrix,
    d_gain: Matrix,
    d_bias: Matrix,
}

impl NormCheck {
    /// LayerNorm if `centered`, else RMSNorm, on rows of `parts` parts of `width` numbers.
    pub fn new(tokens: usize, parts: usize, width: usize, centered: bool) -> Self {
        let rows = |seed| {
            let by_part = Matrix::padded(tokens * parts, width, seed);
            Matrix { rows: tokens, cols: by_part.cols * parts, values: by_part.values }
        };
        let [x, dy, addend] = [1, 2, 3].map(rows);
        let [gain, bias, earlier] = [4, 5, 6].map(|seed| Matrix::padded(1, width, seed));
        let forward = |x: &Matrix| {
            let unit = normalise(x, width, centered);
            let shift = f64::from(centered);
            Matrix::from_fn(tokens, x.cols, |t, c| {
                unit[(t, c)] * gain[(0, c % gain.cols)] + shift * bias[(0, c % gain.cols)]
            })
        };
        let y = forward(&x);
        let dx = numeric_gradient(&x, &dy, forward).plus(&addend);

        let column_sums = |term: &dyn Fn(usize) -> f64| {
            let column = |_, c| (c..dy.values.len()).step_by(gain.cols).map(term).sum();
            Matrix::from_fn(1, gain.cols, column).plus(&earlier)
        };
        let unit = normalise(&x, width, centered);
        let d_gain = column_sums(&|at| dy.values[at] * unit.values[at]);
        let d_bias = column_sums(&|at| dy.values[at]);
        let bias = centered.then_some(bias);
        Self { width, x, dy, addend, gain, bias, earlier, y, dx, d_gain, d_bias }
    }

    pub fn run(&self, kernels: &mut Kernels) -> Result<()> {
        let norm = Norm {
            x: self.x.wide(kernels),
            gain: Gain::Plain(self.gain.wide(kernels)),
            bias: self.bias.as_ref().map(|bias| bias.wide(kernels)),
            width: self.width,
            eps: EPS,
        };
        let y = self.x.operand(kernels);
        kernels.norm(&norm, &y);
        self.y.compare(kernels, "the output", &y)?;

        let dy = self.dy.operand(kernels);
        let addend = self.addend.wide(kernels);
        let dx = self.x.wide(kernels);
        let stats = kernels.norm_backward(&norm, &dy, Some(&addend), &dx);
        self.dx.compare(kernels, "the input's gradient", &dx)?;

        let partials = kernels.gain_partial_sums(&dy, &norm, &stats);
        self.compare_sum(kernels, &partials, &self.d_gain)?;
        if self.bias.is_some() {
            let partials = kernels.bias_partial_sums(&dy);
            self.compare_sum(kernels, &partials, &self.d_bias)?;
        }
        Ok(())
    }

    fn compare_sum(&self, kernels: &mut Kernels, partials: &Tensor, right: &Matrix) -> Result<()> {
        let sum = self.earlier.wide(kernels);
        kernels.sum_rows(partials, &sum);
        right.compare(kernels, "a vector's gradient", &sum)
    }
}

/// RMSNorm with one plus its weight and with no weight, each added to a residual stream.
pub fn other_gains(kernels: &mut Kernels) -> Result<()> {
    const WIDTH: usize = 38;
    let [x, dy, residual] = [1, 2, 3].map(|seed| Matrix::padded(9, WIDTH, seed));
    let weight = Matrix::padded(1, WIDTH, 4);
    let plus_one = Gain::PlusOne(weight.wide(kernels));
    for (gain, added) in
        [(plus_one, weight), (Gain::One { cols: x.cols }, Matrix::zeros(1, x.cols))]
    {
        let forward = |x: &Matrix| {
            let unit = normalise(x, WIDTH, false);
            Matrix::from_fn(x.rows, x.cols, |t, c| unit[(t, c)] * (1.0 + added[(0, c)]))
        };
        let norm = Norm { x: x.operand(kernels), gain, bias: None, width: WIDTH, eps: EPS };
        let [addend, y, d_out] = [&residual, &x, &dy].map(|matrix| matrix.wide(kernels));
        kernels.norm_onto(&norm, Some(&addend), &y);
        forward(&x).plus(&residual).compare(kernels, "the output", &y)?;
        let dx = x.operand(kernels);
        kernels.norm_backward(&norm, &d_out, None, &dx);
        numeric_gradient(&x, &dy, forward).compare(kernels, "the input's gradient", &dx)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;
    use crate::kernels::testing::{each_setup, each_variant};
    use crate::kernels::tuning::Operation;

    fn all_shapes(kernels: &mut Kernels) -> Result<()> {
        static CHECKS: LazyLock<Vec<NormCheck>> = LazyLock::new(|| {
            let mut checks = vec![NormCheck::new(170, 5, 6, false)];
            for centered in [false, true] {
                checks.push(NormCheck::new(1, 1, 5, centered));
                checks.push(NormCheck::new(333, 1, 38, centered));
                checks.push(NormCheck::new(2, 1, 1030, centered));
            }
            checks
        });
        CHECKS.iter().try_for_each(|check| check.run(kernels))
    }

    #[test]
    fn both_norms_and_all_their_gradients_match_the_cpu() {
        each_setup(all_shapes);
    }

    #[test]
    fn a_gain_of_one_or_of_one_plus_the_weight_matches_the_cpu() {
        each_setup(other_gains);
    }

    #[test]
    fn every_team_normalises_rows_of_any_width() {
        each_variant(&[Operation::Rows], |kernels, _| all_shapes(kernels));
    }
}
