//! Whether a run's disk has room for what the run must be able to save.

use std::path::Path;

use bytesize::ByteSize;

use super::{Job, Optimizer};
use crate::checkpoint::Store;
use crate::durable;
use crate::error::{Error, Result};

/// The newest stays until the next is whole. The result takes the place of one of them.
const CHECKPOINTS_AT_ONCE: u64 = 2;

impl Job {
    pub(super) fn check_disk_space(&self, run: &Path) -> Result<()> {
        let Some(free) = durable::free_bytes(run) else { return Ok(()) };
        let tensors = if self.settings.training.optimizer == Optimizer::Sgd { 1 } else { 3 };
        let small_files = self.model.companions().map_or(0, |companions| companions.bytes());
        let checkpoint = tensors * 4 * self.model.size() as u64 + small_files;
        let stored = Store::of_run(run).list()?.iter().filter(|(step, _)| *step > 0).count();
        let needed = CHECKPOINTS_AT_ONCE.saturating_sub(stored as u64) * checkpoint;
        if free >= needed {
            return Ok(());
        }
        Err(Error::input(format!(
            "the disk of {} has {} free, and the run needs {} there for checkpoints of {}. Make room, \
             choose another --out, or train less with --lora-rank",
            run.display(),
            ByteSize(free),
            ByteSize(needed),
            ByteSize(checkpoint)
        )))
    }
}
