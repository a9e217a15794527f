//! Norms against the CPU.

use super::matrix::{Matrix, numeric_gradient};
use crate::error::Result;
use crate::gpu::QUAD;
use crate::kernels::{Kernels, Norm};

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

/// LayerNorm if `centered`, else RMSNorm, with all gradients.
pub fn norm(
    kernels: &mut Kernels,
    tokens: usize,
    parts: usize,
    width: usize,
    centered: bool,
) -> Result<()> {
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
    forward(&x).compare(kernels, "the output", &y)?;

    let (dy_on_device, addend_on_device, dx) =
        (dy.operand(kernels), addend.wide(kernels), x.wide(kernels));
    let stats = kernels.norm_backward(&norm, &dy_on_device, Some(&addend_on_device), &dx);
    numeric_gradient(&x, &dy, forward).plus(&addend).compare(
        kernels,
        "the input's gradient",
        &dx,
    )?;

    let unit = normalise(&x, width, centered);
    for normed in [Some((&norm, &stats))].into_iter().chain(centered.then_some(None)) {
        let (partials, sum) = (kernels.partial_sums(&dy_on_device, normed), earlier.wide(kernels));
        kernels.sum_rows(&partials, &sum);
        let term = |at: usize| dy.values[at] * if normed.is_some() { unit.values[at] } else { 1.0 };
        let column = |_, c| (c..dy.values.len()).step_by(gain.cols).map(term).sum();
        Matrix::from_fn(1, gain.cols, column).plus(&earlier).compare(
            kernels,
            "a vector's gradient",
            &sum,
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{each_setup, each_variant};
    use crate::kernels::tuning::Job;

    fn all_shapes(kernels: &mut Kernels) -> Result<()> {
        for centered in [false, true] {
            norm(kernels, 1, 1, 5, centered)?;
            norm(kernels, 333, 1, 38, centered)?;
            norm(kernels, 2, 1, 1030, centered)?;
        }
        norm(kernels, 170, 5, 6, false)
    }

    #[test]
    fn both_norms_and_all_their_gradients_match_the_cpu() {
        each_setup(all_shapes);
    }

    #[test]
    fn every_team_normalises_rows_of_any_width() {
        each_variant(&[Job::Rows], |kernels, _| all_shapes(kernels));
    }
}
