//! `metrics.jsonl`, the one record of a run: the other outputs are rebuilt from it on a resume.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize};

use crate::config::METRICS;
use crate::error::{Error, Result};
use crate::events::{Rewards, StepRecord};
use crate::ids::Step;

/// How much of the file's end is read for its latest figures. It holds a few thousand steps.
const TAIL_BYTES: u64 = 1 << 20;

/// The validation loss after a step.
#[derive(Debug, Serialize, Deserialize)]
pub struct Evaluation {
    pub step: Step,
    /// JSON has no NaN, so it is stored as null. The key is required all the same.
    #[serde(rename = "eval_loss", deserialize_with = "Option::deserialize")]
    pub loss: Option<f64>,
    /// Empty unless several files are held out.
    #[serde(rename = "eval_loss_by_file", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub loss_by_file: BTreeMap<String, Option<f64>>,
    /// Of held-out preference pairs.
    #[serde(rename = "eval_rewards", default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "finite_rewards")]
    pub rewards: Option<Rewards>,
    /// The fingerprint of the held-out data. Losses compare only where it is the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_out: Option<String>,
}

impl Evaluation {
    pub fn new(step: Step, loss: f64) -> Self {
        Self {
            step,
            loss: Some(loss),
            loss_by_file: BTreeMap::new(),
            rewards: None,
            held_out: None,
        }
    }
}

/// A reward that was no number must not make its whole line unreadable.
fn finite_rewards<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Rewards>, D::Error> {
    serde_json::Value::deserialize(from).map(|value| serde_json::from_value(value).ok())
}

/// One line of `metrics.jsonl`.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum MetricsLine<'a> {
    Step(&'a StepRecord),
    Evaluation(&'a Evaluation),
}

impl MetricsLine<'_> {
    pub fn step(self) -> Step {
        match self {
            Self::Step(record) => record.step,
            Self::Evaluation(evaluation) => evaluation.step,
        }
    }
}

pub struct Metrics {
    file: File,
    /// The number of bytes in the file's complete lines.
    length: u64,
    /// Lines that could not be written yet, as on a full disk.
    unwritten: Vec<u8>,
}

impl Metrics {
    /// Opens the file, and cuts off the lines of steps after `done`, or all lines if that is
    /// `None`. Each line that stays is passed to `replay`.
    pub fn open(
        path: &Path,
        done: Option<Step>,
        replay: impl FnMut(MetricsLine<'_>),
    ) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let length = done.map_or(Ok(0), |done| replay_up_to(&file, done, replay))?;
        // Lines are in the order of their steps, so one truncation is enough. That is atomic, and
        // works on a full disk.
        file.set_len(length)?;
        Ok(Self { file, length, unwritten: Vec::new() })
    }

    /// A line that cannot be written now goes out with the next one.
    pub fn append(&mut self, line: MetricsLine<'_>) -> io::Result<()> {
        serde_json::to_writer(&mut self.unwritten, &line).expect("a line is plain data");
        self.unwritten.push(b'\n');
        self.flush()
    }

    /// Succeeds only if every line so far would outlive a power cut.
    pub fn sync(&mut self) -> io::Result<()> {
        self.flush()?;
        crate::durable::sync(&self.file)
    }

    /// Writes all waiting lines in one call, so that a reader does not see half a line.
    fn flush(&mut self) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.length))?;
        if let Err(cause) = self.file.write_all(&self.unwritten) {
            // If the truncation fails too, the next write overwrites the partial line.
            _ = self.file.set_len(self.length);
            return Err(cause);
        }
        self.length += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }
}

