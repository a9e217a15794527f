//! Whether a run's disk has room for what the run must be able to save.

use bytesize::ByteSize;

use super::best;
use super::folder::RunFolder;
use super::job::Job;
use crate::checkpoint::Store;
use crate::durable;
use crate::error::{Error, Result};
use crate::setting::{LORA_RANK, OUT};

/// The newest stays until the next is whole. The result takes the place of one of them.
const CHECKPOINTS_AT_ONCE: u64 = 2;

pub fn checkpoint_bytes(job: &Job) -> u64 {
    let bytes_per_number = 4 + job.settings.training.moment_bytes();
    let small_files = job.model.companions().map_or(0, |companions| companions.bytes());
    let whole_model = job.model.companions().filter(|_| job.model.adapter.is_none());
    let carried = whole_model.map_or(0, |companions| companions.carried_bytes());
    bytes_per_number * job.model.size() as u64 + small_files + carried
}

pub fn check(job: &Job, folder: &RunFolder) -> Result<()> {
    let run = &folder.path()?;
    let Some(free) = durable::free_bytes(run) else { return Ok(()) };
    let checkpoint = checkpoint_bytes(job);
    let is_set_aside = |step| folder.rollback.as_ref().is_some_and(|back| back.sets_aside(step));
    let steps = Store::of_run(run).list()?.into_iter().map(|(step, _)| step);
    let stored = steps.filter(|&step| step > 0 && !is_set_aside(step)).count();
    let needed = (CHECKPOINTS_AT_ONCE + best::most_milestones(job)).saturating_sub(stored as u64)
        * checkpoint;
    if free >= needed {
        return Ok(());
    }
    Err(Error::input(format!(
        "the disk of {} has {} free, and the run needs {} there for checkpoints of {}. Make room, \
         choose another {OUT}, or train less with {LORA_RANK}",
        run.display(),
        ByteSize(free),
        ByteSize(needed),
        ByteSize(checkpoint)
    )))
}
