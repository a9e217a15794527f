//! `metrics.jsonl`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::StepRecord;
use crate::error::{Error, Result};
use crate::ids::Step;

pub struct Metrics {
    file: File,
    path: PathBuf,
}

impl Metrics {
    /// Fails if the file exists, so of two runs that start in one folder only one goes on.
    pub fn create(path: &Path) -> std::io::Result<Self> {
        Ok(Self { file: File::create_new(path)?, path: path.into() })
    }

    pub fn step(&mut self, record: &StepRecord) -> Result<()> {
        self.append(record)
    }

    pub fn evaluation(&mut self, step: Step, loss: f64) -> Result<()> {
        self.append(&serde_json::json!({ "step": step, "eval_loss": loss }))
    }

    /// In one write, so that a reader never sees half a line.
    fn append(&mut self, record: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(record).expect("a record is plain data") + "\n";
        self.file.write_all(line.as_bytes()).map_err(|cause| Error::writing(&self.path, cause))
    }
}