/// Passes each line up to step `done` to `replay`, and returns where the last of them ends.
fn replay_up_to(
    file: &File,
    done: Step,
    mut replay: impl FnMut(MetricsLine<'_>),
) -> io::Result<u64> {
    let mut reader = BufReader::new(file);
    let mut text = Vec::new();
    let mut read = 0;
    let mut length = 0;
    loop {
        text.clear();
        read += reader.read_until(b'\n', &mut text)? as u64;
        if !text.ends_with(b"\n") {
            return Ok(length);
        }
        let record = serde_json::from_slice(&text).ok();
        let evaluation = record.is_none().then(|| serde_json::from_slice(&text).ok()).flatten();
        match record
            .as_ref()
            .map(MetricsLine::Step)
            .or(evaluation.as_ref().map(MetricsLine::Evaluation))
        {
            Some(line) if line.step() > done => return Ok(length),
            Some(line) => replay(line),
            // Motley did not write this line. It stays only if a later line stays.
            None => continue,
        }
        length = read;
    }
}

/// Passes the lines of the run in `folder`, up to step `done`, to `visit`. It may have none.
pub(super) fn read_metrics(
    folder: &Path,
    done: Step,
    visit: impl FnMut(MetricsLine<'_>),
) -> Result<()> {
    let path = folder.join(METRICS);
    match File::open(&path).and_then(|file| replay_up_to(&file, done, visit)) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::reading(&path, cause)),
        _ => Ok(()),
    }
}

/// The learning rate of the last update up to step `done`. None if a line that could hold it is missing.
pub fn last_applied_rate(folder: &Path, done: Step) -> Result<Option<f64>> {
    let mut rate = None;
    let mut last_step = None;
    read_metrics(folder, done, |line| {
        if let MetricsLine::Step(record) = line {
            last_step = Some(record.step);
            rate = if record.skipped { rate } else { Some(record.lr) };
        }
    })?;
    Ok(rate.filter(|_| last_step == Some(done)))
}

/// The last figures in a run's `metrics.jsonl`.
#[derive(Default)]
pub struct LatestMetrics {
    pub step: u64,
    pub loss: Option<f64>,
    pub validation_loss: Option<f64>,
}

/// None if the folder has no such file. A run may be writing it meanwhile.
pub fn latest_metrics(folder: &Path) -> Result<Option<LatestMetrics>> {
    let path = folder.join(METRICS);
    let mut tail = Vec::new();
    let read = File::open(&path).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        file.read_to_end(&mut tail)
    });
    match read {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|cause| Error::reading(&path, cause))?,
    };
    let mut latest = LatestMetrics::default();
    for line in tail.split(|&byte| byte == b'\n') {
        if let Ok(StepRecord { step, loss, .. }) = serde_json::from_slice(line) {
            latest.step = step.0;
            latest.loss = loss;
        } else if let Ok(Evaluation { loss, .. }) = serde_json::from_slice(line) {
            latest.validation_loss = loss;
        }
    }
    Ok(Some(latest))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn append(metrics: &mut Metrics, step: u64) -> io::Result<()> {
        metrics.append(MetricsLine::Evaluation(&Evaluation::new(Step(step), 1.5)))
    }

    fn text(steps: &[u64]) -> String {
        steps.iter().map(|step| format!("{{\"step\":{step},\"eval_loss\":1.5}}\n")).collect()
    }

    #[test]
    fn lines_that_failed_are_written_whole_and_in_order_later() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        let mut metrics = Metrics::open(&path, None, |_| ()).unwrap();
        append(&mut metrics, 1).unwrap();

        let mut writable = std::mem::replace(&mut metrics.file, File::open(&path).unwrap());
        assert!(append(&mut metrics, 2).is_err());
        assert!(metrics.sync().is_err());
        writable.write_all(b"{\"step\":2,\"ev").unwrap();

        metrics.file = writable;
        append(&mut metrics, 3).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), text(&[1, 2, 3]));
    }

    #[test]
    fn what_a_crash_left_after_the_last_whole_line_goes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        let kept = text(&[1]) + "a line of someone else's\n" + &text(&[2]);
        for tail in ["", "{\"step\":3,\"ev", text(&[3]).trim_end(), "\0\0\0\n"] {
            fs::write(&path, kept.clone() + tail).unwrap();
            let mut replayed = Vec::new();
            let replay = |line: MetricsLine<'_>| replayed.push(line.step().0);
            append(&mut Metrics::open(&path, Some(Step(3)), replay).unwrap(), 3).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), kept.clone() + &text(&[3]));
            assert_eq!(replayed, [1, 2]);
        }
    }
}
