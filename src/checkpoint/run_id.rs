//! The name by which a run and the copies of it know each other, wherever their folders go.
//!
//! A run's own folder has it in one file, and a copy in another. So the file's name also tells which
//! of the two a folder is, and a guest never writes into a run.

use std::path::Path;

use super::Store;
use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::held_folder::HeldFolder;

const OF_RUN: &str = "run-id";
const OF_COPY: &str = "copy-of";

/// The id of the run that holds `folder`. One that has none, or has not begun, gets a new one.
pub fn of_run(folder: &HeldFolder) -> Result<String> {
    let path = folder.path()?;
    let has_begun = Store::of_run(&path).newest_step()?.is_some();
    let stored = read(&path.join(OF_RUN)).filter(|_| has_begun);
    let id = stored.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    // A full disk must not keep a run from going on.
    if let Err(cause) = folder.write_essential(OF_RUN, &format!("{id}\n")) {
        events::warn(Warning::NotWritten { cause });
    }
    Ok(id)
}

/// The id of the run that `folder` is a copy of, if it is one.
pub fn of_copy(folder: &Path) -> Option<String> {
    read(&folder.join(OF_COPY))
}

pub fn mark_as_copy(folder: &Path, id: &str) -> Result<()> {
    durable::replace_file(&folder.join(OF_COPY), format!("{id}\n").as_bytes())?;
    durable::sync_folder(folder).map_err(|cause| Error::writing(folder, cause))
}

/// If `folder` is a copy, it is the run itself from now on.
pub fn promote_copy(folder: &Path) -> Result<()> {
    if of_copy(folder).is_none() {
        return Ok(());
    }
    durable::rename(&folder.join(OF_COPY), &folder.join(OF_RUN))
        .map_err(|cause| Error::writing(folder, cause))
}

fn read(file: &Path) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}
