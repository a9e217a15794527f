//! Everything that watches a run.

use super::progress::Progress;
use super::usage::Usage;
use super::{Metrics, StepRecord, Trace, note, warn};
use crate::error::Result;
use crate::ids::Step;

pub struct Outputs {
    metrics: Metrics,
    trace: Option<Trace>,
    usage: Usage,
    progress: Progress,
    applied: u64,
}

impl Outputs {
    pub fn new(metrics: Metrics, trace: Option<Trace>, workers: &[String], steps: u64) -> Self {
        Self {
            metrics,
            trace,
            usage: Usage::new(workers),
            progress: Progress::new(steps),
            applied: 0,
        }
    }

    /// Steps start again now, after a pause.
    pub fn resume(&mut self) {
        self.usage.resume();
    }

    pub fn step(&mut self, record: &StepRecord) -> Result<()> {
        self.applied += u64::from(!record.skipped);
        self.progress.step(record);
        self.usage.step(record);
        self.trace.iter_mut().try_for_each(|trace| trace.step(record))?;
        self.metrics.step(record)
    }

    pub fn evaluation(&mut self, step: Step, loss: f64) -> Result<()> {
        self.progress.say(format_args!("step {step}  validation loss {loss:.4}"));
        self.metrics.evaluation(step, loss)
    }

    pub fn finish(self, steps: u64) -> Result<()> {
        drop(self.progress);
        note(&self.usage);
        if 2 * self.applied < steps {
            warn(format_args!(
                "only {} of {steps} steps were applied. If the others overflowed, start from a \
                 lower --initial-loss-scale",
                self.applied
            ));
        }
        self.trace.map_or(Ok(()), Trace::finish)
    }
}
