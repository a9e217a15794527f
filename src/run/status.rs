//! The status of a run, from its folder alone. Nothing is written there.
//!
//! What a run has last said of itself holds only while it lives. The lock on its folder shows that.
//! Some shared disks keep locks to each machine, so a status that still changes counts too.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::folder::step_of;
use crate::checkpoint::{Store, weights_folder};
use crate::cluster::Machine;
use crate::config::{CONFIG, RunSettings};
use crate::error::{Error, Result};
use crate::held_folder::is_held;
use crate::report::{self, LatestMetrics, STATUS, STATUS_INTERVAL, StoredStatus};
use crate::setting::{OUT, RESUME};
use crate::status::{Progress, RunState, Status};

/// A live run writes its status at least once in this time.
const LONGEST_PAUSE: Duration = STATUS_INTERVAL.saturating_mul(3);
/// No machine's clock is taken to be further from another's.
const MOST_CLOCK_SKEW: Duration = Duration::from_secs(24 * 3600);

pub fn status_of(run: &Path) -> Result<Status> {
    status_within(run, LONGEST_PAUSE)
}

/// Where it is in doubt whether the run lives, this waits `patience` for a sign.
pub(super) fn status_within(run: &Path, patience: Duration) -> Result<Status> {
    // Before and after the rest, since a run may end or start meanwhile.
    let was_held = is_held(run);
    let files = RunFiles::read(run)?;
    let stored = read_stored(run).filter(|stored| !files.are_newer_than(&stored.status.progress));
    let is_held = was_held || is_held(run);
    let Some(stored) = stored else { return files.status_without_record(run, is_held) };

    let age = last_sign(run).and_then(|time| time.elapsed().ok()).unwrap_or_default();
    let StoredStatus { machine, time, mut status } = stored;
    let was_live = status.progress.state.is_live();
    let is_lock_visible = is_held || machine == Machine::own().fingerprint();
    let is_current = match (was_live, is_held) {
        (false, false) => true,
        (_, true) if age < patience => true,
        (false, true) => false,
        (true, false) if is_lock_visible || age > MOST_CLOCK_SKEW => false,
        (true, _) => changes_within(run, patience),
    };
    if is_current {
        return Ok(read_stored(run).map_or(status, |newer| newer.status));
    }

    let (state, detail) = match (was_live, is_held) {
        (false, _) => (RunState::Starting, "A process prepares to resume it".into()),
        (true, true) => (
            RunState::Silent,
            format!(
                "A process holds its folder, but has said nothing since {time}. It is suspended, \
                 or prepares to resume"
            ),
        ),
        (true, false) => {
            (RunState::Killed, files.with_advice(&format!("Its process was last heard at {time}")))
        }
    };
    if state == RunState::Starting {
        status.hosts.clear();
    }
    status.progress = files.progress(state, Some(detail), status.progress);
    Ok(status)
}

fn read_stored(run: &Path) -> Option<StoredStatus> {
    serde_json::from_slice(&fs::read(run.join(STATUS)).ok()?).ok()
}

/// When the status was last written. Opening the file makes NFS ask its server.
fn last_sign(run: &Path) -> Option<SystemTime> {
    fs::File::open(run.join(STATUS)).and_then(|file| file.metadata()?.modified()).ok()
}

/// It compares no clocks, which differ between machines.
fn changes_within(run: &Path, patience: Duration) -> bool {
    let first = last_sign(run);
    let start = Instant::now();
    while start.elapsed() < patience {
        std::thread::sleep(STATUS_INTERVAL / 20);
        if last_sign(run) != first {
            return true;
        }
    }
    false
}

/// What every release has left in a run's folder.
struct RunFiles {
    metrics: Option<LatestMetrics>,
    saved_step: Option<u64>,
}

impl RunFiles {
    fn read(run: &Path) -> Result<Self> {
        let saved_step = Store::of_run(run).newest_step()?;
        Ok(Self { metrics: report::latest_metrics(run)?, saved_step })
    }

    fn step(&self) -> u64 {
        self.metrics.as_ref().map(|metrics| metrics.step).max(self.saved_step).unwrap_or(0)
    }

    /// Whether an older release, which stores no status, has gone on since the run `ended`.
    fn are_newer_than(&self, ended: &Progress) -> bool {
        !ended.state.is_live() && self.saved_step > Some(ended.step)
    }

    /// What the run has last `said`, brought up to date.
    fn progress(&self, state: RunState, detail: Option<String>, said: Progress) -> Progress {
        let metrics = self.metrics.as_ref();
        Progress {
            state,
            detail,
            step: self.step(),
            saved_step: self.saved_step,
            loss: metrics.and_then(|metrics| metrics.loss),
            validation_loss: metrics.and_then(|last| last.validation_loss).or(said.validation_loss),
            tokens_per_second: None,
            seconds_left: None,
            ..said
        }
    }

    fn with_advice(&self, sentence: &str) -> String {
        match self.saved_step {
            Some(step) => format!("{sentence}. {RESUME} goes on from step {step}"),
            None => sentence.into(),
        }
    }

    /// For a run of an older release, or one whose disk had no room for its last status.
    fn status_without_record(&self, run: &Path, is_held: bool) -> Result<Status> {
        if !is_held && self.metrics.is_none() && self.saved_step.is_none() {
            return Err(Error::input(format!(
                "{} holds no run. Name the folder that was given to {OUT}",
                run.display()
            )));
        }
        let settings = RunSettings::from_file(run.join(CONFIG)).unwrap_or_default();
        let asked_steps = settings.training.steps;
        // A finished run may have been extended since.
        let least_step = asked_steps.unwrap_or(0).max(self.step());
        let is_current = |result: &Path| step_of(result).is_none_or(|step| step >= least_step);
        let has_result = weights_folder(run).is_some_and(|result| is_current(&result));
        let (state, detail) = match (is_held, report::page_says_running(run)) {
            (true, true) => (RunState::Training, None),
            (true, false) => (RunState::Starting, None),
            _ if has_result => (RunState::Finished, None),
            (false, true) => (RunState::Killed, Some("No process holds its folder")),
            (false, false) => (RunState::Ended, Some("It has left no record of why")),
        };
        let steps = if state == RunState::Finished { Some(self.step()) } else { asked_steps };
        let known = Progress { model: settings.model, steps, ..Progress::default() };
        let progress = self.progress(state, detail.map(|detail| self.with_advice(detail)), known);
        Ok(Status { progress, hosts: Vec::new() })
    }
}
