//! The segments in which a parameter is loaded, so that no host ever holds a large one whole.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::hf::StoredWeights;
use super::parameter::{ParameterSpec, Role, transpose};
use crate::error::Result;
use crate::kernels::{Axis, aligned_rows};
use crate::ranges::blocks;

/// About how many numbers a segment has.
const SEGMENT_NUMBERS: usize = 2 << 20;

/// Some whole rows of one of a parameter's tensors. Its numbers are counted row by row as a device
/// has them, but without padding.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Segment {
    /// Which of the stacked tensors it is from.
    pub part: usize,
    pub rows: Range<usize>,
}

impl ParameterSpec {
    pub fn segments(&self) -> Vec<Segment> {
        self.segments_of(SEGMENT_NUMBERS)
    }

    fn segments_of(&self, numbers: usize) -> Vec<Segment> {
        let cols = self.cols.size();
        // The rows of a transposed tensor are scattered over its file.
        let step = match self.transposed {
            true => usize::MAX,
            false => (numbers / cols).max(1).next_multiple_of(aligned_rows(cols)),
        };
        let of_part = |(part, (_, axis)): (usize, (&str, Axis))| {
            blocks(axis.size(), step).map(move |rows| Segment { part, rows })
        };
        self.parts().enumerate().flat_map(of_part).collect()
    }

    fn part_of(&self, segment: &Segment) -> (&str, Axis) {
        self.parts().nth(segment.part).expect("a segment of this parameter")
    }

    /// The name of the tensor that a segment is from.
    pub fn tensor_of(&self, segment: &Segment) -> &str {
        self.part_of(segment).0
    }

    /// Which of that tensor's numbers it has.
    pub fn numbers_of(&self, segment: &Segment) -> Range<usize> {
        segment.rows.start * self.cols.size()..segment.rows.end * self.cols.size()
    }

    /// Where a device stores a segment of a dense parameter, with the padding that follows it.
    pub fn stored_range_of(&self, segment: &Segment) -> Range<usize> {
        let (name, axis) = self.part_of(segment);
        let start = self.stored_range(name).start;
        let place = |row| start + axis.place_of(row) * self.stride();
        place(segment.rows.start)..place(segment.rows.end)
    }

    pub fn read_segment(&self, segment: &Segment, file: &StoredWeights) -> Result<Vec<f32>> {
        let values = file.read_part(self.tensor_of(segment), self.numbers_of(segment))?;
        Ok(self.oriented(values))
    }

    /// Turns a segment's numbers from the order of a file into that of a device.
    pub(super) fn oriented(&self, values: Vec<f32>) -> Vec<f32> {
        if self.transposed { transpose(&values, self.cols.size()) } else { values }
    }

    /// Lays a segment's numbers out as in its [stored range](Self::stored_range_of).
    pub fn padded(&self, segment: &Segment, values: Vec<f32>) -> Vec<f32> {
        let stored_len = self.stored_range_of(segment).len();
        if stored_len == values.len() {
            return values;
        }
        let (_, axis) = self.part_of(segment);
        let cols = if self.role == Role::Matrix { self.cols } else { 1.into() };
        let first = axis.place_of(segment.rows.start);
        let mut stored = vec![0.0; stored_len];
        for (row, values) in segment.rows.clone().zip(values.chunks(cols.size())) {
            let to = &mut stored[(axis.place_of(row) - first) * self.stride()..];
            for (start, run) in cols.run_starts().zip(values.chunks(cols.used())) {
                to[start..][..run.len()].copy_from_slice(run);
            }
        }
        stored
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_of_stacked_heads_fill_a_device_in_order_with_zeros_between() {
        let parts = vec![("q".into(), Axis::heads(700, 6)), ("k".into(), Axis::heads(1, 6))];
        let spec = ParameterSpec::new(Role::Matrix, parts, 5.into());
        let values = |numbers: Range<usize>| Vec::from_iter(numbers.map(|at| at as f32 + 1.0));
        let segments = spec.segments_of(100);
        assert_eq!(segments.len(), 4);
        let mut stored = Vec::new();
        for segment in &segments {
            assert_eq!(spec.stored_range_of(segment).start, stored.len());
            stored.extend(spec.padded(segment, values(spec.numbers_of(segment))));
        }
        assert_eq!(stored.len(), spec.stored_len());
        // The second half of the first head starts at the second quad of rows.
        assert_eq!(stored[4 * 8..][..5], values(15..20));
        stored.retain(|&value| value != 0.0);
        assert_eq!(stored, [values(0..700 * 30), values(0..30)].concat());
    }
}
