//! Which of a model's shapes the variants are timed on.

use std::collections::HashMap;

use super::{Operation, WorkShape};
use crate::gpu::DeviceKind;
use crate::kernels::MatmulOrder;

/// The most shapes that one [`Operation`] is timed on. A layer's four products and the head's fit,
/// with one to spare.
const MOST_SHAPES: usize = 6;
/// Shapes that are closer than this, in doublings of their sizes, share a ranking.
const ALIKE: f64 = 0.5;

/// The shapes of the work that a model gives a device. The default is that of no model in particular.
#[derive(Clone, Debug, Default)]
pub struct Demand(HashMap<Operation, Vec<WorkShape>>);

impl Demand {
    pub(super) fn add(&mut self, operation: Operation, shape: WorkShape) {
        let shapes = self.0.entry(operation).or_default();
        if !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }

    /// The shapes to time the variants of `operation` on, the most important first.
    pub fn shapes(&self, operation: Operation, kind: DeviceKind) -> Vec<WorkShape> {
        let own = match operation {
            Operation::Split => Vec::from_iter(self.smallest_gradient()),
            _ => representatives(self.of(operation).collect()),
        };
        if own.is_empty() { usual_shapes(operation, kind) } else { own }
    }

    fn of(&self, operation: Operation) -> impl Iterator<Item = WorkShape> {
        self.0.get(&operation).into_iter().flatten().copied()
    }

    fn smallest_gradient(&self) -> Option<WorkShape> {
        self.of(Operation::Product(MatmulOrder::Tn)).min_by(|a, b| a.cost().total_cmp(&b.cost()))
    }
}

/// Picks the shapes to time. Each pick is the shape that would lose most by using the ranking of
/// one that was picked before.
fn representatives(mut left: Vec<WorkShape>) -> Vec<WorkShape> {
    let mut taken: Vec<WorkShape> = Vec::new();
    while taken.len() < MOST_SHAPES {
        let distance = |shape: &WorkShape| {
            taken.iter().map(|other| other.distance(shape.size())).reduce(f64::min).unwrap_or(1.0)
        };
        left.retain(|shape| distance(shape) >= ALIKE);
        // The square root gives the thin products of an adapter a chance: they are cheap but many.
        let stake = |shape: &&WorkShape| shape.cost().sqrt() * distance(shape);
        match left.iter().max_by(|a, b| stake(a).total_cmp(&stake(b))) {
            Some(&next) => taken.push(next),
            None => break,
        }
    }
    taken
}

/// The shapes to time where the sizes of the work are not known.
fn usual_shapes(operation: Operation, kind: DeviceKind) -> Vec<WorkShape> {
    use DeviceKind::{Discrete, Integrated, Software};
    let products = |all: &[[usize; 3]]| all.iter().copied().map(WorkShape::Product).collect();
    let attention = |tokens, heads| [64, 128].map(|size| WorkShape::attention(tokens, heads, size));
    match (operation, kind) {
        // Small products cannot fill a real GPU with large tiles.
        (Operation::Product(_), Discrete) => products(&[[2048, 2048, 1024], [512, 512, 1024]]),
        (Operation::Product(_), Integrated) => products(&[[1024, 1024, 512], [256, 256, 512]]),
        (Operation::Product(_), Software) => products(&[[384, 384, 384]]),
        (Operation::Split, Software) => products(&[[192, 192, 1024]]),
        (Operation::Split, _) => products(&[[512, 512, 4096]]),
        // Large heads crowd the registers and the workgroup memory.
        (Operation::Attention(_), Discrete) => attention(1024, 16).into(),
        (Operation::Attention(_), Integrated) => attention(512, 8).into(),
        (Operation::Attention(_), Software) => vec![WorkShape::attention(512, 2, 64)],
        (Operation::Rows, Software) => vec![WorkShape::Rows { rows: 512, width: 512 }],
        (Operation::Rows, _) => vec![WorkShape::Rows { rows: 4096, width: 1024 }],
    }
}
