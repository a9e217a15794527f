//! The folder in which an agent keeps its copy. It is a run's folder with the newest checkpoint and
//! its milestones, and can be resumed at every moment after its first.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;
use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::protocol::{CopyOffer, FileEnd};
use crate::checkpoint::run_id::{self, RunId};
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{CONFIG, JoinSettings, METRICS, PLAN, RunSettings, resume_arguments};
use crate::durable;
use crate::error::{Error, ErrorKind, Result};
use crate::held_folder;
use crate::setting::{DATA, EVAL_DATA, KEEP_COPY, MODEL};

/// Ends the name of a checkpoint that the run has gone back from.
const SUPERSEDED: &str = "superseded";

#[derive(Clone)]
pub struct CopyFolder {
    path: PathBuf,
    /// These take the place of the coordinator's own in the copy's settings.
    host: JoinSettings,
}

impl CopyFolder {
    /// Makes the folder, unless it is there and is empty or a copy. Any other is refused.
    pub fn open(path: &Path, host: &JoinSettings) -> Result<Self> {
        if path.as_os_str().is_empty() {
            return Err(Error::input(format!("{KEEP_COPY} is empty: name a folder")));
        }
        let folder = Self { path: path.into(), host: host.clone() };
        let usable = folder.copied_run().and_then(|_| folder.try_lock());
        usable.map(|_| folder).map_err(|error| {
            error
                .with_kind(ErrorKind::Input)
                .with_advice(format_args!("Choose another {KEEP_COPY}"))
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn metrics_end(&self) -> FileEnd {
        FileEnd::of(&self.path.join(METRICS))
    }

    /// Stores the offered checkpoint. It gets its name last, so an interruption leaves the one before,
    /// and a resume cuts the metrics back to that.
    pub(super) fn receive(
        &self,
        offer: &CopyOffer,
        mut next_chunk: impl FnMut() -> Result<Vec<u8>>,
    ) -> Result<()> {
        // This comes first, since taking the lock would leave a file in a folder that is no copy.
        self.copied_run()?;
        let in_use = || Error::writing(&self.path, "another process is using it");
        let _lock = self.try_lock()?.ok_or_else(in_use)?;
        let store = Store::of_run(&self.path);
        durable::remove_leftovers(&self.path);
        durable::remove_leftovers(store.folder());
        self.require_own_coordinator(&offer.run_id)?;
        run_id::mark_as_copy(&self.path, &offer.run_id)?;

        let folder = store.folder_of(offer.step);
        if Checkpoint::digest_in(&folder).as_ref() != Some(&offer.digest) {
            self.require_room(offer.bytes())?;
            let received = durable::staged_name(&folder);
            durable::create_folder(&received, |staged| {
                receive_checkpoint(staged, offer, &mut next_chunk)?;
                if offer.is_newest { self.receive_records(offer, &mut next_chunk) } else { Ok(()) }
            })?;
            if folder.exists() {
                durable::rename_aside(&folder, SUPERSEDED)?;
            }
            durable::rename(&received, &folder)
                .and_then(|()| durable::sync_folder(store.folder()))
                .map_err(|cause| Error::writing(&folder, cause))?;
        }
        if offer.is_newest { prune(&store, offer) } else { Ok(()) }
    }

    /// How the run can go on from here, if there is a copy.
    pub fn advice(&self) -> Option<String> {
        run_id::of_copy(&self.path)?;
        let step = Store::of_run(&self.path).newest_step().ok()??;
        let path = std::path::absolute(&self.path).ok()?;
        let mut lines = vec![
            format!(
                "This host has a copy of step {step}. If the coordinator is lost for good, stop any \
                 `motley join` here, and run"
            ),
            format!("  motley train {}", resume_arguments(&path)),
            "Give the other hosts the new ticket, and never resume the old coordinator".into(),
        ];
        let stored = RunSettings::from_file(path.join(CONFIG)).unwrap_or_default();
        for (setting, files) in [(DATA, &stored.data), (EVAL_DATA, &stored.eval_data)] {
            if !files.iter().all(|file| file.exists()) {
                let names = files.iter().map(|file| file.display()).format(" ");
                lines.push(format!("Add {setting} with this host's path to {names}"));
            }
        }
        let is_adapter = stored.lora_rank.is_some() || stored.adapter.is_some();
        if is_adapter && !stored.model.as_ref().is_some_and(|base| Path::new(base).exists()) {
            let base = stored.model.unwrap_or_else(|| "the adapter's base".into());
            lines.push(format!(
                "Add {MODEL} with this host's path to {base}, unless that is on the hub"
            ));
        }
        Some(lines.join("\n"))
    }

    /// The id of the run that this is a copy of, or None if it is empty. It fails if it is neither.
    fn copied_run(&self) -> Result<Option<RunId>> {
        if let Some(id) = run_id::of_copy(&self.path) {
            return Ok(Some(id));
        }
        let entries = match fs::read_dir(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            entries => entries.map_err(|cause| Error::writing(&self.path, cause))?,
        };
        let mut names = entries.flatten().map(|entry| entry.file_name().display().to_string());
        // An empty disk has these too.
        match names.find(|name| !name.starts_with('.') && name != "lost+found") {
            Some(name) => Err(Error::input(format!(
                "{} holds {name}, and is not a copy. A copy that has been resumed is a run",
                self.path.display()
            ))),
            None => Ok(None),
        }
    }

    /// Refuses another run, and a coordinator of this one that has been replaced.
    fn require_own_coordinator(&self, offered: &RunId) -> Result<()> {
        let what = match self.copied_run()? {
            Some(own) if own.name != offered.name => "another run",
            Some(own) if own.has_replaced(offered) => {
                "this run as it went on under another coordinator"
            }
            _ => return Ok(()),
        };
        Err(Error::input(format!(
            "{} holds a copy of {what}. Empty it, or choose another {KEEP_COPY}",
            self.path.display()
        )))
    }

    fn require_room(&self, bytes: u64) -> Result<()> {
        let Some(free) = durable::free_bytes(&self.path).filter(|&free| free < bytes) else {
            return Ok(());
        };
        let message = format!(
            "the disk of {} has {} free, and the checkpoint takes {}",
            self.path.display(),
            ByteSize(free),
            ByteSize(bytes)
        );
        Err(Error::new(ErrorKind::DiskFull, message))
    }

    /// It is held only during a copy, so that an agent which keeps trying to join is not in a resume's way.
    fn try_lock(&self) -> Result<Option<File>> {
        held_folder::try_lock(&self.path).map_err(|cause| Error::writing(&self.path, cause))
    }

    /// Brings the metrics, the settings and the plan up to date.
    fn receive_records(
        &self,
        offer: &CopyOffer,
        next_chunk: &mut impl FnMut() -> Result<Vec<u8>>,
    ) -> Result<()> {
        let metrics = self.path.join(METRICS);
        let staged = durable::staged_name(&metrics);
        receive_file(&staged, offer.metrics.end.saturating_sub(offer.metrics.start), next_chunk)?;
        let appended = || {
            let mut file = File::options().append(true).open(&metrics)?;
            if file.metadata()?.len() != offer.metrics.start {
                return Err(io::Error::other("it has changed meanwhile"));
            }
            io::copy(&mut File::open(&staged)?, &mut file)?;
            durable::sync(&file).and_then(|()| fs::remove_file(&staged))
        };
        let written =
            if offer.metrics.start == 0 { durable::rename(&staged, &metrics) } else { appended() };
        written.map_err(|cause| Error::writing(&metrics, cause))?;

        let config = self.host.take_over_stored(&offer.config)?;
        durable::replace_file(&self.path.join(CONFIG), config.as_bytes())?;
        durable::replace_file(&self.path.join(PLAN), offer.plan.as_bytes())?;
        durable::sync_folder(&self.path).map_err(|cause| Error::writing(&self.path, cause))
    }
}

/// Leaves the `newest` checkpoint and its milestones. Later steps are only set aside, since the run
/// may have gone back by mistake.
fn prune(store: &Store, newest: &CopyOffer) -> Result<()> {
    for (step, folder) in store.list()? {
        if step > newest.step {
            durable::rename_aside(&folder, SUPERSEDED)?;
        } else if step < newest.step && !newest.milestones.contains(&step) {
            // One that cannot be removed now is tried again after the next copy.
            _ = durable::remove_folder(&folder);
        }
    }
    Ok(())
}

/// Writes the offer's files into `folder`, and verifies them against their manifest.
fn receive_checkpoint(
    folder: &Path,
    offer: &CopyOffer,
    next_chunk: &mut impl FnMut() -> Result<Vec<u8>>,
) -> Result<()> {
    let failed = |cause| Error::writing(folder, cause);
    let mut hashes = BTreeMap::new();
    let mut subfolders = BTreeSet::new();
    for (name, len) in &offer.files {
        let mut parts = Path::new(name).components();
        if name.is_empty() || !parts.all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::other(format!("{name:?} is not a path within a checkpoint")));
        }
        let path = folder.join(name);
        let parents = path.ancestors().skip(1).take_while(|parent| *parent != folder);
        subfolders.extend(parents.map(Path::to_owned));
        fs::create_dir_all(path.parent().unwrap_or(folder)).map_err(failed)?;
        hashes.insert(name.clone(), receive_file(&path, *len, next_chunk)?);
    }
    subfolders.iter().try_for_each(|subfolder| durable::sync_folder(subfolder)).map_err(failed)?;
    Checkpoint::verify_received(folder, offer.step, &hashes)
}

/// Writes a new file of `len` bytes, and returns its SHA-256.
fn receive_file(
    path: &Path,
    len: u64,
    next_chunk: &mut impl FnMut() -> Result<Vec<u8>>,
) -> Result<String> {
    let failed = |cause| Error::writing(path, cause);
    let mut file = durable::create_file(path).map_err(failed)?;
    let mut hash = Sha256::new();
    let mut left = len;
    while left > 0 {
        let chunk = next_chunk()?;
        if !(1..=left).contains(&(chunk.len() as u64)) {
            return Err(Error::other("a file is not as long as the coordinator has said"));
        }
        left -= chunk.len() as u64;
        hash.update(&chunk);
        file.write_all(&chunk).map_err(failed)?;
    }
    durable::sync(&file).map_err(failed)?;
    Ok(format!("{:x}", hash.finalize()))
}
