//! Cutting and comparing ranges of indices.

use std::ops::Range;

/// Cuts `0..total` into ranges of `step`, or of 1 if that is 0. The last may be shorter.
pub fn blocks(total: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = step.max(1);
    (0..total).step_by(step).map(move |start| start..total.min(start.saturating_add(step)))
}

/// What two ranges have in common, if anything.
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}
