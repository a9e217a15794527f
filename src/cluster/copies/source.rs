//! Reads what a copy is made of from the run's folder, while the run goes on writing there.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use serde::Deserialize;

use super::protocol::{CHUNK_BYTES, CopyOffer, FileEnd};
use crate::checkpoint::run_id::{self, RunId};
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{CONFIG, METRICS, PLAN};
use crate::durable;
use crate::error::{Error, Result};
use crate::held_folder::HeldFolder;
use crate::setting::KEEP_COPY;

#[derive(Clone)]
pub struct CopySource {
    /// Weak, so that no sender keeps the folder locked after the run.
    folder: Weak<HeldFolder>,
    run_id: RunId,
    /// Until the run has started it may still be refused, or go back, so no copy may follow it yet.
    has_started: Arc<AtomicBool>,
    /// The first host that has shown that the run went on under another coordinator.
    witness: Arc<OnceLock<String>>,
}

/// A checkpoint on its way. Its files are open, so the run may remove it meanwhile.
pub(super) struct Outgoing {
    checkpoint: PathBuf,
    bytes: u64,
    unsent: VecDeque<Take<File>>,
}

impl CopySource {
    pub fn new(folder: &Arc<HeldFolder>) -> Result<Self> {
        Ok(Self {
            folder: Arc::downgrade(folder),
            run_id: run_id::of_run(folder)?,
            has_started: Arc::default(),
            witness: Arc::default(),
        })
    }

    pub fn note_start(&self) {
        self.has_started.store(true, Ordering::Release);
    }

    /// It is 0 until the run has started, and has saved something that it has trained.
    pub fn newest_step(&self) -> u64 {
        let run = self.path().filter(|_| self.has_started.load(Ordering::Acquire));
        run.and_then(|run| Store::of_run(&run).newest_step().ok()?).unwrap_or(0)
    }

    /// Takes the id that the keeper on `host` has in its folder.
    pub(super) fn note_kept_run(&self, host: &str, kept: &RunId) {
        if kept.has_replaced(&self.run_id) {
            self.witness.get_or_init(|| host.into());
        }
    }

    /// Why this coordinator must stop, once a keeper has shown that another has replaced it.
    pub fn replacement(&self) -> Option<Error> {
        let host = self.witness.get()?;
        Some(Error::input(format!(
            "this coordinator has been replaced: {host} holds the run as it has gone on from a copy. \
             Join the new coordinator with its ticket. To give that up and go on here instead, \
             resume, and give {host} another {KEEP_COPY}"
        )))
    }

    /// For a copy whose metrics have this end. The result is None if the checkpoint has gone already.
    pub(super) fn open(&self, step: u64, kept: &FileEnd) -> Result<Option<(CopyOffer, Outgoing)>> {
        let Some(run) = self.path() else { return Ok(None) };
        let checkpoint = Store::of_run(&run).folder_of(step);
        match self.open_in(&run, step, kept) {
            Err(_) if !checkpoint.exists() => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn path(&self) -> Option<PathBuf> {
        self.folder.upgrade()?.path_if_in_place()
    }

    fn open_in(&self, run: &Path, step: u64, kept: &FileEnd) -> Result<(CopyOffer, Outgoing)> {
        let checkpoint = Store::of_run(run).folder_of(step);
        let mut files = Vec::new();
        let mut unsent = VecDeque::new();
        for name in Checkpoint::file_names(&checkpoint)? {
            let path = checkpoint.join(&name);
            let whole = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
            let (len, file) = whole.map_err(|cause| Error::reading(&path, cause))?;
            files.push((name, len));
            unsent.push_back(file.take(len));
        }
        let metrics = match open_metrics(&run.join(METRICS), kept, step) {
            Ok((range, file)) => {
                unsent.push_back(file.take(range.end - range.start));
                range
            }
            // A run whose folder was lost has none, and its weights matter more.
            Err(_) => kept.len..kept.len,
        };
        let text = |name| {
            let path = run.join(name);
            fs::read_to_string(&path).map_err(|cause| Error::reading(&path, cause))
        };
        let outline = Checkpoint::outline(&checkpoint)?;
        let offer = CopyOffer {
            run_id: self.run_id.clone(),
            step,
            digest: outline.digest,
            milestones: outline.milestones,
            is_newest: true,
            config: text(CONFIG)?,
            plan: text(PLAN)?,
            files,
            metrics,
        };
        let outgoing = Outgoing { checkpoint, bytes: offer.bytes(), unsent };
        Ok((offer, outgoing))
    }
}

impl Outgoing {
    pub fn next_chunk(&mut self) -> Result<Vec<u8>> {
        self.unsent.retain(|file| file.limit() > 0);
        let Some(file) = self.unsent.front_mut() else { return Ok(Vec::new()) };
        let mut chunk = vec![0; file.limit().min(CHUNK_BYTES) as usize];
        file.read_exact(&mut chunk).map_err(|cause| Error::reading(&self.checkpoint, cause))?;
        Ok(chunk)
    }

    /// Whether its open files hold room that the run has given up, and needs for its next save.
    pub fn is_in_the_way(&self) -> bool {
        !self.checkpoint.exists()
            && durable::free_bytes(&self.checkpoint).is_some_and(|free| free < self.bytes)
    }
}

/// Finds the lines up to `step` that a copy lacks, and opens the file at their start. The lines after
/// them are left out, since a recovery may write those again at any moment.
fn open_metrics(path: &Path, kept: &FileEnd, step: u64) -> io::Result<(Range<u64>, File)> {
    #[derive(Deserialize)]
    struct Line {
        step: u64,
    }
    let mut file = File::open(path)?;
    let start = if FileEnd::at(&mut file, kept.len)? == *kept { kept.len } else { 0 };
    let mut end = file.seek(SeekFrom::Start(start))?;
    let mut lines = BufReader::new(&file);
    let mut text = Vec::new();
    while lines.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
        if serde_json::from_slice(&text).is_ok_and(|line: Line| line.step > step) {
            break;
        }
        end += std::mem::take(&mut text).len() as u64;
    }
    file.seek(SeekFrom::Start(start))?;
    Ok((start..end, file))
}
