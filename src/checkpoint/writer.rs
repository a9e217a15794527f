//! Writes checkpoints into the folder that a run holds, and makes room there when it must.

use std::path::Path;
use std::sync::Arc;

use super::{Counters, RunInfo, SavedPiece, Store, contents};
use crate::durable;
use crate::error::{ErrorKind, Result};
use crate::events::{self, Warning};
use crate::held_folder::HeldFolder;
use crate::model::Model;

/// If the run's folder is moved during a write, the write starts again, at most this often.
const MOST_MOVES: usize = 3;

#[derive(Clone)]
pub struct Writer {
    pub folder: Arc<HeldFolder>,
    /// How many of the newest checkpoints stay, if there is room.
    pub keep: usize,
}

impl Writer {
    /// Writes a checkpoint, and then removes those that are not to be kept.
    pub fn save(
        &self,
        model: &Model,
        pieces: &[SavedPiece],
        counters: &Counters,
        run: &RunInfo,
    ) -> Result<()> {
        let tensors = pieces.iter().flat_map(|piece| &piece.tensors);
        let bytes = tensors.map(|tensor| tensor.len() as u64).sum();
        self.write_with_room(bytes, |run_folder| {
            let store = Store::of_run(run_folder);
            durable::remove_leftovers(store.folder());
            let to = store.folder().join(format!("step-{:08}", counters.step));
            durable::create_folder(&to, |folder| {
                contents::write(folder, model, pieces, counters, run)?;
                self.folder.confirm(run_folder)
            })
        })?;
        // A checkpoint that cannot be removed now is tried again after the next save.
        while self.remove_oldest(self.keep).is_some() {}
        Ok(())
    }

    /// Calls `write` to put about `bytes` into the run's folder. If the disk lacks room, older
    /// checkpoints are removed first, but never the newest.
    pub fn write_with_room(
        &self,
        bytes: u64,
        mut write: impl FnMut(&Path) -> Result<()>,
    ) -> Result<()> {
        let mut moves = 0;
        loop {
            let folder = self.folder.path()?;
            while durable::free_bytes(&folder).is_some_and(|free| free < bytes) && self.make_room()
            {
            }
            let Err(error) = write(&folder) else { return Ok(()) };
            if self.folder.confirm(&folder).is_err() && moves < MOST_MOVES {
                moves += 1;
            } else if !(error.kind() == ErrorKind::DiskFull && self.make_room()) {
                return Err(error);
            }
        }
    }

    /// Removes the oldest checkpoint unless it is the only one, and returns whether it did.
    fn make_room(&self) -> bool {
        let removed = self.remove_oldest(1);
        if let Some(step) = removed.filter(|&step| step > 0) {
            events::warn(Warning::CheckpointRemoved { step });
        }
        removed.is_some()
    }

    /// Removes the oldest checkpoint if there are more than `keep`, and returns its step.
    fn remove_oldest(&self, keep: usize) -> Option<u64> {
        let run_folder = self.folder.path().ok()?;
        let (step, oldest) =
            Store::of_run(&run_folder).list().ok()?.into_iter().skip(keep).next_back()?;
        self.folder.confirm(&run_folder).ok()?;
        durable::remove_folder(&oldest).ok().map(|()| step)
    }
}
