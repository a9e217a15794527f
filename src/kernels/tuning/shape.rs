//! The sizes of work, and which of a job's sizes its variants are timed on.

use serde::{Deserialize, Serialize};

use super::Job;
use crate::gpu::DeviceKind;
use crate::kernels::Heads;
use crate::kernels::matmul::Order;

/// Of one [`Job`]. A layer's four products and the head's fit, with one to spare.
const MOST_SHAPES: usize = 6;
/// Shapes that are closer than this, in doublings of their sizes, share a ranking.
const ALIKE: f64 = 0.5;
/// A GPU does about this many multiplications in the time that it takes to move a number.
const MULTIPLICATIONS_PER_NUMBER: f64 = 64.0;
/// Of any one matrix that is timed on: 64 MiB in f32.
const MOST_NUMBERS: usize = 1 << 24;

/// The sizes of one piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    /// m, n and k.
    Product([usize; 3]),
    /// `tokens` in examples of `length`.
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
pub enum Size {
    Product([usize; 3]),
    HeadCols(usize),
    RowWidth(usize),
}

impl Shape {
    /// One example of `tokens`, with a key head for each head.
    pub fn attention(tokens: usize, heads: usize, head_size: usize) -> Self {
        Self::Attention { tokens, length: tokens, heads, key_heads: heads, head_size }
    }

    pub fn size(self) -> Size {
        match self {
            Self::Product(sizes) => Size::Product(sizes),
            Self::Attention { head_size, .. } => {
                Size::HeadCols(Heads::new(1, 1, head_size).head_cols())
            }
            Self::Rows { width, .. } => Size::RowWidth(width),
        }
    }

    /// How many doublings and halvings lead from its size to `size`.
    pub fn distance(self, size: Size) -> f64 {
        let apart = |a: usize, b: usize| a.max(b).max(1) as f64 / a.min(b).max(1) as f64;
        let ratio = match (self.size(), size) {
            (Size::Product(own), Size::Product(other)) => {
                own.into_iter().zip(other).map(|(a, b)| apart(a, b)).product()
            }
            (Size::HeadCols(own), Size::HeadCols(other))
            | (Size::RowWidth(own), Size::RowWidth(other)) => apart(own, other),
            _ => f64::INFINITY,
        };
        ratio.log2()
    }

    /// Roughly its time, in multiplications.
    fn cost(self) -> f64 {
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

    /// The same, cut down until a slow device of this kind does it in about a tenth of a second.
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

/// The work that a job gives a device. The default is that of no job in particular.
#[derive(Clone, Debug, Default)]
pub struct Demand(Vec<(Job, Shape)>);

impl Demand {
    pub(super) fn add(&mut self, job: Job, shape: Shape) {
        if !self.0.contains(&(job, shape)) {
            self.0.push((job, shape));
        }
    }

    /// The shapes to time the variants of `job` on, the most important first.
    pub(super) fn shapes(&self, job: Job, kind: DeviceKind) -> Vec<Shape> {
        let own = match job {
            Job::Split => Vec::from_iter(self.smallest_gradient()),
            _ => representatives(self.of(job).collect()),
        };
        if own.is_empty() { usual_shapes(job, kind) } else { own }
    }

    fn of(&self, job: Job) -> impl Iterator<Item = Shape> {
        self.0.iter().filter(move |(own, _)| *own == job).map(|&(_, shape)| shape)
    }

    fn smallest_gradient(&self) -> Option<Shape> {
        self.of(Job::Product(Order::Tn)).min_by(|a, b| a.cost().total_cmp(&b.cost()))
    }
}

/// Takes each time the shape that has the most to lose under the ranking of those taken before.
fn representatives(mut left: Vec<Shape>) -> Vec<Shape> {
    let mut taken: Vec<Shape> = Vec::new();
    while taken.len() < MOST_SHAPES {
        let distance = |shape: &Shape| {
            taken.iter().map(|other| other.distance(shape.size())).reduce(f64::min).unwrap_or(1.0)
        };
        left.retain(|shape| distance(shape) >= ALIKE);
        // The root gives the thin products of an adapter a turn: they are cheap but many.
        let stake = |shape: &&Shape| shape.cost().sqrt() * distance(shape);
        match left.iter().max_by(|a, b| stake(a).total_cmp(&stake(b))) {
            Some(&next) => taken.push(next),
            None => break,
        }
    }
    taken
}

/// For work whose sizes are not known.
fn usual_shapes(job: Job, kind: DeviceKind) -> Vec<Shape> {
    use DeviceKind::{Discrete, Integrated, Software};
    let products = |all: &[[usize; 3]]| all.iter().copied().map(Shape::Product).collect();
    let attention = |tokens, heads| [64, 128].map(|size| Shape::attention(tokens, heads, size));
    match (job, kind) {
        // Small products cannot fill a real GPU with large tiles.
        (Job::Product(_), Discrete) => products(&[[2048, 2048, 1024], [512, 512, 1024]]),
        (Job::Product(_), Integrated) => products(&[[1024, 1024, 512], [256, 256, 512]]),
        (Job::Product(_), Software) => products(&[[384, 384, 384]]),
        (Job::Split, Software) => products(&[[192, 192, 1024]]),
        (Job::Split, _) => products(&[[512, 512, 4096]]),
        // Large heads crowd the registers and the workgroup memory.
        (Job::Attention(_), Discrete) => attention(1024, 16).into(),
        (Job::Attention(_), Integrated) => attention(512, 8).into(),
        (Job::Attention(_), Software) => vec![Shape::attention(512, 2, 64)],
        (Job::Rows, Software) => vec![Shape::Rows { rows: 512, width: 512 }],
        (Job::Rows, _) => vec![Shape::Rows { rows: 4096, width: 1024 }],
    }
}
