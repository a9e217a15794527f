//! The name by which a run and the copies of it know each other, wherever their folders go.
//!
//! A run's own folder has it in one file, and a copy in another. So the file's name also tells which
//! of the two a folder is, and a guest never writes into a run.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::held_folder::HeldFolder;

const OF_RUN: &str = "run-id";
const OF_COPY: &str = "copy-of";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunId {
    pub name: String,
    /// How often the run has gone on from a copy. A coordinator with a lower count has been replaced.
    pub takeovers: u64,
}

impl RunId {
    pub fn random() -> Self {
        Self { name: format!("{:032x}", rand::random::<u128>()), takeovers: 0 }
    }

    /// Whether this is the same run as `other`, after it has gone on from a copy.
    pub fn has_replaced(&self, other: &Self) -> bool {
        self.name == other.name && self.takeovers > other.takeovers
    }

    fn taken_over(self) -> Self {
        Self { takeovers: self.takeovers.saturating_add(1), ..self }
    }

    /// The name is on the first line, and any takeovers on the second.
    fn read(file: &Path) -> Option<Self> {
        let text = std::fs::read_to_string(file).ok()?;
        let mut words = text.split_whitespace();
        let name = words.next()?.into();
        Some(Self { name, takeovers: words.next().map_or(Ok(0), str::parse).ok()? })
    }

    fn to_text(&self) -> String {
        format!("{}\n{}\n", self.name, self.takeovers)
    }
}

/// The id of the run that holds `folder`. One that has none, or has not begun, gets a new one. For a
/// copy it is the id that [`promote_copy`] will give it.
pub fn of_run(folder: &HeldFolder) -> Result<RunId> {
    let path = folder.path()?;
    if let Some(copied) = of_copy(&path) {
        return Ok(copied.taken_over());
    }
    let has_begun = Store::of_run(&path).newest_step()?.is_some();
    let id = RunId::read(&path.join(OF_RUN)).filter(|_| has_begun).unwrap_or_else(RunId::random);
    // A full disk must not keep a run from going on.
    if let Err(cause) = folder.write_essential(OF_RUN, &id.to_text()) {
        events::warn(Warning::NotWritten { cause });
    }
    Ok(id)
}

/// The id of the run that `folder` is a copy of, if it is one.
pub fn of_copy(folder: &Path) -> Option<RunId> {
    RunId::read(&folder.join(OF_COPY))
}

/// The id in `folder`, whether that is a copy or a run.
pub fn found_in(folder: &Path) -> Option<RunId> {
    of_copy(folder).or_else(|| RunId::read(&folder.join(OF_RUN)))
}

pub fn mark_as_copy(folder: &Path, id: &RunId) -> Result<()> {
    durable::replace_file(&folder.join(OF_COPY), id.to_text().as_bytes())?;
    durable::sync_folder(folder).map_err(|cause| Error::writing(folder, cause))
}

/// If `folder` is a copy, it is the run itself from now on.
pub fn promote_copy(folder: &HeldFolder) -> Result<()> {
    let path = folder.path()?;
    let Some(copied) = of_copy(&path) else { return Ok(()) };
    folder.write_essential(OF_RUN, &copied.taken_over().to_text())?;
    std::fs::remove_file(path.join(OF_COPY)).map_err(|cause| Error::writing(&path, cause))
}
