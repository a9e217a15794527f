//! Where each worker's time went.

use std::fmt;
use std::time::Instant;

use bytesize::ByteSize;

use crate::events::StepRecord;
use crate::events::{Activity, Span};

/// One worker's totals over all steps so far.
#[derive(Default)]
pub struct WorkerUsage {
    pub name: String,
    /// The seconds in which its device was at work.
    pub computing: f64,
    /// The seconds in which it sent and did not compute. A transfer that is hidden costs nothing.
    pub sending: f64,
    /// The most that it had allocated at the end of a step.
    pub bytes: u64,
    /// The most that it has kept in its host's memory.
    pub offloaded_bytes: u64,
}

pub struct TimeUsage {
    workers: Vec<WorkerUsage>,
    /// The time of all steps so far.
    seconds: f64,
    /// Work before this time, such as an evaluation, is not part of a step.
    since: Instant,
}

impl TimeUsage {
    pub fn new(workers: &[String]) -> Self {
        let named = |name: &String| WorkerUsage { name: name.clone(), ..WorkerUsage::default() };
        let workers = workers.iter().map(named).collect();
        Self { workers, seconds: 0.0, since: Instant::now() }
    }

    /// Notes that steps start again now, after a pause.
    pub fn resume(&mut self) {
        self.since = Instant::now();
    }

    /// Returns the seconds of this step in which each worker computed.
    pub fn step(&mut self, record: &StepRecord) -> Vec<f64> {
        self.seconds += record.seconds;
        let mut of_step = Vec::new();
        for (worker, stats) in self.workers.iter_mut().zip(&record.workers) {
            let computing = covered(
                stats.spans.iter().filter(|span| span.activity == Activity::Compute),
                self.since,
            );
            worker.computing += computing;
            worker.sending += covered(stats.spans.iter(), self.since) - computing;
            worker.bytes = worker.bytes.max(stats.allocated_bytes);
            worker.offloaded_bytes = worker.offloaded_bytes.max(stats.offloaded_bytes);
            of_step.push(computing);
        }
        of_step
    }

    /// The workers by rank, or none before the first step.
    pub fn workers(&self) -> impl Iterator<Item = &WorkerUsage> {
        self.workers.iter().filter(|_| self.seconds > 0.0)
    }

    /// The seconds of the steps in which a worker neither computed nor sent.
    pub fn waiting(&self, worker: &WorkerUsage) -> f64 {
        (self.seconds - worker.computing - worker.sending).max(0.0)
    }
}

/// The seconds after `since` that lie in any of the spans.
fn covered<'a>(spans: impl Iterator<Item = &'a Span>, mut since: Instant) -> f64 {
    let mut spans: Vec<_> = spans.map(|span| (span.start, span.end)).collect();
    spans.sort_unstable();
    let new_part = |(start, end): (Instant, Instant)| {
        let new = end.saturating_duration_since(start.max(since));
        since = since.max(end);
        new.as_secs_f64()
    };
    spans.into_iter().map(new_part).sum()
}

impl fmt::Display for TimeUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "computing    sending    waiting      memory")?;
        for worker in self.workers() {
            let WorkerUsage { name, computing, sending, bytes, offloaded_bytes } = worker;
            let waiting = self.waiting(worker);
            let memory = ByteSize(*bytes).to_string();
            write!(
                f,
                "\n{computing:7.1} s  {sending:7.1} s  {waiting:7.1} s  {memory:>10}  {name}"
            )?;
            if *offloaded_bytes > 0 {
                write!(f, ", and {} in its host's memory", ByteSize(*offloaded_bytes))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::events::WorkerStats;

    #[test]
    fn a_transfer_counts_only_where_no_compute_hides_it() {
        let mut usage = TimeUsage::new(&["a".into()]);
        let at = |seconds| usage.since + Duration::from_secs(seconds);
        let span = |(activity, start, end)| Span {
            activity,
            name: String::new(),
            start: at(start),
            end: at(end),
        };
        let spans = [
            (Activity::Compute, 0, 4),
            (Activity::Send, 3, 6),
            (Activity::Sync, 5, 7),
            (Activity::Compute, 9, 10),
        ];
        let workers =
            vec![WorkerStats { spans: spans.map(span).to_vec(), ..WorkerStats::default() }];
        usage.step(&StepRecord { seconds: 10.0, workers, ..StepRecord::default() });
        assert!(usage.to_string().contains("5.0 s      3.0 s      2.0 s"), "{usage}");
    }
}
