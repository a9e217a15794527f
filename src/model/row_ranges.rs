//! Where a range of a file's rows lies among the numbers that a device stores, so that a tensor of
//! any size can leave its devices a little at a time.

use std::ops::Range;

use super::{ParameterSpec, Role};
use crate::gpu::QUAD;
use crate::kernels::Axis;
use crate::ranges::blocks;

/// How many numbers of a tensor are in memory at a time while it is written: 16 MiB in f32.
pub const RANGE_LEN: usize = 4 << 20;

/// Rows that follow each other in a tensor's file. On a device they are a rectangle of its parameter.
#[derive(Clone, Debug)]
pub struct RowRange {
    /// Where the tensor starts in its parameter.
    start: usize,
    stride: usize,
    row_axis: Axis,
    col_axis: Axis,
    /// The rectangle's rows, counted without padding.
    rows: Range<usize>,
    /// The rectangle's columns, counted with padding, in whole quads.
    cols: Range<usize>,
    /// Whether the file's rows are the rectangle's columns.
    is_transposed: bool,
}

impl ParameterSpec {
    /// Cuts the tensor `name` into ranges, in the order of its file. Each takes at most `most_len`
    /// stored numbers, or else the least that holds a whole row of the file.
    pub fn row_ranges(&self, name: &str, most_len: usize) -> Vec<RowRange> {
        let part = self.stored_range(name);
        // A device holds a vector as one row, and a file as one number after another, like a column.
        let is_vector = self.role != Role::Matrix;
        let (row_axis, col_axis, stride, rows) = if is_vector {
            (Axis::from(1), self.rows(), part.len(), 1)
        } else {
            let stride = self.cols.stored();
            let runs = part.len() / stride / self.rows().run();
            (self.rows(), self.cols, stride, runs * self.rows().used())
        };
        let whole = RowRange {
            start: part.start,
            stride,
            row_axis,
            col_axis,
            rows: 0..rows,
            cols: 0..stride,
            is_transposed: is_vector || self.transposed,
        };
        if whole.is_transposed {
            let width = (most_len / rows / QUAD).max(1) * QUAD;
            blocks(stride, width).map(|cols| RowRange { cols, ..whole.clone() }).collect()
        } else {
            blocks(rows, most_len / stride).map(|rows| RowRange { rows, ..whole.clone() }).collect()
        }
    }
}

impl RowRange {
    /// The parameter's stored numbers that hold these rows, in rising order and in whole quads.
    pub fn stored(&self) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for row in self.rows.clone() {
            let stored_row = self.row_axis.place_of(row);
            let start = self.start + stored_row * self.stride + self.cols.start;
            let end = start + self.cols.len();
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        ranges
    }

    /// Turns the values of the [stored](Self::stored) ranges, end to end, into those of the file.
    pub fn to_file_order(&self, stored: Vec<f32>) -> Vec<f32> {
        let axis = self.col_axis;
        if self.is_transposed {
            let used = self.cols.clone().filter(|col| col % axis.run() < axis.used());
            let column =
                |col: usize| stored[col - self.cols.start..].iter().step_by(self.cols.len());
            used.flat_map(column).copied().collect()
        } else if axis.used() == axis.run() {
            stored
        } else {
            stored.chunks(axis.run()).flat_map(|run| &run[..axis.used()]).copied().collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;

    #[test]
    fn ranges_of_any_size_give_a_stacked_padded_or_transposed_tensor_in_file_order() {
        let stacks = [[Axis::heads(2, 6), Axis::heads(1, 6)], [8.into(); 2], [5.into(); 2]];
        let matrices = iproduct!([Axis::from(5), 8.into(), Axis::heads(2, 10)], [false, true]);
        let matrices = matrices.map(|(cols, transposed)| (Role::Matrix, cols, transposed));
        let kinds: Vec<_> = matrices.chain([(Role::Bias, 1.into(), false)]).collect();
        for ([q, k], (role, cols, transposed)) in iproduct!(stacks, kinds) {
            let mut spec = ParameterSpec::new(role, vec![("q".into(), q), ("k".into(), k)], cols);
            spec.transposed = transposed;
            // The indices of an axis that are not padding.
            let used = |axis: Axis| axis.run_starts().flat_map(move |at| at..at + axis.used());
            let stride = if role == Role::Matrix { cols.stored() } else { 1 };
            for ((name, rows, first), most_len) in
                iproduct!([("q", q, 0), ("k", k, q.stored())], [1, 7, 50, 130, RANGE_LEN])
            {
                let place = |row, col| ((first + row) * stride + col) as f32;
                let expected: Vec<_> = if transposed {
                    iproduct!(used(cols), used(rows)).map(|(col, row)| place(row, col)).collect()
                } else {
                    iproduct!(used(rows), used(cols)).map(|(row, col)| place(row, col)).collect()
                };
                let least_len = if transposed { QUAD * rows.size() } else { stride.max(QUAD) };
                let mut found = Vec::new();
                for range in spec.row_ranges(name, most_len) {
                    let stored = range.stored();
                    assert!(stored.iter().all(|at| at.start % QUAD == 0 && at.end % QUAD == 0));
                    let places: Vec<_> = stored.into_iter().flatten().map(|at| at as f32).collect();
                    assert!(places.len() <= most_len.max(least_len));
                    found.extend(range.to_file_order(places));
                }
                assert_eq!(found, expected, "{name} of {spec:?} by {most_len}");
            }
        }
    }
}
