//! Arbitrary valid schedules, for testing whatever must work with all of them.

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Action, Schedule, Work};

impl Schedule {
    /// Makes a schedule with a random placement of the stages, a random order of the microbatches,
    /// and a random mix of I, W and B.
    pub fn random(devices: usize, stages: usize, microbatches: usize, seed: u64) -> Schedule {
        assert!(stages >= devices, "every device needs a stage");
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut placement: Vec<_> = (0..devices).collect();
        placement.resize_with(stages, || rng.random_range(0..devices));
        placement.shuffle(&mut rng);

        // Rows drawn from one order in which everything can run cannot deadlock.
        let mut rows = vec![Vec::new(); devices];
        let mut ready: Vec<_> =
            (0..microbatches).map(|k| Action::new(0, Work::Forward, k)).collect();
        while !ready.is_empty() {
            let mut action = ready.swap_remove(rng.random_range(0..ready.len()));
            let own_backward = (action.work == Work::Forward).then(|| action.with(Work::Input));
            ready.extend(action.consumer(stages).or(own_backward));
            if action.work == Work::Input {
                if rng.random_ratio(1, 3) {
                    action.work = Work::Backward;
                } else {
                    ready.push(action.with(Work::Weight));
                }
            }
            rows[placement[action.stage.0]].push(action);
        }
        Schedule::new(rows).expect("every action followed what it needs")
    }
}
