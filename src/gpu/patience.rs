//! Telling a device that has stalled from one that is busy.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Waits are counted in these, so that a laptop that slept is not taken for stalled.
pub(super) const GLANCE: Duration = Duration::from_millis(500);
const USUAL: Duration = Duration::from_secs(30);
/// A software driver compiles inside a submission, on cores that others want too. It counts as
/// busy while this process takes that much CPU time in a glance, but not for ever.
const BUSY_CPU_MS: u64 = 20;
const LONGEST_BUSY: Duration = Duration::from_secs(600);

pub(super) struct Patience {
    is_software: bool,
    limit_ms: AtomicU64,
    quiet_ms: AtomicU64,
}

impl Patience {
    pub fn new(is_software: bool) -> Self {
        let patience = Self { is_software, limit_ms: 0.into(), quiet_ms: 0.into() };
        patience.set_limit(USUAL);
        patience
    }

    pub fn set_limit(&self, limit: Duration) {
        self.limit_ms.store(limit.as_millis() as u64, Ordering::Relaxed);
    }

    /// For how long the wait that is under way has shown no sign of life.
    pub fn quiet(&self) -> Duration {
        Duration::from_millis(self.quiet_ms.load(Ordering::Relaxed))
    }

    /// Repeats `glance`, which waits for up to a [`GLANCE`], until it has a result or the device
    /// has stalled.
    pub fn wait<T>(&self, mut glance: impl FnMut() -> Option<T>) -> Result<T, String> {
        let (mut waited, mut cpu_ms) = (Duration::ZERO, 0);
        loop {
            if let Some(result) = glance() {
                self.quiet_ms.store(0, Ordering::Relaxed);
                return Ok(result);
            }
            waited += GLANCE;
            let is_busy = self.is_software && waited < LONGEST_BUSY && {
                let before = std::mem::replace(&mut cpu_ms, own_cpu_ms());
                cpu_ms >= before + BUSY_CPU_MS
            };
            let quiet = if is_busy { Duration::ZERO } else { self.quiet() + GLANCE };
            self.quiet_ms.store(quiet.as_millis() as u64, Ordering::Relaxed);
            if quiet.as_millis() as u64 >= self.limit_ms.load(Ordering::Relaxed) {
                return Err(format!("stalled: it finished no work for {quiet:?} (--host-timeout)"));
            }
        }
    }
}

fn own_cpu_ms() -> u64 {
    let Ok(pid) = sysinfo::get_current_pid() else { return 0 };
    let (mut system, cpu) =
        (System::new(), ProcessRefreshKind::nothing().without_tasks().with_cpu());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, cpu);
    system.process(pid).map_or(0, sysinfo::Process::accumulated_cpu_time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wait_gets_the_whole_limit_and_no_more() {
        let patience = Patience::new(false);
        patience.set_limit(4 * GLANCE);
        let done_at = |last: u32| {
            let mut glances = 1..;
            patience.wait(|| glances.next().filter(|&glance| glance == last))
        };
        assert_eq!([done_at(4), done_at(4)], [Ok(4), Ok(4)]);
        assert!(done_at(5).unwrap_err().contains("no work for 2s"));
    }

    #[test]
    fn a_software_device_that_keeps_the_cpu_busy_has_not_stalled() {
        let (patience, mut glances) = (Patience::new(true), 1..);
        patience.set_limit(GLANCE);
        let compute = || {
            let start = own_cpu_ms();
            while own_cpu_ms() < start + BUSY_CPU_MS {}
            glances.next().filter(|&glance| glance == 5)
        };
        assert_eq!(patience.wait(compute), Ok(5));
    }
}
