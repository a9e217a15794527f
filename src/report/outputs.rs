//! Everything that watches a run.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::metrics::{Evaluation, Line, Metrics};
use super::progress::Progress;
use super::trace::Trace;
use super::usage::Usage;
use super::{StepRecord, note};
use crate::error::{Error, Result};
use crate::ids::Step;

/// What [`Outputs`] makes in a run folder.
pub const OUTPUT_NAMES: [&str; 4] = ["metrics.jsonl", "tensorboard", "report.html", "trace.json"];

/// The run that is watched.
pub struct About {
    pub title: String,
    /// Labelled lines for the report: the model, the data, the plan.
    pub facts: Vec<(String, String)>,
    /// The names of the ranks.
    pub workers: Vec<String>,
    pub steps: u64,
    /// The step of the checkpoint that it resumes from, which may be 0.
    pub done: Option<u64>,
    pub trace: bool,
}

pub struct Outputs {
    path: PathBuf,
    metrics: Metrics,
    trace: Option<Trace>,
    usage: Usage,
    progress: Progress,
    evaluated: BTreeSet<Step>,
}

impl Outputs {
    pub fn open(folder: &Path, about: About) -> Result<Self> {
        let (path, mut evaluated) = (folder.join(OUTPUT_NAMES[0]), BTreeSet::new());
        let metrics = Metrics::open(&path, about.done.map(Step), |line| {
            if let Line::Evaluation(evaluation) = line {
                evaluated.insert(evaluation.step);
            }
        });
        let metrics = metrics.map_err(|cause| Error::writing(&path, cause))?;
        let trace = || Trace::create(&folder.join(OUTPUT_NAMES[3]), &about.workers);
        let trace = about.trace.then(trace).transpose()?;
        let (usage, progress) = (Usage::new(&about.workers), Progress::new(about.steps));
        Ok(Self { path, metrics, trace, usage, progress, evaluated })
    }

    /// Steps start again now, after a pause.
    pub fn resume(&mut self) {
        self.usage.resume();
    }

    pub fn step(&mut self, record: &StepRecord) -> Result<()> {
        self.progress.step(record);
        self.usage.step(record);
        self.trace.iter_mut().try_for_each(|trace| trace.step(record))?;
        self.metrics.append(record).map_err(|cause| Error::writing(&self.path, cause))
    }

    pub fn evaluation(&mut self, step: Step, loss: f64) -> Result<()> {
        self.say(format_args!("step {step}  validation loss {loss:.4}"));
        self.evaluated.insert(step);
        let written = self.metrics.append(&Evaluation { step, loss: Some(loss) });
        written.map_err(|cause| Error::writing(&self.path, cause))
    }

    pub fn has_evaluation(&self, step: Step) -> bool {
        self.evaluated.contains(&step)
    }

    /// Prints a line above the progress bar.
    pub fn say(&self, message: impl Display) {
        self.progress.say(message);
    }

    pub fn sync(&mut self) -> Result<()> {
        self.metrics.sync().map_err(|cause| Error::writing(&self.path, cause))
    }

    pub fn finish(self) -> Result<()> {
        drop(self.progress);
        note(&self.usage);
        self.trace.map_or(Ok(()), Trace::finish)
    }
}
