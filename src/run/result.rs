//! The end of a complete run: the last checkpoint, a last look at the model, and the result's folder.

use std::path::{Path, PathBuf};

use super::best::{self, Conclusion};
use super::checkpointer::{DiskWait, SaveOutcome};
use super::folder::{self, ResultSteps};
use super::job::Job;
use super::session::Session;
use crate::checkpoint::{Checkpoint, Store};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, Warning};
use crate::model::hf;
use crate::setting::{INITIAL_LOSS_SCALE, LOSS_SCALE, STEPS};

/// A loss that grows by less than this factor may differ only by rounding.
const CLEARLY_WORSE: f64 = 1.002;

pub struct RunResult {
    pub folder: PathBuf,
    pub weight_hash: String,
    pub last_step: u64,
    /// Why the run has ended here, which step was the best, and whether the model got worse.
    pub conclusion: Vec<Event>,
}

impl RunResult {
    /// These events come last of all, where they will be seen.
    pub fn announce(&self) {
        events::emit(Event::WeightsVerified { hash: self.weight_hash.clone() });
        self.conclusion.iter().cloned().for_each(events::emit);
    }
}

/// Saves the last step and writes the result. It waits for room until one of the two has been written.
pub fn write(session: &mut Session) -> Result<RunResult> {
    let mut save = session.save_now()?;
    if session.trainer.counters().updates == 0 {
        return Err(Error::diverged(format!(
            "none of the {} steps was applied, so there is no result. If they overflowed, lower \
             {INITIAL_LOSS_SCALE} or {LOSS_SCALE}, or take more {STEPS}",
            session.done()
        )));
    }
    let run = session.checkpointer.writer.folder.path()?;
    let Conclusion { steps, events: mut conclusion } =
        best::conclude(session.job, &run, session.outputs.standing(), session.done())?;
    if steps.weights == steps.last {
        conclusion.extend(compare_with_start(session)?.map(Event::Warning));
    }
    // Before the result, so that none is published from copies that differ.
    let weight_hash = session.trainer.weight_hash()?;

    let mut wait = DiskWait::new(&session.stop);
    // The result is smaller than a checkpoint, and may fit where that did not.
    while let Err(error) = publish(session, steps) {
        let is_of_disk = matches!(error.kind(), ErrorKind::DiskFull | ErrorKind::Other);
        if matches!(save, SaveOutcome::Saved) || !is_of_disk {
            return Err(error);
        }
        wait.pause_after(error)?;
        save = session.save_now()?;
    }
    if let SaveOutcome::NotWritten(cause) = save {
        events::warn(Warning::NotWritten { cause });
    }
    session.outputs.conclude(&conclusion);
    Ok(RunResult {
        folder: result_folder(session)?,
        weight_hash,
        last_step: steps.last,
        conclusion,
    })
}

fn result_folder(session: &Session) -> Result<PathBuf> {
    Ok(session.checkpointer.writer.folder.path()?.join(session.job.model.result_name()))
}

/// Returns a warning if the model has become worse.
fn compare_with_start(session: &mut Session) -> Result<Option<Warning>> {
    let (measure, losses) = match session.job.held_out {
        Some(_) => ("validation loss", session.outputs.validation_losses()),
        None => ("loss on the first batch", losses_on_first_batch(session)?),
    };
    let Some((first, last)) = losses.filter(|_| session.job.is_data_unchanged) else {
        return Ok(None);
    };
    Ok((last > CLEARLY_WORSE * first).then_some(Warning::ModelGotWorse { measure, first, last }))
}

/// Before and after training. No step's loss has shown what the last update did.
fn losses_on_first_batch(session: &mut Session) -> Result<Option<(f64, f64)>> {
    let batch = session.batches.first().unwrap_or_default();
    // The first step's loss would be one with dropout, and an evaluation has none.
    let has_dropout = session.job.model.lora_dropout() > 0.0;
    if has_dropout || batch.iter().all(|example| example.trained_tokens() == 0) {
        return Ok(None);
    }
    let last = session.trainer.evaluate(batch.into_iter().map(Ok))?;
    Ok(session.outputs.first_loss().map(|first| (first, last)))
}

/// Whether the folder `result` holds the weights of these steps, in the type that the job asks for.
pub fn is_published(job: &Job, result: &Path, steps: ResultSteps) -> bool {
    let is_wanted = |dtype| job.settings.save_dtype.is_none_or(|wanted| wanted == dtype);
    ResultSteps::of(result) == Some(steps)
        && folder::is_of_present_checkpoint(result, steps)
        && hf::dtype_in(result).is_some_and(is_wanted)
}

fn publish(session: &mut Session, steps: ResultSteps) -> Result<()> {
    let result = result_folder(session)?;
    let Session { job, batches, trainer, checkpointer, .. } = session;
    let dtype = job.settings.save_dtype;
    // The same command may be given again after its run has finished.
    if batches.resumed_step() == steps.last && is_published(job, &result, steps) {
        return Ok(());
    }
    let writer = &checkpointer.writer;
    let least_bytes = 2 * job.model.size() as u64;
    writer.write_with_room(least_bytes, |run| {
        folder::publish(&run.join(job.model.result_name()), steps, |to| {
            if steps.weights == steps.last {
                trainer.export(to, dtype)?;
            } else {
                let best = Checkpoint::open(&Store::of_run(run).folder_of(steps.weights))?;
                job.model.deliver_from(best.masters()?, to, dtype)?;
            }
            writer.folder.confirm(run)
        })
    })
}
