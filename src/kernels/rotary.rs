//! Rotary positions.

use std::sync::{Arc, Mutex};

use super::shader_files::shader;
use super::{Axis, Heads, Kernels, Tokens};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};
use crate::threads::lock;

const ROTARY: Shader = shader!("rotary" after "quads_common", "rotary_common");
const PARTIAL_ROTARY: Shader = shader!("rotary_partial" after "quads_common", "rotary_common");
const HEADS_PER_INVOCATION: usize = 4;

/// The frequencies of rotary positions. Clones share one table of sines and cosines.
#[derive(Clone, Debug)]
pub struct Rotary(Arc<AngleTables>);

#[derive(Debug)]
struct AngleTables {
    settings: RotarySettings,
    /// A row of [`Angles`] for each position met so far, at the usual and at the long frequencies.
    rows: Mutex<[Vec<f32>; 2]>,
}

#[derive(Clone, Debug)]
struct RotarySettings {
    frequencies: Vec<f32>,
    head_dim: usize,
    attention_factor: f32,
    long: Option<LongFrequencies>,
    query_scale: Option<QueryScale>,
}

#[derive(Clone, Debug)]
struct LongFrequencies {
    beyond: usize,
    frequencies: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
struct QueryScale {
    beta: f32,
    period: usize,
}

/// What rotating a microbatch takes.
#[derive(Clone)]
pub struct Angles {
    /// For each token: the cosines, the sines, and if queries are scaled a quad with their factor.
    pub(super) rows: Tensor,
    pub(super) pairs: usize,
    pub(super) scales_queries: bool,
}

impl Rotary {
    /// Pair `i` of a head is rotated by `frequencies[i]` radians for each position.
    pub fn new(frequencies: Vec<f32>) -> Self {
        let head_dim = 2 * frequencies.len();
        Self::partial(frequencies, head_dim)
    }

    /// Rotates only the first numbers of a head of `head_dim`. With n frequencies, number `i` is
    /// paired with number `i + n`, and those from `2 n` on stay as they are.
    pub fn partial(frequencies: Vec<f32>, head_dim: usize) -> Self {
        Self::of(RotarySettings {
            frequencies,
            head_dim,
            attention_factor: 1.0,
            long: None,
            query_scale: None,
        })
    }

    /// Multiplies the cosines and sines by `attention_factor`, as YaRN and longrope do.
    pub fn with_attention_factor(self, attention_factor: f32) -> Self {
        Self::of(RotarySettings { attention_factor, ..self.0.settings.clone() })
    }

    /// An example of more than `beyond` tokens takes these frequencies at all of its positions, as
    /// in longrope.
    pub fn with_long_frequencies(self, beyond: usize, frequencies: Vec<f32>) -> Self {
        let long = Some(LongFrequencies { beyond, frequencies });
        Self::of(RotarySettings { long, ..self.0.settings.clone() })
    }

    /// Multiplies the queries at each position by `1 + beta ln(1 + floor(position / period))`.
    pub fn with_query_scale(self, beta: f32, period: usize) -> Self {
        let query_scale = Some(QueryScale { beta, period });
        Self::of(RotarySettings { query_scale, ..self.0.settings.clone() })
    }

    fn of(settings: RotarySettings) -> Self {
        Self(Arc::new(AngleTables { settings, rows: Mutex::default() }))
    }

    pub(crate) fn check(&self, heads: Heads) -> Result<()> {
        let RotarySettings { frequencies, head_dim, long, query_scale, .. } = &self.0.settings;
        let pairs = frequencies.len();
        let long_pairs = long.as_ref().map_or(pairs, |long| long.frequencies.len());
        let fault = if *head_dim != heads.dim || !(1..=head_dim / 2).contains(&pairs) {
            format!("{pairs} rotary frequencies do not suit {heads:?}")
        } else if long_pairs != pairs {
            format!("there are {pairs} rotary frequencies, but {long_pairs} for long examples")
        } else if query_scale.is_some_and(|scale| scale.period == 0) {
            "the scale on queries needs a period of at least one position".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::input(fault))
    }

    /// Whether a text that grows from `past` tokens to `length` changes its frequencies, so that all
    /// that was computed of it is out of date.
    pub(crate) fn changes_between(&self, past: usize, length: usize) -> bool {
        let settings = &self.0.settings;
        past > 0 && settings.long_for(past).is_some() != settings.long_for(length).is_some()
    }

    /// Whether both are clones of one value.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl RotarySettings {
    /// The long frequencies, if an example of `length` takes them.
    fn long_for(&self, length: usize) -> Option<&[f32]> {
        self.long.as_ref().filter(|long| length > long.beyond).map(|long| &long.frequencies[..])
    }

