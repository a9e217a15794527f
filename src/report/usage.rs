//! Where each worker's time went.

use std::fmt;
use std::time::Instant;

use bytesize::ByteSize;

use crate::events::StepRecord;
use crate::events::{Activity, Span};

#[derive(Clone, Default)]
pub struct Account {
    pub computing: f64,
    /// Only while it did not compute: a hidden transfer costs nothing.
    pub sending: f64,
    /// The most that it had allocated at the end of a step.
    pub bytes: u64,
}

pub struct Usage {
    workers: Vec<(String, Account)>,
    seconds: f64,
    /// What lies before this is not part of a step: an evaluation, say.
    since: Instant,
}

impl Usage {
    pub fn new(workers: &[String]) -> Self {
        let workers = workers.iter().map(|name| (name.clone(), Account::default())).collect();
        Self { workers, seconds: 0.0, since: Instant::now() }
    }

    /// Steps start again now, after a pause.
    pub fn resume(&mut self) {
        self.since = Instant::now();
    }

    pub fn step(&mut self, record: &StepRecord) {
        self.seconds += record.seconds;
        for ((_, account), report) in self.workers.iter_mut().zip(&record.workers) {
            let computing = covered(
                report.spans.iter().filter(|span| span.activity == Activity::Compute),
                self.since,
            );
            account.computing += computing;
            account.sending += covered(report.spans.iter(), self.since) - computing;
            account.bytes = account.bytes.max(report.allocated_bytes);
        }
    }

    /// Each worker's name and account, and the seconds that it waited. Empty before a step.
    pub fn workers(&self) -> impl Iterator<Item = (&str, &Account, f64)> {
        self.workers.iter().filter(|_| self.seconds > 0.0).map(|(name, account)| {
            (name.as_str(), account, (self.seconds - account.computing - account.sending).max(0.0))
        })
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

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "computing    sending    waiting      memory")?;
        for (name, Account { computing, sending, bytes }, waiting) in self.workers() {
            let memory = ByteSize(*bytes).to_string();
            write!(
                f,
                "\n{computing:7.1} s  {sending:7.1} s  {waiting:7.1} s  {memory:>10}  {name}"
            )?;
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
        let mut usage = Usage::new(&["a".into()]);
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
