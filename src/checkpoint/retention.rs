//! Which of a run's checkpoints stay.

use std::time::{Duration, SystemTime};

/// The newest always stays. The others are there to go back to, as from before a divergence, and
/// would be of no use for that if they were all seconds old.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// How many stay, if there is room.
    pub count: usize,
    /// One that was written within this time of the one before it is given up first.
    pub spacing: Duration,
}

/// Checkpoints that stay beside those, even on a full disk. Of each list, that is the first step that
/// is on the disk. So the best so far stays until a better one has been written.
#[derive(Clone, Debug, Default)]
pub struct Milestones(pub Vec<Vec<u64>>);

impl Milestones {
    /// The milestones among the `stored` steps.
    pub(super) fn among(&self, stored: &[u64]) -> Vec<u64> {
        let first_stored =
            |steps: &Vec<u64>| steps.iter().copied().find(|step| stored.contains(step));
        self.0.iter().filter_map(first_stored).collect()
    }
}

impl Retention {
    /// Keeps the newest `count`, however close together they are.
    pub fn newest(count: usize) -> Self {
        Self { count, spacing: Duration::ZERO }
    }

    /// Takes the times at which checkpoints were written, in the order of their steps from the
    /// newest. Returns the position of the one to remove, if there are too many.
    pub(super) fn surplus(self, written: &[SystemTime]) -> Option<usize> {
        if written.len() <= self.count {
            return None;
        }
        let oldest = written.len() - 1;
        let is_crowded = |&at: &usize| {
            // A run that has moved to another host may have met another clock.
            let gap = written[at].duration_since(written[at + 1]);
            gap.unwrap_or_else(|backwards| backwards.duration()) < self.spacing
        };
        Some((1..oldest).rfind(is_crowded).unwrap_or(oldest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPACED: Retention = Retention { count: 3, spacing: Duration::from_secs(600) };

    /// Saves every `gap` seconds, and gives the ages in seconds of what is kept after each save.
    fn ages(retention: Retention, gap: u64) -> impl Iterator<Item = Vec<u64>> {
        let mut kept = Vec::new();
        (0..3000).map(move |save| {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(save * gap);
            kept.insert(0, now);
            while let Some(at) = retention.surplus(&kept) {
                kept.remove(at);
            }
            kept.iter().map(|&time| now.duration_since(time).unwrap().as_secs()).collect()
        })
    }

    #[test]
    fn however_often_a_run_saves_it_keeps_the_newest_and_one_from_ten_minutes_before() {
        for gap in [2, 7, 250, 599] {
            for ages in ages(SPACED, gap).skip(2 + 600 / gap as usize) {
                assert!(ages.len() == 3 && ages[0] == 0, "{ages:?}");
                assert!((600..=2 * (600 + gap)).contains(&ages[2]), "{ages:?}");
            }
        }
    }

    #[test]
    fn without_a_spacing_or_with_rare_saves_the_newest_stay() {
        assert_eq!(ages(Retention::newest(3), 2).last().unwrap(), [0, 2, 4]);
        assert_eq!(ages(SPACED, 600).last().unwrap(), [0, 600, 1200]);
        assert!(ages(Retention { count: 1, ..SPACED }, 2).all(|ages| ages == [0]));
    }
}
