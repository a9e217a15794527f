//! The status of a run, from its folder alone. Nothing is written there.
//!
//! What a run has last said of itself holds only while it lives. The lock on its folder shows that.
//! Some shared disks keep locks to each machine, so a status that still changes counts too.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::folder::ResultSteps;
use crate::checkpoint::{Store, run_id, weights_folder};
use crate::cluster::Machine;
use crate::config::{CONFIG, METRICS, RunSettings};
use crate::error::{Error, Result};
use crate::held_folder::is_held;
use crate::report::{self, LatestMetrics, STATUS, STATUS_INTERVAL, StoredStatus};
use crate::setting::{OUT, RESUME};
use crate::status::{RunProgress, RunState, Status};

/// A live run writes its status at least once in this time.
const LONGEST_PAUSE: Duration = STATUS_INTERVAL.saturating_mul(3);
/// No machine's clock is taken to be further from another's.
const MOST_CLOCK_SKEW: Duration = Duration::from_secs(24 * 3600);

pub fn status_of(run: &Path) -> Result<Status> {
    status_within(run, LONGEST_PAUSE)
}

/// Where it is in doubt whether the run lives, this waits `patience` for a sign.
fn status_within(run: &Path, patience: Duration) -> Result<Status> {
    // Before and after the rest, since a run may end or start meanwhile.
    let was_held = is_held(run);
    let files = RunFiles::read(run)?;
    let stored = read_stored(run).filter(|stored| !files.supersede(&stored.status.progress));
    let is_held = was_held || is_held(run);
    let Some(stored) = stored else { return files.status_without_record(is_held) };
    if is_current(run, &stored, is_held, patience) {
        return Ok(read_stored(run).unwrap_or(stored).status);
    }

    let StoredStatus { time, status: Status { progress: said, mut hosts }, .. } = stored;
    let (state, detail) = if !said.state.is_live() {
        hosts.clear();
        (RunState::Starting, Some("A process prepares to resume it".into()))
    } else if is_held {
        let detail = format!(
            "A process holds its folder, but has said nothing since {time}. It is suspended, or \
             prepares to resume"
        );
        (RunState::Silent, Some(detail))
    } else if files.has_result(said.steps) {
        (RunState::Finished, None)
    } else {
        let detail = files.with_advice(&format!("Its process was last heard at {time}"));
        (RunState::Killed, Some(detail))
    };
    Ok(Status { progress: files.progress(state, detail, said), hosts })
}

/// Whether what the run has `stored` of itself is still true.
fn is_current(run: &Path, stored: &StoredStatus, is_held: bool, patience: Duration) -> bool {
    let age = last_sign(run).and_then(|time| time.elapsed().ok()).unwrap_or_default();
    if !stored.status.progress.state.is_live() {
        // A run holds its folder for a moment after its last word.
        return !is_held || age < patience;
    }
    if is_held {
        return age < patience || changes_within(run, patience);
    }
    let is_elsewhere = stored.machine != Machine::own().fingerprint();
    is_elsewhere && age < MOST_CLOCK_SKEW && changes_within(run, patience)
}

fn read_stored(run: &Path) -> Option<StoredStatus> {
    serde_json::from_slice(&fs::read(run.join(STATUS)).ok()?).ok()
}

/// When the status was last written.
fn last_sign(run: &Path) -> Option<SystemTime> {
    last_change(&run.join(STATUS))
}

/// Opening the file makes NFS ask its server, instead of its cache.
fn last_change(file: &Path) -> Option<SystemTime> {
    fs::File::open(file).and_then(|file| file.metadata()?.modified()).ok()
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
struct RunFiles<'a> {
    run: &'a Path,
    metrics: Option<LatestMetrics>,
    saved_step: Option<u64>,
}

impl<'a> RunFiles<'a> {
    fn read(run: &'a Path) -> Result<Self> {
        let saved_step = Store::of_run(run).newest_step()?;
        Ok(Self { run, metrics: report::latest_metrics(run)?, saved_step })
    }

    fn step(&self) -> u64 {
        self.metrics.as_ref().map(|metrics| metrics.step).max(self.saved_step).unwrap_or(0)
    }

    /// Whether an older release, which stores no status, has gone on since the run `said` this.
    fn supersede(&self, said: &RunProgress) -> bool {
        // Both times are from the disk's clock.
        let is_later = last_change(&self.run.join(METRICS)).zip(last_sign(self.run)).is_some_and(
            |(written, sign)| written.duration_since(sign).is_ok_and(|gap| gap > LONGEST_PAUSE),
        );
        self.step() > said.step && (is_later || !said.state.is_live())
    }

    /// Whether the folder has the result of its last step, and of `steps` at least unless it stopped
    /// early. A finished run may have been extended since.
    fn has_result(&self, steps: Option<u64>) -> bool {
        let is_final = |result: ResultSteps| {
            result.last >= self.step() && (result.is_by_loss || Some(result.last) >= steps)
        };
        weights_folder(self.run).is_some_and(|result| ResultSteps::of(&result).is_none_or(is_final))
    }

    /// What the run has last `said`, brought up to date.
    fn progress(&self, state: RunState, detail: Option<String>, said: RunProgress) -> RunProgress {
        let metrics = self.metrics.as_ref();
        RunProgress {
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

    /// For a copy, a run of an older release, or one whose disk had no room for its last status.
    fn status_without_record(&self, is_held: bool) -> Result<Status> {
        let run = self.run;
        if !is_held && self.metrics.is_none() && self.saved_step.is_none() {
            return Err(Error::input(format!(
                "{} holds no run. Name the folder that was given to {OUT}",
                run.display()
            )));
        }
        let settings = RunSettings::from_file(run.join(CONFIG)).unwrap_or_default();
        let asked_steps = settings.training.steps;
        let (state, detail) = match (is_held, report::page_says_running(run)) {
            _ if run_id::of_copy(run).is_some() => {
                (RunState::Copy, Some("A host keeps this of a run on another"))
            }
            (true, true) => (RunState::Training, None),
            (true, false) => (RunState::Starting, None),
            _ if self.has_result(asked_steps) => (RunState::Finished, None),
            (false, true) => (RunState::Killed, Some("No process holds its folder")),
            (false, false) => (RunState::Ended, Some("It has left no record of why")),
        };
        let steps = if state == RunState::Finished { Some(self.step()) } else { asked_steps };
        let known = RunProgress { model: settings.model, steps, ..RunProgress::default() };
        let progress = self.progress(state, detail.map(|detail| self.with_advice(detail)), known);
        Ok(Status { progress, hosts: Vec::new() })
    }
}

#[cfg(test)]
mod tests;
