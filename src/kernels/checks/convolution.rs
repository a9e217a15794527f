//! The causal convolution against the CPU.

use std::ops::Range;

use super::gate::sigmoid;
use super::matrix::{Matrix, packed};
use crate::error::Result;
use crate::kernels::{Convolution, Kernels, Packed};

const CHANNELS: usize = 44;

/// Calls `visit` with each token, each token that it sees, and the tap between them.
fn each_pair(examples: &[Range<usize>], taps: usize, mut visit: impl FnMut(usize, usize, usize)) {
    for example in examples {
        for token in example.clone() {
            for back in 0..taps.min(token - example.start + 1) {
                visit(token, token - back, taps - 1 - back);
            }
        }
    }
}

/// The sums that SiLU is applied to.
fn sums(x: &Matrix, weights: &Matrix, examples: &[Range<usize>], taps: usize) -> Matrix {
    let mut sums = Matrix::zeros(x.rows, x.cols);
    each_pair(examples, taps, |token, seen, tap| {
        (0..x.cols).for_each(|c| sums[(token, c)] += weights[(c, tap)] * x[(seen, c)]);
    });
    sums
}

fn silu(x: &Matrix) -> Matrix {
    Matrix { values: x.values.iter().map(|&x| x * sigmoid(x)).collect(), ..*x }
}

/// The output and both gradients, for examples of these `lengths`.
pub fn whole(kernels: &mut Kernels, lengths: &[usize], taps: usize) -> Result<()> {
    let packed = packed(lengths, 2, 1);
    let [x, dy] = [1, 2].map(|seed| Matrix::random(packed.ids().len(), CHANNELS, seed));
    let [weights, earlier] = [3, 4].map(|seed| Matrix::padded(CHANNELS, taps, seed));
    let sums = sums(&x, &weights, packed.examples(), taps);
    let mut dx = Matrix::zeros(x.rows, x.cols);
    let mut d_weights = earlier.clone();
    each_pair(packed.examples(), taps, |token, seen, tap| {
        for c in 0..CHANNELS {
            let sum = sums[(token, c)];
            let d_sum = dy[(token, c)] * sigmoid(sum) * (1.0 + sum * sigmoid(-sum));
            dx[(seen, c)] += d_sum * weights[(c, tap)];
            d_weights[(c, tap)] += d_sum * x[(seen, c)];
        }
    });

    let tokens = kernels.upload_tokens(&packed);
    let convolution =
        Convolution { x: x.operand(kernels), weights: weights.wide(kernels), taps, tokens };
    let y = kernels.convolve(&convolution);
    silu(&sums).compare(kernels, "the output", &y)?;
    let dy = dy.operand(kernels);
    let [d_sum, found] = kernels.convolve_backward(&convolution, &dy);
    dx.compare(kernels, "the input's gradient", &found)?;
    let partials = kernels.filter_partial_sums(&convolution, &d_sum);
    let found = earlier.wide(kernels);
    kernels.sum_rows(&partials, &found.reshaped(1));
    d_weights.compare(kernels, "the filter's gradient", &found)
}

/// One text that goes through in `pieces`, with its tail kept between them.
pub fn in_pieces(kernels: &mut Kernels, pieces: &[Range<usize>], taps: usize) -> Result<()> {
    let text = 0..pieces[pieces.len() - 1].end;
    let x = Matrix::random(text.end, CHANNELS, 1);
    let weights = Matrix::padded(CHANNELS, taps, 2);
    let right = silu(&sums(&x, &weights, &[text], taps));
    let x = x.operand(kernels);
    let weights = weights.wide(kernels);
    let mut found = Matrix::zeros(right.rows, CHANNELS);
    let mut tail = None;
    for piece in pieces {
        let tokens = kernels.upload_tokens(&Packed::continuing(piece.start, &vec![0; piece.len()]));
        let own = Convolution { x: x.slice_rows(piece), weights: weights.clone(), taps, tokens };
        let y = kernels.convolve_on(&own, &mut tail);
        let y = Matrix::read(kernels, &y)?.values;
        found.values[piece.start * CHANNELS..][..y.len()].copy_from_slice(&y);
    }
    right.compare_with(kernels, "the cached convolution", &found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Dtype;
    use crate::kernels::testing::{each_setup, plain_kernels};

    #[test]
    fn the_convolution_starts_afresh_at_each_example_and_has_the_cpus_gradients() {
        each_setup(|kernels| whole(kernels, &[63, 1, 2, 64, 171], 4));
    }

    #[test]
    fn any_number_of_taps_works_whole_and_in_pieces() {
        let kernels = &mut plain_kernels(Dtype::F32);
        for taps in [1, 6] {
            whole(kernels, &[3, 70], taps).unwrap();
            in_pieces(kernels, &[0..2, 2..3, 3..20, 20..21], taps).unwrap();
        }
    }
}
