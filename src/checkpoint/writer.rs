//! Writes checkpoints into the folder that a run holds, and makes room there when it must.

use std::path::Path;
use std::sync::{Arc, Once};
use std::time::SystemTime;

use super::state::{FragmentSource, Quantity, TrainedState};
use super::{Counters, Milestones, Retention, RunInfo, Store, contents, manifest};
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
    retention: Retention,
    pub milestones: Milestones,
    /// On a tight disk every save has to make room, which is worth one warning.
    warning_of_room: Arc<Once>,
}

impl Writer {
    pub fn new(folder: Arc<HeldFolder>, retention: Retention) -> Self {
        Self {
            folder,
            retention,
            milestones: Milestones::default(),
            warning_of_room: Arc::new(Once::new()),
        }
    }

    /// Writes checkpoint 0, which needs no tensors.
    pub fn save_start(&self, run: &RunInfo) -> Result<()> {
        self.add_checkpoint(0, 0, |folder| {
            manifest::write(folder, Counters::default(), run.clone(), Default::default())
        })
    }

    /// Writes a checkpoint, and then removes those that are not to be kept. `state` is read again
    /// if the write has to start again.
    pub fn save(
        &self,
        model: &Model,
        state: &mut TrainedState<impl FragmentSource>,
        counters: &Counters,
        run: &RunInfo,
    ) -> Result<()> {
        let quantities = if state.has_moments { Quantity::STATE.len() } else { 1 };
        let bytes = (model.size() * quantities * size_of::<f32>()) as u64;
        let step = counters.step.0;
        let run = RunInfo { pinned_steps: self.milestones_beside(step), ..run.clone() };
        self.add_checkpoint(step, bytes, |folder| {
            contents::write(folder, model, state, counters, &run)
        })
    }

    /// The other steps that will be milestones once `step` has been saved.
    fn milestones_beside(&self, step: u64) -> Vec<u64> {
        let stored = self.folder.path().and_then(|run| Store::of_run(&run).list());
        let stored = stored.unwrap_or_default().into_iter().map(|(stored, _)| stored);
        let milestones = self.milestones.among(&stored.chain([step]).collect::<Vec<_>>());
        milestones.into_iter().filter(|&other| other != step).collect()
    }

    /// Whether the disk has `bytes` free, as far as it tells.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        let free = self.folder.path().ok().and_then(|folder| durable::free_bytes(&folder));
        free.is_none_or(|free| free >= bytes)
    }

    fn add_checkpoint(
        &self,
        step: u64,
        bytes: u64,
        mut fill: impl FnMut(&Path) -> Result<()>,
    ) -> Result<()> {
        self.write_with_room(bytes, |run_folder| {
            let store = Store::of_run(run_folder);
            durable::remove_leftovers(store.folder());
            durable::create_folder(&store.folder_of(step), |folder| {
                fill(folder)?;
                self.folder.confirm(run_folder)
            })
        })?;
        self.prune();
        Ok(())
    }

    /// Removes the checkpoints that are not to be kept. One that resists is tried again the next time.
    pub fn prune(&self) {
        while self.remove_surplus(self.retention).is_some() {}
    }

    /// Calls `write` to put about `bytes` into the run's folder. If the disk lacks room, older
    /// checkpoints are removed first, but never the newest or a milestone.
    pub fn write_with_room(
        &self,
        bytes: u64,
        mut write: impl FnMut(&Path) -> Result<()>,
    ) -> Result<()> {
        let mut moves = 0;
        loop {
            let folder = self.folder.path()?;
            while !self.has_room_for(bytes) && self.make_room() {}
            let Err(error) = write(&folder) else { return Ok(()) };
            if self.folder.confirm(&folder).is_err() && moves < MOST_MOVES {
                moves += 1;
            } else if !(error.kind() == ErrorKind::DiskFull && self.make_room()) {
                return Err(error);
            }
        }
    }

    /// Removes a checkpoint that is neither the newest nor a milestone, and returns whether it did.
    fn make_room(&self) -> bool {
        let removed = self.remove_surplus(Retention { count: 1, ..self.retention });
        if let Some(step) = removed.filter(|&step| step > 0) {
            self.warning_of_room.call_once(|| events::warn(Warning::CheckpointRemoved { step }));
        }
        removed.is_some()
    }

    /// Removes one checkpoint if there are more than `retention` keeps, and returns its step.
    fn remove_surplus(&self, retention: Retention) -> Option<u64> {
        let run_folder = self.folder.path().ok()?;
        let mut checkpoints = Store::of_run(&run_folder).list().ok()?;
        let steps: Vec<_> = checkpoints.iter().map(|(step, _)| *step).collect();
        let milestones = self.milestones.among(&steps);
        checkpoints.retain(|(step, _)| *step == steps[0] || !milestones.contains(step));
        let written_at = |folder: &Path| {
            let time = folder.join(manifest::NAME).metadata().and_then(|file| file.modified());
            time.unwrap_or(SystemTime::UNIX_EPOCH)
        };
        let times: Vec<_> = checkpoints.iter().map(|(_, folder)| written_at(folder)).collect();
        let (step, surplus) = &checkpoints[retention.surplus(&times)?];
        self.folder.confirm(&run_folder).ok()?;
        durable::remove_folder(surplus).ok().map(|()| *step)
    }
}
