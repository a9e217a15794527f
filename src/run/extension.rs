//! How the learning rate goes on when a run is resumed for more steps, or under other settings.

use std::path::Path;

use crate::checkpoint::{Checkpoint, Store};
use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, Event};
use crate::ids::Step;
use crate::optim::{RateSchedule, Rewarming};
use crate::report;

/// A rate that new settings raise by less than this factor is taken as it is.
const JUMP: f64 = 1.1;
/// Ends the name of a checkpoint that the run has gone back from.
const DECAYED: &str = "decayed";

/// The checkpoint at which the decay began, if the `newest` is past it and the `asked` schedule makes
/// the stable part longer. Decaying on other data is a choice that going back would undo.
pub fn stable_checkpoint(newest: &Checkpoint, asked: &RateSchedule) -> Option<Checkpoint> {
    let stored = newest.run.rates?;
    let stable_end = stored.stable_end()?;
    let is_extended = asked.total > stored.total && asked.stable_end() >= Some(stable_end);
    if !is_extended || newest.counters.step.0 <= stable_end {
        return None;
    }
    let stable = Checkpoint::open(&Store::of_run(run_of(newest)).folder_of(stable_end)).ok()?;
    (stable.run.identity == newest.run.identity).then_some(stable)
}

/// The way from a run's newest checkpoint back to where its decay began.
pub struct Rollback {
    pub stable: u64,
    decayed: u64,
    /// Those of the decayed checkpoint.
    milestones: Vec<u64>,
}

impl Rollback {
    pub fn new(stable: &Checkpoint, decayed: &Checkpoint) -> Self {
        Self {
            stable: stable.counters.step.0,
            decayed: decayed.counters.step.0,
            milestones: decayed.run.pinned_steps.clone(),
        }
    }

    /// Whether the checkpoint of `step` is renamed, and so takes its room for good.
    pub fn sets_aside(&self, step: u64) -> bool {
        step == self.decayed || (step > self.stable && self.milestones.contains(&step))
    }

    /// Makes the stable checkpoint the newest in `run`. The decayed one goes last, so a run that is
    /// killed meanwhile still stands at one of the two.
    pub fn apply(&self, run: &Path) -> Result<()> {
        let store = Store::of_run(run);
        let between = self.stable + 1..self.decayed;
        for (step, folder) in store.list()?.into_iter().filter(|(step, _)| between.contains(step)) {
            if self.sets_aside(step) {
                durable::rename_aside(&folder, DECAYED)?;
            } else {
                durable::remove_folder(&folder).map_err(|cause| Error::writing(&folder, cause))?;
            }
        }
        let decayed = durable::rename_aside(&store.folder_of(self.decayed), DECAYED)?;
        events::emit(Event::DecayUndone { step: self.stable, decayed });
        Ok(())
    }
}

/// The `asked` schedule, with a second warm-up if it would make the rate jump. `length` is the user's.
pub fn continued(
    resumed: &Checkpoint,
    asked: RateSchedule,
    length: Option<u64>,
) -> Result<RateSchedule> {
    let after = resumed.counters.updates;
    let last_rate = match resumed.run.rates {
        Some(stored) if asked == (RateSchedule { rewarming: None, ..stored }) => {
            let with_length =
                |own: Rewarming| Rewarming { updates: length.unwrap_or(own.updates), ..own };
            return Ok(RateSchedule { rewarming: stored.rewarming.map(with_length), ..asked });
        }
        _ if after == 0 => None,
        Some(stored) => Some(stored.at(after)),
        None => report::last_applied_rate(run_of(resumed), resumed.counters.step)?,
    };
    let Some(from) = last_rate.filter(|&from| asked.at(after) > JUMP * from) else {
        return Ok(asked);
    };
    let updates = length.unwrap_or_else(|| usual_length(&asked, resumed.counters.step));
    events::emit(Event::RateRaised { from, to: asked.at(after + updates + 1), updates });
    Ok(RateSchedule { rewarming: Some(Rewarming { after, from, updates }), ..asked })
}

/// As long as the first warm-up, or as a new run of the steps that are left would take, but at most
/// half of those.
fn usual_length(asked: &RateSchedule, done: Step) -> u64 {
    let left = asked.total.saturating_sub(done.0);
    asked.warmup.max(RateSchedule::usual_warmup(left)).min(left / 2).max(1)
}

fn run_of(checkpoint: &Checkpoint) -> &Path {
    checkpoint.folder.ancestors().nth(2).expect("a run's checkpoint lies in its folder")
}
