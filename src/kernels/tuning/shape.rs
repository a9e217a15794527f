//! The sizes of work, and how far apart two of them are.

use serde::{Deserialize, Serialize};

use crate::gpu::DeviceKind;
use crate::kernels::Heads;

/// A GPU does about this many multiplications in the time that it takes to move a number.
const MULTIPLICATIONS_PER_NUMBER: f64 = 64.0;
/// The most numbers in any one matrix that is timed on, which are 64 MiB in f32.
const MOST_NUMBERS: usize = 1 << 24;

/// The sizes of one piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkShape {
    /// A product's m, n and k.
    Product([usize; 3]),
    /// Attention over `tokens` tokens, in examples of `length`.
    Attention {
        tokens: usize,
        length: usize,
        heads: usize,
        key_heads: usize,
        head_size: usize,
    },
    Rows {
        rows: usize,
        width: usize,
    },
}

/// What launchers know of their work when they ask for a variant.
#[derive(Clone, Copy, Debug)]
pub enum WorkSize {
    Product([usize; 3]),
    HeadCols(usize),
    RowWidth(usize),
}

impl WorkShape {
    /// One example of `tokens`, with a key head for each head.
    pub fn attention(tokens: usize, heads: usize, head_size: usize) -> Self {
        Self::Attention { tokens, length: tokens, heads, key_heads: heads, head_size }
    }

    pub fn size(self) -> WorkSize {
        match self {
            Self::Product(sizes) => WorkSize::Product(sizes),
            Self::Attention { head_size, .. } => {
                WorkSize::HeadCols(Heads::new(1, 1, head_size).head_cols())
            }
            Self::Rows { width, .. } => WorkSize::RowWidth(width),
        }
    }

    /// How many doublings and halvings lead from its size to `size`.
    pub fn distance(self, size: WorkSize) -> f64 {
        let apart = |a: usize, b: usize| a.max(b).max(1) as f64 / a.min(b).max(1) as f64;
        let ratio = match (self.size(), size) {
            (WorkSize::Product(own), WorkSize::Product(other)) => {
                own.into_iter().zip(other).map(|(a, b)| apart(a, b)).product()
            }
            (WorkSize::HeadCols(own), WorkSize::HeadCols(other))
            | (WorkSize::RowWidth(own), WorkSize::RowWidth(other)) => apart(own, other),
            _ => f64::INFINITY,
        };
        ratio.log2()
    }

    /// Roughly its time, counted in multiplications.
    pub(super) fn cost(self) -> f64 {
        match self {
            Self::Product(sizes) => {
                let [m, n, k] = sizes.map(|size| size as f64);
                m * n * k + MULTIPLICATIONS_PER_NUMBER * (m * n + m * k + n * k)
            }
            Self::Attention { tokens, length, heads, head_size, .. } => {
                tokens as f64 * length as f64 * (heads * head_size) as f64
            }
            Self::Rows { rows, width } => MULTIPLICATIONS_PER_NUMBER * (rows * width) as f64,
        }
    }

    /// This shape, cut down until a slow device of this kind does it in about a tenth of a second.
    /// What is left still fills the device, so it ranks the variants as the whole would.
    pub fn bounded(self, kind: DeviceKind) -> Self {
        let most_cost = f64::powi(2.0, if kind == DeviceKind::Discrete { 36 } else { 32 });
        let mut shape = match self {
            // The form that is checked and timed reads 16 bytes at a time.
            Self::Product(sizes) => Self::Product(sizes.map(|size| size.next_multiple_of(8))),
            other => other,
        };
        while shape.cost() > most_cost || shape.largest_matrix() > MOST_NUMBERS {
            match shape.halved() {
                smaller if smaller != shape => shape = smaller,
                _ => break,
            }
        }
        shape
    }

    fn largest_matrix(self) -> usize {
        match self {
            Self::Product([m, n, k]) => (m * n).max(m * k).max(n * k),
            Self::Attention { tokens, heads, head_size, .. } => tokens * heads * head_size,
            Self::Rows { rows, width } => rows * width,
        }
    }

    fn halved(mut self) -> Self {
        let halve = |size: &mut usize| *size = size.div_ceil(2).next_multiple_of(8);
        match &mut self {
            Self::Product(sizes) => halve(sizes.iter_mut().max().expect("three sizes")),
            Self::Attention { tokens, length, .. } => {
                halve(tokens);
                *length = (*length).min(*tokens);
            }
            Self::Rows { rows, .. } => halve(rows),
        }
        self
    }
}
