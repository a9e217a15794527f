//! Rotary positions.

use std::sync::{Arc, Mutex};

use super::shader_files::shader;
use super::{Axis, Heads, Kernels, Tokens};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};
use crate::threads::lock;

const ROTARY: Shader = shader!("rotary" after "quads_common");
const HEADS_PER_INVOCATION: usize = 4;

/// The frequencies of rotary positions. Clones share one table of sines and cosines.
#[derive(Clone, Debug)]
pub struct Rotary(Arc<AngleTable>);

#[derive(Debug)]
struct AngleTable {
    frequencies: Vec<f32>,
    /// For each position met so far, a head's worth of cosines and sines.
    rows: Mutex<Vec<f32>>,
}

impl Rotary {
    /// Pair `i` of a head is rotated by `frequencies[i]` radians for each position.
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self(Arc::new(AngleTable { frequencies, rows: Mutex::default() }))
    }

    pub(crate) fn head_dim(&self) -> usize {
        2 * self.0.frequencies.len()
    }

    /// Whether both are clones of one value.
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
                    row[pair] = cosine as f32;
                    row[width / 2 + pair] = sine as f32;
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

    /// Rotates the queries and keys of `qkv`, and copies its values.
    pub fn rotate(&mut self, qkv: &Tensor, angles: &Tensor, heads: Heads) -> Tensor {
        self.rotate_in_direction(qkv, angles, heads, 1.0)
    }

    pub fn rotate_backward(&mut self, dy: &Tensor, angles: &Tensor, heads: Heads) -> Tensor {
        self.rotate_in_direction(dy, angles, heads, -1.0)
    }

    fn rotate_in_direction(
        &mut self,
        x: &Tensor,
        angles: &Tensor,
        heads: Heads,
        direction: f32,
    ) -> Tensor {
        assert_eq!(x.cols(), heads.qkv_cols());
        assert_eq!(angles.shape(), [x.rows(), heads.head_cols()]);
        let y = self.per_token(self.operands, x.rows(), x.cols());
        let count = x.cols() / heads.head_cols();
        let half = heads.head_cols() / QUAD / 2;
        self.for_each_quad(count.div_ceil(HEADS_PER_INVOCATION) * half, &[x, &y, angles], |rows| {
            Launch::new(ROTARY)
                .constant("half", half)
                .constant("each", HEADS_PER_INVOCATION)
                .uint("heads", count)
                .read("x", x.slice_rows(rows))
                .read("angles", angles.slice_rows(rows))
                .write("y", y.slice_rows(rows))
                .uint("turned_heads", heads.queries + heads.keys)
                .float("direction", direction)
        });
        y
    }
}
