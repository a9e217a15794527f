//! How a dimension of any size is laid out in whole quads.

use std::fmt;

use crate::gpu::QUAD;

/// A dimension: `runs` of `used` numbers, each padded with zeros to whole quads.
///
/// Zeros in a weight give zeros in its output, which give that weight a zero gradient, so padding
/// stays zero without any kernel's help, and no kernel needs a path for odd widths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    runs: usize,
    used: usize,
}

impl Axis {
    /// An axis of attention heads. Each half of a head is a run, so that rotary pairs line up.
    pub(crate) fn heads(heads: usize, head_dim: usize) -> Self {
        Self { runs: 2 * heads, used: head_dim / 2 }
    }

    /// `size` numbers in runs of `used`, which divides it.
    pub(crate) fn in_runs(size: usize, used: usize) -> Self {
        Self { runs: size / used, used }
    }

    /// One axis after the other, if their runs are alike.
    pub(crate) fn then(self, next: Self) -> Option<Self> {
        (self.used == next.used).then_some(Self { runs: self.runs + next.runs, ..self })
    }

    /// One of its two equal halves, if it has an even number of runs.
    pub(crate) fn half(self) -> Option<Self> {
        self.runs.is_multiple_of(2).then_some(Self { runs: self.runs / 2, ..self })
    }

    /// `count` of it, one after another.
    pub(crate) fn times(self, count: usize) -> Self {
        Self { runs: self.runs * count, ..self }
    }

    /// One of the `count` equal parts that it is made of.
    pub(crate) fn share(self, count: usize) -> Self {
        assert!(self.runs.is_multiple_of(count), "{self} is not {count} equal parts");
        Self { runs: self.runs / count, ..self }
    }

    /// Whether both put every number in the same place.
    pub(crate) fn fits(self, other: Self) -> bool {
        let dense = |axis: Self| axis.runs == 1 || axis.run() == axis.used;
        self == other || (self.size() == other.size() && dense(self) && dense(other))
    }

    /// Its size as a model's files give it.
    pub fn size(self) -> usize {
        self.runs * self.used
    }

    /// Its size on a device, with the padding.
    pub(crate) fn stored(self) -> usize {
        self.runs * self.run()
    }

    /// The stored size of one run.
    pub(crate) fn run(self) -> usize {
        self.used.next_multiple_of(QUAD)
    }

    /// How many numbers of one run are not padding.
    pub(crate) fn used(self) -> usize {
        self.used
    }

    pub(crate) fn is_padded(self) -> bool {
        self.used < self.run()
    }

    /// Where the number `index` lies on a device. Its size gives the end of the padding.
    pub(crate) fn place_of(self, index: usize) -> usize {
        index / self.used * self.run() + index % self.used
    }

    /// Where each run starts on a device.
    pub(crate) fn run_starts(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.runs).map(move |run| run * self.run())
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.runs {
            1 => write!(f, "{}", self.used),
            runs => write!(f, "{runs}×{}", self.used),
        }
    }
}

impl From<usize> for Axis {
    fn from(size: usize) -> Self {
        Self { runs: 1, used: size }
    }
}
