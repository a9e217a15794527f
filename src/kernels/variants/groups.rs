//! What makes a product grouped: each group of rows has a matrix of its own.

use std::ops::Range;

use crate::gpu::{Limits, QUAD, Tensor};

/// How the groups' matrices lie in one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacking {
    OneAboveAnother,
    SideBySide,
}

/// Some consecutive groups. The product that has them holds the first one's matrix as its `b`, or
/// in W as its `c`.
#[derive(Clone)]
pub struct Groups {
    /// For each group: its first row, and the row after its last. Only the device knows them.
    pub spans: Tensor,
    /// The row of those spans at which the product's operands start.
    pub first_row: usize,
    /// From the first group's matrix to the last one's.
    pub matrices: Tensor,
    /// How many groups share the rows, those of other launches included.
    pub among: usize,
    /// The rows and the columns from one group's matrix to the next.
    step: [usize; 2],
}

impl Groups {
    pub fn new(spans: &Tensor, matrices: &Tensor, stacking: Stacking, among: usize) -> Self {
        let step = match stacking {
            Stacking::OneAboveAnother => [matrices.rows() / spans.rows(), 0],
            Stacking::SideBySide => [0, matrices.cols() / spans.rows()],
        };
        Self { spans: spans.clone(), first_row: 0, matrices: matrices.clone(), among, step }
    }

    pub fn count(&self) -> usize {
        self.spans.rows()
    }

    pub fn first_matrix(&self) -> Tensor {
        self.only(&(0..1)).matrices
    }

    /// The quads from one group's matrix to the next.
    pub fn step_quads(&self) -> usize {
        (self.step[0] * self.matrices.stride() + self.step[1]) / QUAD
    }

    /// Cuts them into runs that one launch can bind and cover. A run ends where a buffer does.
    pub fn runs(&self, limits: &Limits) -> Vec<Self> {
        let mut runs = Vec::new();
        let mut first = 0;
        while first < self.count() {
            let rest = self.only(&(first..self.count()));
            let bound = rest.matrices.rows_within(limits.binding_bytes);
            let unbroken = bound.min(rest.matrices.rows_in_one_buffer(0));
            let fitting = unbroken.checked_div(self.step[0]).unwrap_or(usize::MAX);
            let count = fitting.min(rest.count()).min(limits.groups / 2).max(1);
            runs.push(rest.only(&(0..count)));
            first += count;
        }
        runs
    }

    /// The same groups for the rows from `first_row` on, with the same `part` of each matrix.
    pub fn block(&self, first_row: usize, part: [&Range<usize>; 2]) -> Self {
        Self {
            first_row: self.first_row + first_row,
            matrices: self.spanning(&(0..self.count()), part),
            ..self.clone()
        }
    }

    fn only(&self, groups: &Range<usize>) -> Self {
        let whole =
            |axis: usize| 0..self.matrices.shape()[axis] - (self.count() - 1) * self.step[axis];
        let matrices = self.spanning(groups, [&whole(0), &whole(1)]);
        Self { spans: self.spans.slice_rows(groups), matrices, ..self.clone() }
    }

    /// The view from the `part` of the first matrix of `groups` to that of the last.
    fn spanning(&self, groups: &Range<usize>, part: [&Range<usize>; 2]) -> Tensor {
        let [rows, cols] = [0, 1].map(|axis| {
            let step = self.step[axis];
            groups.start * step + part[axis].start..(groups.end - 1) * step + part[axis].end
        });
        self.matrices.slice_rows(&rows).slice_cols(&cols)
    }
}
