//! Rotary positions against the CPU.

use std::sync::OnceLock;

use super::matrix::{Matrix, numeric_gradient, packed};
use crate::error::Result;
use crate::gpu::Tensor;
use crate::kernels::{Angles, Heads, Kernels, Rotary};

/// Positions must restart with each example, and values must not be rotated.
pub fn rotate(kernels: &mut Kernels) -> Result<()> {
    let heads = Heads { queries: 3, keys: 1, dim: 10 };
    let frequencies = [1.0, 0.5, 0.125, 0.031_25, 0.001_953_125];
    let lengths = [3, 2000, 17];
    let positions: Vec<_> = lengths.iter().flat_map(|&length| 0..length).collect();
    // A head is stored as 5 numbers, 3 of padding, 5 numbers, 3 of padding.
    let rotate = |x: &Matrix| {
        Matrix::from_fn(x.rows, x.cols, |t, c| match frequencies.get(c % 8) {
            _ if c / 16 >= 4 => x[(t, c)],
            None => 0.0,
            Some(&frequency) => {
                let (sine, cosine) = (positions[t] as f64 * f64::from(frequency)).sin_cos();
                let other = if c % 16 < 8 { -x[(t, c + 8)] } else { x[(t, c - 8)] };
                x[(t, c)] * cosine + other * sine
            }
        })
    };
    let tokens = kernels.upload_tokens(&packed(&lengths, 9, 1));
    let angles = kernels.angles(&Rotary::new(frequencies.to_vec()), &tokens);
    let [x, dy] = [1, 2].map(|seed| Matrix::random(tokens.count(), heads.qkv_cols(), seed));
    let on_device = x.operand(kernels);
    let dy_on_device = dy.wide(kernels);
    let y = kernels.rotate(&on_device, &angles, heads);
    let expected = rotate(&x);
    expected.compare(kernels, "the output", &y)?;
    into_cache(kernels, &on_device, &angles, heads, &expected)?;
    let dx = kernels.rotate_backward(&dy_on_device, &angles, heads);
    // The inputs are always the same, and this takes far longer than the rest of the check.
    static GRADIENT: OnceLock<Matrix> = OnceLock::new();
    GRADIENT.get_or_init(|| numeric_gradient(&x, &dy, rotate)).compare(kernels, "the gradient", &dx)
}

fn into_cache(
    kernels: &mut Kernels,
    qkv: &Tensor,
    angles: &Angles,
    heads: Heads,
    expected: &Matrix,
) -> Result<()> {
    let columns = heads.kv_columns();
    let kv = Matrix::random(expected.rows, columns.len(), 3).operand(kernels);
    let q = kernels.rotate_into_cache(qkv, angles, heads, &kv);
    expected.columns(&(0..columns.start)).compare(kernels, "the queries", &q)?;
    expected.columns(&columns).compare(kernels, "the cache", &kv)
}

/// A part of each head is rotated, with all that long contexts add. The three shapes take the three
/// paths of the shaders: number by number, quad by quad, and whole heads.
pub fn rotate_partly_and_scale(kernels: &mut Kernels) -> Result<()> {
    [(10, 3), (24, 8), (10, 5)].into_iter().try_for_each(|(dim, pairs)| scaled(kernels, dim, pairs))
}

fn scaled(kernels: &mut Kernels, dim: usize, pairs: usize) -> Result<()> {
    let heads = Heads::new(2, 1, dim);
    let frequencies = |first: f32| (0..pairs).map(|i| first / (1 << i) as f32).collect();
    let rotary = Rotary::partial(frequencies(1.0), dim)
        .with_long_frequencies(6, frequencies(0.25))
        .with_attention_factor(1.25)
        .with_query_scale(0.5, 3);
    let lengths = [6, 7, 2];
    let places: Vec<_> = lengths.iter().flat_map(|&n| (0..n).map(move |at| (at, n))).collect();
    let rotate = |x: &Matrix| {
        let mut y = Matrix::from_fn(x.rows, x.cols, |t, c| x[(t, c)]);
        for (t, &(position, length)) in places.iter().enumerate() {
            for head in 0..heads.queries + heads.keys {
                for pair in 0..pairs {
                    let frequency = if length > 6 { 0.25 } else { 1.0 } / f64::from(1 << pair);
                    let (sine, cosine) = (position as f64 * frequency).sin_cos();
                    let [a, b] = [pair, pair + pairs]
                        .map(|number| (t, heads.qkv_axis().place_of(head * dim + number)));
                    y[a] = 1.25 * (x[a] * cosine - x[b] * sine);
                    y[b] = 1.25 * (x[b] * cosine + x[a] * sine);
                }
            }
            for query in &mut y.row_mut(t)[..heads.query_axis().stored()] {
                *query *= 1.0 + 0.5 * (1.0 + (position / 3) as f64).ln();
            }
        }
        y
    };
    let tokens = kernels.upload_tokens(&packed(&lengths, 9, 1));
    let angles = kernels.angles(&rotary, &tokens);
    let [x, dy] =
        [1, 2].map(|seed| {
            let random = Matrix::random(tokens.count(), heads.qkv_cols(), seed);
            let is_padding = |c| c % (heads.head_cols() / 2) >= dim / 2;
            Matrix::from_fn(random.rows, random.cols, |t, c| {
                if is_padding(c) { 0.0 } else { random[(t, c)] }
            })
        });
    let on_device = x.operand(kernels);
    let dy_on_device = dy.wide(kernels);
    let y = kernels.rotate(&on_device, &angles, heads);
    let expected = rotate(&x);
    expected.compare(kernels, "the output", &y)?;
    into_cache(kernels, &on_device, &angles, heads, &expected)?;
    let dx = kernels.rotate_backward(&dy_on_device, &angles, heads);
    numeric_gradient(&x, &dy, rotate).compare(kernels, "the gradient", &dx)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_part_of_a_head_is_rotated_with_the_factors_and_frequencies_of_long_contexts() {
        crate::kernels::testing::each_setup(super::rotate_partly_and_scale);
    }

    #[test]
    fn positions_restart_with_each_example_and_values_are_not_rotated() {
        crate::kernels::testing::each_setup(super::rotate);
    }
}
