//! Some of a corpus's examples, in their order.

use std::ops::Range;

/// A set of examples, held as ranges of their numbers, so that all but a few of a billion examples
/// take little memory.
#[derive(Default)]
pub struct Selection {
    runs: Vec<Range<u64>>,
    /// For each range, the number of examples in it and in all ranges before it.
    ends: Vec<u64>,
}

impl Selection {
    pub fn first(examples: u64) -> Self {
        Self { runs: std::iter::once(0..examples).collect(), ends: vec![examples] }
    }

    /// The corpus's number for the example at `index`.
    pub fn get(&self, index: u64) -> u64 {
        let run = self.ends.partition_point(|&end| end <= index);
        self.runs[run].end - (self.ends[run] - index)
    }

    pub fn contains(&self, number: u64) -> bool {
        let run = self.runs.partition_point(|run| run.end <= number);
        self.runs.get(run).is_some_and(|run| run.contains(&number))
    }

    /// The examples that are not at one of the sorted `indices`, and those that are.
    pub fn partition(&self, indices: &[usize]) -> (Self, Self) {
        let mut others = Self::default();
        let mut chosen = Self::default();
        let mut indices = indices.iter().copied().peekable();
        for (index, number) in self.runs.iter().cloned().flatten().enumerate() {
            let side = if indices.next_if_eq(&index).is_some() { &mut chosen } else { &mut others };
            side.push(number);
        }
        (others, chosen)
    }

    fn push(&mut self, number: u64) {
        match self.runs.last_mut().zip(self.ends.last_mut()) {
            Some((run, end)) if run.end == number => {
                run.end += 1;
                *end += 1;
            }
            _ => {
                self.runs.push(number..number + 1);
                self.ends.push(self.ends.last().unwrap_or(&0) + 1);
            }
        }
    }
}
