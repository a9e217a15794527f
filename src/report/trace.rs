//! A run's actions and transfers, in the trace event format that Perfetto opens.

use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::json;

use crate::events::StepRecord;
use crate::events::{Activity, Span};

pub struct Trace {
    file: BufWriter<File>,
    /// The time that the trace calls 0.
    origin: Instant,
    /// How many events have been written.
    events: u64,
}

/// Returns `first`, or if an earlier start of the run took that name, the first free one of
/// `trace-2.json`, `trace-3.json` and so on.
pub fn free_path(first: PathBuf) -> PathBuf {
    let numbered = (2..).map(|number| first.with_file_name(format!("trace-{number}.json")));
    let mut paths = std::iter::once(first.clone()).chain(numbered);
    paths.find(|path| path.symlink_metadata().is_err()).expect("a free number")
}

impl Trace {
    /// Starts a trace of the workers with these names. Perfetto opens it even if it is never
    /// finished.
    pub fn create(path: &Path, workers: &[String]) -> Result<Self> {
        let file = BufWriter::new(File::create_new(path)?);
        let mut trace = Self { file, origin: Instant::now(), events: 0 };
        for (rank, name) in workers.iter().enumerate() {
            trace.event(json!({ "ph": "M", "name": "process_name", "pid": rank + 1, "args": { "name": name } }))?;
        }
        Ok(trace)
    }

    pub fn step(&mut self, record: &StepRecord) -> Result<()> {
        for (rank, report) in record.workers.iter().enumerate() {
            report.spans.iter().try_for_each(|span| self.span(rank + 1, span, record))?;
        }
        self.file.flush()
    }

    pub fn finish(&mut self) -> Result<()> {
        self.file.write_all(b"\n]\n")?;
        self.file.flush()
    }

    fn span(&mut self, pid: usize, span: &Span, record: &StepRecord) -> Result<()> {
        let [start, end] = [span.start, span.end]
            .map(|at| at.saturating_duration_since(self.origin).as_micros() as u64);
        let name = &span.name;
        let track = match span.activity {
            Activity::Compute => {
                let args = json!({ "step": record.step });
                let event = json!({ "ph": "X", "name": name, "pid": pid, "tid": pid, "ts": start, "dur": end - start, "args": args });
                return self.event(event);
            }
            Activity::Send => "send",
            Activity::Sync => "sync",
        };
        // Transfers overlap without nesting, which the format allows only for async events.
        let id = json!({ "local": self.events });
        let args = json!({ "step": record.step, "what": name });
        self.event(json!({ "ph": "b", "cat": track, "name": track, "id2": id, "pid": pid, "ts": start, "args": args }))?;
        self.event(
            json!({ "ph": "e", "cat": track, "name": track, "id2": id, "pid": pid, "ts": end }),
        )
    }

    fn event(&mut self, event: serde_json::Value) -> Result<()> {
        let before = if self.events == 0 { '[' } else { ',' };
        self.events += 1;
        write!(self.file, "{before}\n{event}")
    }
}
