//! Cutting the tokens into slabs of a few chunks. Only one slab's matrices exist at a time.

use std::ops::Range;

use super::heads::CHUNK_TOKENS;
use super::{ChunkProducts, DeltaHeads};
use crate::error::Result;
use crate::gpu::{Dtype, Launch, Limits, QUAD, Residence, Shader, Tensor};
use crate::kernels::shader_files::shader;
use crate::kernels::{Kernels, Tokens};
use crate::ranges::blocks;

const KEYS: Shader = shader!("delta_keys" after "rows_common");
const VALUES: Shader = shader!("delta_values" after "quads_common");
const CHUNK: Shader = shader!("delta_chunk");

/// This many chunks of a real model's heads fill a GPU.
const SLAB_CHUNKS: usize = 8;
/// The forms of the queries and keys that `shaders/delta_keys.wgsl` makes.
pub(super) const KEY_FORMS: usize = 5;

/// One use of the gated delta rule.
#[derive(Clone)]
pub struct DeltaRule {
    pub heads: DeltaHeads,
    /// The queries, the keys and the values, of which none is normalised yet.
    pub qkv: Tensor,
    /// The gates b and a.
    pub gates: Tensor,
    /// The logarithm of each head's rate of decay.
    pub log_rate: Tensor,
    /// What is added to each head's a.
    pub bias: Tensor,
    pub tokens: Tokens,
}

impl DeltaRule {
    /// The most tokens of a chunk and of a slab, such that each of a slab's tensors fits a binding.
    pub(super) fn cuts(&self, limits: &Limits) -> [usize; 2] {
        let heads = self.heads;
        let numbers = limits.binding_bytes / size_of::<f32>();
        let widest = (KEY_FORMS * heads.values * heads.key_cols()).max(self.qkv.cols());
        let chunks_of = |chunk: usize| numbers / (chunk * widest.max(2 * heads.values * chunk));
        let mut chunk = CHUNK_TOKENS;
        while chunk > QUAD && chunks_of(chunk) == 0 {
            chunk /= 2;
        }
        let states = numbers / (heads.key_cols() * heads.value_axis().stored());
        [chunk, chunk * chunks_of(chunk).min(states.saturating_sub(1)).clamp(1, SLAB_CHUNKS)]
    }

    pub(super) fn slabs(&self, kernels: &Kernels) -> Result<Vec<Slab>> {
        let [most_chunk, most_tokens] = self.cuts(&kernels.stream.gpu().limits);
        let variant = kernels.tuning.delta_products([most_tokens, self.qkv.cols(), most_chunk])?;
        let slab = |tokens: Range<usize>| {
            let chunk = most_chunk.min(tokens.len().next_multiple_of(QUAD));
            let chunks = tokens.len().div_ceil(chunk);
            let products = ChunkProducts { variant, heads: self.heads.values, chunks };
            Slab { heads: self.heads, tokens, chunk, products, most_chunk, most_tokens }
        };
        Ok(blocks(self.tokens.count(), most_tokens).map(slab).collect())
    }
}

/// Some chunks that follow each other. Tokens that change nothing fill the last of them.
///
/// Every slab takes buffers of the same sizes, so the memory for them is a constant of the model.
pub(super) struct Slab {
    pub heads: DeltaHeads,
    pub tokens: Range<usize>,
    /// The tokens of each chunk.
    pub chunk: usize,
    pub products: ChunkProducts,
    most_chunk: usize,
    most_tokens: usize,
}

impl Slab {
    pub fn chunks(&self) -> usize {
        self.products.chunks
    }

    /// The products of a single chunk.
    pub fn one_chunk(&self) -> ChunkProducts {
        ChunkProducts { chunks: 1, ..self.products }
    }

    /// The rows of one chunk.
    pub fn rows_of(&self, chunk: usize, tensor: &Tensor) -> Tensor {
        tensor.slice_rows(&(chunk * self.chunk..(chunk + 1) * self.chunk))
    }

    /// The rows of its real tokens.
    pub fn unfilled(&self, tensor: &Tensor) -> Tensor {
        tensor.slice_rows(&(0..self.tokens.len()))
    }

