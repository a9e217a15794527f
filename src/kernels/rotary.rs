//! Rotary positions.

use std::sync::{Arc, Mutex};

use super::{Axis, Heads, Kernels, Tokens, shader};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};
use crate::threads::lock;

const ROTARY: Shader = shader!("rotary");

/// The frequencies of rotary positions. Clones share one table of sines and cosines.
#[derive(Clone, Debug)]
pub struct Rotary(Arc<Table>);

#[derive(Debug)]
struct Table {
    frequencies: Vec<f32>,
    /// For each position met so far, a head's worth of cosines and sines.
    rows: Mutex<Vec<f32>>,
}

impl Rotary {
    /// Pair `i` of a head turns by `frequencies[i]` radians for each position.
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self(Arc::new(Table { frequencies, rows: Mutex::default() }))
    }

    pub(crate) fn head_dim(&self) -> usize {
        2 * self.0.frequencies.len()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Kernels {
    /// Each token's cosines and sines, counting positions from the start of its example.
    pub fn angles(&mut self, rotary: &Rotary, tokens: &Tokens) -> Tensor {
        let width = Axis::heads(1, rotary.head_dim()).stored();
        let mut values = Vec::with_capacity(tokens.count() * width);
        let mut table = lock(&rotary.0.rows);
        for example in tokens.packed.examples() {
            let positions = tokens.packed.past()..tokens.packed.past() + example.len();
            for position in table.len() / width..positions.end {
                let mut row = vec![0.0; width];
                for (pair, frequency) in rotary.0.frequencies.iter().enumerate() {
                    // The angle is rounded to f32, as it was when the model was trained.
                    let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
                    (row[pair], row[width / 2 + pair]) = (cosine as f32, sine as f32);
                }
                table.extend(row);
            }
            values.extend_from_slice(&table[positions.start * width..positions.end * width]);
        }
        drop(table);
        let angles = self.per_token(Dtype::F32, tokens.count(), width);
        self.stream.upload(&angles, bytemuck::cast_slice(&values));
        angles
    }

    /// Turns the queries and keys of `qkv`.
    pub fn rotate(&mut self, qkv: &Tensor, angles: &Tensor, heads: Heads) -> Tensor {
        self.turn(qkv, angles, heads, 1.0)
    }

    pub fn rotate_backward(&mut self, dy: &Tensor, angles: &Tensor, heads: Heads) -> Tensor {
        self.turn(dy, angles, heads, -1.0)
    }

    fn turn(&mut self, x: &Tensor, angles: &Tensor, heads: Heads, direction: f32) -> Tensor {
        assert_eq!(x.cols(), heads.qkv_cols());
        assert_eq!(angles.shape(), [x.rows(), heads.head_cols()]);
        let y = self.per_token(self.operands, x.rows(), x.cols());
        self.for_each_quad(x.quads() / 2, &[x, &y, angles], |rows| {
            Launch::new(ROTARY)
                .constant("half", heads.head_cols() / QUAD / 2)
                .read("x", x.slice_rows(rows))
                .read("angles", angles.slice_rows(rows))
                .write("y", y.slice_rows(rows))
                .uint("turned_heads", heads.queries + heads.keys)
                .float("direction", direction)
        });
        y
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Matrix, each_setup, numeric_gradient, packed};
    use super::*;

    #[test]
    fn positions_restart_with_each_example_and_values_do_not_turn() {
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
        each_setup(|kernels| {
            let tokens = kernels.upload_tokens(&packed(&lengths, 9, 1));
            let angles = kernels.angles(&Rotary::new(frequencies.to_vec()), &tokens);
            let [x, dy] = [1, 2].map(|seed| Matrix::random(tokens.count(), heads.qkv_cols(), seed));
            let (on_device, dy_on_device) = (x.operand(kernels), dy.wide(kernels));
            let y = kernels.rotate(&on_device, &angles, heads);
            rotate(&x).assert_matches(kernels, &y);
            let dx = kernels.rotate_backward(&dy_on_device, &angles, heads);
            numeric_gradient(&x, &dy, rotate).assert_matches(kernels, &dx);
        });
    }
}
