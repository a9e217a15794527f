//! What follows from a run's validation losses: which checkpoints stay, when the run stops early, and
//! which step its result holds.

use std::path::Path;

use super::folder::ResultSteps;
use super::job::Job;
use crate::checkpoint::{Checkpoint, Milestones, Store};
use crate::error::{ErrorKind, Result};
use crate::events::{self, BestPlace, BestStep, Event, Warning};
use crate::report::{Standing, export_command};

/// The checkpoints that stay beside the newest ones.
pub fn milestones(job: &Job, standing: &Standing) -> Milestones {
    let best_up_to =
        |last| standing.best_steps().filter(|step| (1..=last).contains(step)).collect();
    let mut milestones = vec![best_up_to(u64::MAX)];
    if let Some(stable_end) = job.rates.stable_end() {
        // A longer run goes back there, and so to what was the best then.
        milestones.extend([vec![stable_end], best_up_to(stable_end)]);
    }
    Milestones(milestones)
}

/// How many checkpoints those can be.
pub fn most_milestones(job: &Job) -> u64 {
    let best = u64::from(job.held_out.is_some());
    best + job.rates.stable_end().map_or(0, |_| 1 + best)
}

pub fn is_out_of_patience(job: &Job, standing: &Standing) -> bool {
    job.settings.patience().is_some_and(|patience| standing.evaluations_since_best() >= patience)
}

/// What a complete run puts into its result's folder, and says about that.
pub struct Conclusion {
    pub steps: ResultSteps,
    pub events: Vec<Event>,
}

/// For the run in this folder, which has ended after `last_step`. With patience its result is the best
/// step, whether or not it has stopped early.
pub fn conclude(job: &Job, run: &Path, standing: &Standing, last_step: u64) -> Result<Conclusion> {
    let has_stopped_early = last_step < job.batches.steps();
    let mut steps =
        ResultSteps { weights: last_step, last: last_step, is_by_loss: has_stopped_early };
    let mut events = Vec::new();
    if has_stopped_early {
        let evaluations = standing.evaluations_since_best();
        events.push(Event::StoppedEarly { step: last_step, evaluations });
    }
    let scores = standing.best().zip(standing.latest()).filter(|_| job.held_out.is_some());
    let Some((best, last)) = scores else { return Ok(Conclusion { steps, events }) };

    let checkpoint = Store::of_run(run).folder_of(best.step);
    let published = ResultSteps::of(&run.join(job.model.result_name()));
    let is_published =
        published.is_some_and(|own| (own.weights, own.last) == (best.step, last_step));
    let place = match job.settings.patience() {
        _ if best.step == last_step => BestPlace::Result,
        _ if best.step == 0 => BestPlace::StartingModel,
        Some(_) if is_published || is_whole(&checkpoint)? => BestPlace::Result,
        None if Checkpoint::is_in(&checkpoint) => {
            BestPlace::Checkpoint { command: export_command(run) }
        }
        _ => BestPlace::Gone,
    };
    if place == BestPlace::Result && best.step != last_step {
        steps = ResultSteps { weights: best.step, is_by_loss: true, ..steps };
    }
    events.push(Event::BestStep(BestStep { best, last, place }));
    Ok(Conclusion { steps, events })
}

fn is_whole(checkpoint: &Path) -> Result<bool> {
    if !checkpoint.exists() {
        return Ok(false);
    }
    match Checkpoint::open(checkpoint) {
        Err(cause) if cause.kind() == ErrorKind::Damaged => {
            events::warn(Warning::BestStepDamaged { cause });
            Ok(false)
        }
        opened => opened.map(|_| true),
    }
}