    /// The states before `chunks`.
    pub fn states_of(&self, chunks: Range<usize>, states: &Tensor) -> Tensor {
        let rows = self.heads.key_cols();
        states.slice_rows(&(chunks.start * rows..chunks.end * rows))
    }

    /// An f32 tensor with a row for each token, and `cols` for each value head.
    pub fn rows(&self, kernels: &mut Kernels, cols: usize) -> Tensor {
        let room = exactly(kernels, self.most_tokens, self.heads.values * cols);
        room.slice_rows(&(0..self.chunks() * self.chunk))
    }

    /// The same, with zeros in the rows that fill the last chunk.
    pub fn filled_rows(&self, kernels: &mut Kernels, cols: usize) -> Tensor {
        let tensor = self.rows(kernels, cols);
        if self.tokens.len() < tensor.rows() {
            kernels.stream.clear(&tensor.slice_rows(&(self.tokens.len()..tensor.rows())));
        }
        tensor
    }

    /// Room for `count` square matrices for each head of each chunk.
    pub fn squares(&self, kernels: &mut Kernels, count: usize) -> Tensor {
        let room = self.rows(kernels, count * self.most_chunk);
        room.slice_cols(&(0..count * self.heads.values * self.chunk))
    }

    /// Room for the state before each chunk, and after the last.
    pub fn states(&self, kernels: &mut Kernels) -> Tensor {
        let rows = (self.most_tokens / self.most_chunk + 1) * self.heads.key_cols();
        exactly(kernels, rows, self.heads.value_axis().stored())
    }

    /// Runs a pass of `shaders/delta_keys.wgsl`. `bind` gets the slab's rows that a launch takes.
    pub fn visit_keys(
        &self,
        kernels: &mut Kernels,
        pass: &'static str,
        qkv: &Tensor,
        bind: impl Fn(Launch, &Range<usize>) -> Launch,
    ) {
        let DeltaHeads { keys, values, key_dim, .. } = self.heads;
        let x = qkv.slice_rows(&self.tokens).slice_cols(&(0..self.heads.first_value_col()));
        let queries = x.slice_cols(&(0..x.cols() / 2));
        kernels.for_each_row(keys, &[&queries], |rows| {
            let launch = Launch::new(KEYS)
                .choice("pass", pass)
                .read("x", x.slice_rows(rows))
                .uint("key_heads", keys)
                .uint("sharing", values / keys)
                .float("query_scale", (key_dim as f32).sqrt().recip());
            bind(launch, rows)
        });
    }

    /// `y = β x`, where both have a row for each of its real tokens.
    pub fn weigh_values(&self, kernels: &mut Kernels, factors: &Tensor, x: &Tensor, y: &Tensor) {
        kernels.for_each_quad(y.quads(), &[x, y], |rows| {
            Launch::new(VALUES)
                .read("factors", factors.slice_rows(rows))
                .read("x", x.slice_rows(rows))
                .write("y", y.slice_rows(rows))
                .uint("head_quads", self.heads.value_cols() / QUAD)
        });
    }

    /// A launch of `shaders/delta_chunk.wgsl`.
    pub fn chunk_launch(&self, pass: &'static str, factors: &Tensor) -> Launch {
        Launch::new(CHUNK)
            .choice("pass", pass)
            .read("factors", factors.clone())
            .uint("chunk", self.chunk)
            .uint("heads", self.heads.values)
            .groups([self.heads.values, self.chunks(), 1])
    }
}

/// An f32 tensor of a size that recurs exactly.
pub(super) fn exactly(kernels: &mut Kernels, rows: usize, cols: usize) -> Tensor {
    kernels.stream.allocate_exactly(Residence::Device, Dtype::F32, rows, cols)
}

/// The `N` equally wide parts of a tensor.
pub(super) fn side_by_side<const N: usize>(tensor: &Tensor) -> [Tensor; N] {
    let cols = tensor.cols() / N;
    std::array::from_fn(|part| tensor.slice_cols(&(part * cols..(part + 1) * cols)))
}
