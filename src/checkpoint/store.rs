//! The folder that holds a run's checkpoints. A checkpoint appears in it whole or not at all, and
//! is removed only once a newer one is on the disk.

use std::fs;
use std::path::{Path, PathBuf};

use super::Checkpoint;
use crate::durable;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
}

/// The newest checkpoint that verifies, and the newer ones that do not.
pub struct Found {
    pub checkpoint: Checkpoint,
    /// The newest comes first.
    pub damaged: Vec<DamagedCheckpoint>,
}

pub struct DamagedCheckpoint {
    pub folder: PathBuf,
    pub error: Error,
}

impl Store {
    pub const NAME: &str = crate::run_layout::CHECKPOINTS;

    pub fn of_run(run: &Path) -> Self {
        Self { folder: run.join(Self::NAME) }
    }

    /// Lists the step and the folder of each checkpoint, newest first.
    pub fn list(&self) -> Result<Vec<(u64, PathBuf)>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
        };
        let step = |entry: fs::DirEntry| {
            Some((
                entry.file_name().to_str()?.strip_prefix("step-")?.parse::<u64>().ok()?,
                entry.path(),
            ))
        };
        let entries = entries.map_err(|cause| Error::reading(&self.folder, cause))?;
        let mut steps: Vec<_> = entries.into_iter().filter_map(step).collect();
        steps.sort_unstable();
        steps.reverse();
        Ok(steps)
    }

    /// Returns the newest step, going by the folders' names without verifying anything.
    pub fn newest_step(&self) -> Result<Option<u64>> {
        Ok(self.list()?.first().map(|(step, _)| *step))
    }

    /// Opens the newest checkpoint that is not damaged. Any other failure is returned, so that no
    /// progress is dropped because of it. The result is `None` only if there is no checkpoint.
    pub fn newest(&self) -> Result<Option<Found>> {
        let mut damaged = Vec::new();
        for (_, folder) in self.list()? {
            match Checkpoint::open(&folder) {
                Ok(checkpoint) => return Ok(Some(Found { checkpoint, damaged })),
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    damaged.push(DamagedCheckpoint { folder, error });
                }
                Err(error) => return Err(error),
            }
        }
        let Some(DamagedCheckpoint { error, .. }) = damaged.into_iter().next() else {
            return Ok(None);
        };
        let message =
            format!("{error}, and no older checkpoint is whole either. Restore it from a copy");
        Err(Error::input(message).with_source(error))
    }

    /// Keeps a damaged checkpoint under another name, so that its step can be saved again.
    pub fn set_aside(damaged: &Path) -> Result<()> {
        durable::rename_aside(damaged, "damaged").map(drop)
    }

    /// Where the checkpoint of `step` is, or would be.
    pub fn folder_of(&self, step: u64) -> PathBuf {
        self.folder.join(format!("step-{step:08}"))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }
}
