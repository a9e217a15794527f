//! Rotary positions against the CPU.

use std::sync::OnceLock;

use super::matrix::{Matrix, numeric_gradient, packed};
use crate::error::Result;
use crate::kernels::{Heads, Kernels, Rotary};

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
    rotate(&x).compare(kernels, "the output", &y)?;
    let dx = kernels.rotate_backward(&dy_on_device, &angles, heads);
    // The inputs are always the same, and this takes far longer than the rest of the check.
    static GRADIENT: OnceLock<Matrix> = OnceLock::new();
    GRADIENT.get_or_init(|| numeric_gradient(&x, &dy, rotate)).compare(kernels, "the gradient", &dx)
}

#[cfg(test)]
mod tests {
    #[test]
    fn positions_restart_with_each_example_and_values_are_not_rotated() {
        crate::kernels::testing::each_setup(super::rotate);
    }
}