    /// Where the sines start in a row of [`Angles`].
    fn first_sine(&self) -> usize {
        Axis::from(self.frequencies.len()).stored()
    }

    fn row_width(&self) -> usize {
        2 * self.first_sine() + self.query_scale.map_or(0, |_| QUAD)
    }

    fn row(&self, frequencies: &[f32], position: usize) -> Vec<f32> {
        let mut row = vec![0.0; self.row_width()];
        for (pair, frequency) in frequencies.iter().enumerate() {
            // The angle is rounded to f32, as it was when the model was trained.
            let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
            row[pair] = cosine as f32 * self.attention_factor;
            row[self.first_sine() + pair] = sine as f32 * self.attention_factor;
        }
        if let Some(QueryScale { beta, period }) = self.query_scale {
            row[2 * self.first_sine()] = 1.0 + beta * ((position / period) as f32).ln_1p();
        }
        row
    }
}

impl Kernels {
    /// Each token's cosines and sines, counting positions from the start of its example.
    pub fn angles(&mut self, rotary: &Rotary, tokens: &Tokens) -> Angles {
        let settings = &rotary.0.settings;
        let width = settings.row_width();
        let mut values = Vec::with_capacity(tokens.count() * width);
        let mut tables = lock(&rotary.0.rows);
        for (example, row_length) in
            tokens.packed.examples().iter().zip(tokens.packed.row_lengths())
        {
            let positions = tokens.packed.past()..tokens.packed.past() + example.len();
            let long = settings.long_for(positions.start + row_length);
            let table = &mut tables[usize::from(long.is_some())];
            for position in table.len() / width..positions.end {
                table.extend(settings.row(long.unwrap_or(&settings.frequencies), position));
            }
            values.extend_from_slice(&table[positions.start * width..positions.end * width]);
        }
        drop(tables);
        let rows = self.per_token(Dtype::F32, tokens.count(), width);
        self.stream.upload(&rows, bytemuck::cast_slice(&values));
        Angles {
            rows,
            pairs: settings.frequencies.len(),
            scales_queries: settings.query_scale.is_some(),
        }
    }

    /// Rotates the queries and keys of `qkv`, and copies its values.
    pub fn rotate(&mut self, qkv: &Tensor, angles: &Angles, heads: Heads) -> Tensor {
        self.rotate_in_direction(qkv, angles, heads, 1.0, None)
    }

    /// Like [`rotate`](Self::rotate), but the keys and values go to `kv`. This returns the queries.
    pub(super) fn rotate_into_cache(
        &mut self,
        qkv: &Tensor,
        angles: &Angles,
        heads: Heads,
        kv: &Tensor,
    ) -> Tensor {
        self.rotate_in_direction(qkv, angles, heads, 1.0, Some(kv))
    }

    pub fn rotate_backward(&mut self, dy: &Tensor, angles: &Angles, heads: Heads) -> Tensor {
        self.rotate_in_direction(dy, angles, heads, -1.0, None)
    }

    fn rotate_in_direction(
        &mut self,
        x: &Tensor,
        angles: &Angles,
        heads: Heads,
        direction: f32,
        kv: Option<&Tensor>,
    ) -> Tensor {
        assert_eq!(x.shape(), [angles.rows.rows(), heads.qkv_cols()]);
        let y = self.per_token(self.operands, x.rows(), x.cols() - kv.map_or(0, Tensor::cols));
        let count = x.cols() / heads.head_cols();
        let half = heads.head_cols() / QUAD / 2;
        let is_whole = 2 * angles.pairs == heads.dim;
        let visits = if is_whole { count.div_ceil(HEADS_PER_INVOCATION) * half } else { x.quads() };
        let tensors: Vec<_> = [x, &y, &angles.rows].into_iter().chain(kv).collect();
        self.for_each_quad(visits, &tensors, |rows| {
            let launch = if is_whole {
                Launch::new(ROTARY).constant("each", HEADS_PER_INVOCATION).uint("heads", count)
            } else {
                Launch::new(PARTIAL_ROTARY)
                    .constant("half_numbers", heads.dim / 2)
                    .constant("pairs", angles.pairs)
                    .constant("pair_quads", angles.pairs.div_ceil(QUAD))
            };
            launch
                .constant("half", half)
                .constant("scales_queries", usize::from(angles.scales_queries))
                .read("x", x.slice_rows(rows))
                .read("angles", angles.rows.slice_rows(rows))
                .write("y", y.slice_rows(rows))
                .write_some("kv", kv.map(|kv| kv.slice_rows(rows)))
                .uint("query_heads", heads.queries)
                .uint("turned_heads", heads.queries + heads.keys)
                .float("direction", direction)
        });
        y
    }
}
