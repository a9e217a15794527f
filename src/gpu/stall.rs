//! Telling a device that has stalled from one that is busy.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::failure::SubmissionError;

/// A wait is measured by counting polls of this length, and not by the clock, so that the device of
/// a laptop that slept is not taken for stalled.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(500);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// A software driver compiles inside a submission, on cores that other programs want too. It counts
/// as busy while this process uses this much CPU time between two polls.
const BUSY_CPU_MS: u64 = 20;
/// After a wait this long, CPU time no longer counts as a sign of life.
const LONGEST_BUSY: Duration = Duration::from_secs(600);

pub(super) struct StallDetector {
    is_software: bool,
    timeout_ms: AtomicU64,
    quiet_ms: AtomicU64,
}

impl StallDetector {
    pub fn new(is_software: bool) -> Self {
        let detector = Self { is_software, timeout_ms: 0.into(), quiet_ms: 0.into() };
        detector.set_timeout(DEFAULT_TIMEOUT);
        detector
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_ms.store(timeout.as_millis() as u64, Ordering::Relaxed);
    }

    /// For how long the wait that is under way has shown no sign of life.
    pub fn quiet(&self) -> Duration {
        Duration::from_millis(self.quiet_ms.load(Ordering::Relaxed))
    }

    /// Repeats `poll`, which waits for up to a [`POLL_INTERVAL`], until it has a result or the
    /// device has stalled.
    pub fn wait<T>(&self, mut poll: impl FnMut() -> Option<T>) -> Result<T, SubmissionError> {
        let mut waited = Duration::ZERO;
        let mut cpu_ms = 0;
        loop {
            if let Some(result) = poll() {
                self.quiet_ms.store(0, Ordering::Relaxed);
                return Ok(result);
            }
            waited += POLL_INTERVAL;
            let is_busy = self.is_software && waited < LONGEST_BUSY && {
                let before = std::mem::replace(&mut cpu_ms, own_cpu_ms());
                cpu_ms >= before + BUSY_CPU_MS
            };
            let quiet = if is_busy { Duration::ZERO } else { self.quiet() + POLL_INTERVAL };
            self.quiet_ms.store(quiet.as_millis() as u64, Ordering::Relaxed);
            if quiet.as_millis() as u64 >= self.timeout_ms.load(Ordering::Relaxed) {
                return Err(SubmissionError::Stalled(quiet));
            }
        }
    }
}

fn own_cpu_ms() -> u64 {
    let Ok(pid) = sysinfo::get_current_pid() else { return 0 };
    let mut system = System::new();
    let cpu = ProcessRefreshKind::nothing().without_tasks().with_cpu();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, cpu);
    system.process(pid).map_or(0, sysinfo::Process::accumulated_cpu_time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wait_gets_the_whole_limit_and_no_more() {
        let detector = StallDetector::new(false);
        detector.set_timeout(4 * POLL_INTERVAL);
        let done_at = |last: u32| {
            let mut polls = 1..;
            detector.wait(|| polls.next().filter(|&poll| poll == last))
        };
        assert_eq!([done_at(4), done_at(4)], [Ok(4), Ok(4)]);
        assert_eq!(done_at(5), Err(SubmissionError::Stalled(Duration::from_secs(2))));
    }

    #[test]
    fn a_software_device_that_keeps_the_cpu_busy_has_not_stalled() {
        let detector = StallDetector::new(true);
        let mut polls = 1..;
        detector.set_timeout(POLL_INTERVAL);
        let compute = || {
            let start = own_cpu_ms();
            while own_cpu_ms() < start + BUSY_CPU_MS {}
            polls.next().filter(|&poll| poll == 5)
        };
        assert_eq!(detector.wait(compute), Ok(5));
    }
}
