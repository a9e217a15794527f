//! A run's folder of checkpoints. One appears whole or not at all, and goes only once a newer one
//! is on the disk.

use std::fs;
use std::path::{Path, PathBuf};

use super::Checkpoint;
use crate::durable;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
}

/// The newest checkpoint that verifies, and the newer ones that do not, each with why.
pub struct Found {
    pub checkpoint: Checkpoint,
    pub damaged: Vec<(PathBuf, Error)>,
}

impl Store {
    pub const NAME: &str = "checkpoints";

    pub fn of_run(run: &Path) -> Self {
        Self { folder: run.join(Self::NAME) }
    }

    /// Whether `folder` lies directly in one of some run's checkpoints.
    pub fn holds(folder: &Path) -> bool {
        let name = |levels_up| {
            folder.ancestors().nth(levels_up).and_then(Path::file_name).unwrap_or_default()
        };
        name(2) == Self::NAME && name(1).to_string_lossy().starts_with("step-")
    }

    /// With their steps, newest first.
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

    /// By its name alone.
    pub fn newest_step(&self) -> Result<Option<u64>> {
        Ok(self.list()?.first().map(|(step, _)| *step))
    }

    /// None only if there is no checkpoint at all.
    pub fn newest(&self) -> Result<Option<Found>> {
        let mut damaged = Vec::new();
        for (_, folder) in self.list()? {
            match Checkpoint::open(&folder) {
                Ok(checkpoint) => return Ok(Some(Found { checkpoint, damaged })),
                Err(error) if error.kind() == ErrorKind::Input => return Err(error),
                Err(error) => damaged.push((folder, error)),
            }
        }
        damaged.first().map_or(Ok(None), |(_, error)| {
            Err(Error::input(format!(
                "{error}, and no older checkpoint is whole either. Restore it from a copy"
            )))
        })
    }

    /// Keeps a damaged checkpoint under another name, so that its step can be saved again.
    pub fn set_aside(damaged: &Path) -> Result<()> {
        durable::rename_aside(damaged, "damaged").map(drop)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }
}
