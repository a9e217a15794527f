//! Event files for TensorBoard, which hold `tensorflow.Event` messages in TFRecord frames.
//!
//! A resumed run replaces its file with one rebuilt from `metrics.jsonl`. So every reader sees each
//! step once, and what a crash or a full disk cost the old file comes back.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

use super::metrics::MetricsLine;

/// TensorBoard looks for this in a name, and reads files in the order of their names.
const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".motley";
const SESSION_START: i32 = 1;

#[derive(Message)]
struct EventMessage {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<SummaryMessage>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SummaryMessage {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// This is optional because protobuf would leave out a plain zero.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub struct EventFile(BufWriter<File>);

impl EventFile {
    /// Starts a file in `folder`, in place of any that an earlier start of this run left.
    pub fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let is_ours = |name: &str| name.starts_with(PREFIX) && name.ends_with(SUFFIX);
            if entry.file_name().to_str().is_some_and(is_ours) {
                // The old file is emptied and not removed, because an open TensorBoard may stop
                // reading for good when a file disappears.
                File::create(entry.path())?;
            }
        }
        let wall_time = unix_seconds(SystemTime::now());
        let file = File::create_new(folder.join(format!("{PREFIX}{wall_time:.6}{SUFFIX}")))?;
        let mut events = Self(BufWriter::new(file));
        let file_version = Some("brain.Event:2".into());
        events.frame(&EventMessage { wall_time, file_version, ..EventMessage::default() })?;
        // A new session makes a TensorBoard that is already open forget the earlier file.
        let session_log = Some(SessionLog { status: SESSION_START });
        events.frame(&EventMessage { wall_time, session_log, ..EventMessage::default() })?;
        Ok(events)
    }

    pub fn append(&mut self, line: MetricsLine<'_>, at: SystemTime) -> io::Result<()> {
        let mut known = Vec::new();
        let mut add = |tag: &str, value: Option<f64>| {
            known.extend(
                value.map(|value| Scalar { tag: tag.into(), simple_value: Some(value as f32) }),
            );
        };
        let (group, rewards) = match line {
            MetricsLine::Step(record) => {
                add("train/loss", record.loss);
                add("train/grad_norm", record.grad_norm);
                add("train/lr", Some(record.lr));
                add("train/loss_scale", Some(record.loss_scale.into()));
                add("train/tokens_per_second", Some(record.tokens_per_second));
                ("train", record.rewards)
            }
            MetricsLine::Evaluation(evaluation) => {
                add("eval/loss", evaluation.loss);
                for (file, &loss) in &evaluation.loss_by_file {
                    add(&format!("eval/loss/{file}"), loss);
                }
                ("eval", evaluation.rewards)
            }
        };
        if let Some(rewards) = rewards {
            add(&format!("{group}/reward_margin"), Some(rewards.margin));
            add(&format!("{group}/reward_accuracy"), Some(rewards.accuracy));
        }
        self.frame(&EventMessage {
            wall_time: unix_seconds(at),
            step: line.step().0,
            summary: Some(SummaryMessage { values: known }),
            ..EventMessage::default()
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    fn frame(&mut self, event: &EventMessage) -> io::Result<()> {
        let data = event.encode_to_vec();
        for part in [&(data.len() as u64).to_le_bytes()[..], &data] {
            self.0.write_all(part)?;
            self.0.write_all(&masked_checksum(part).to_le_bytes())?;
        }
        Ok(())
    }
}

fn masked_checksum(bytes: &[u8]) -> u32 {
    static CRC_32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    CRC_32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

fn unix_seconds(at: SystemTime) -> f64 {
    at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// Reads the steps and values under `tag` from all files of `folder`.
#[cfg(test)]
pub fn read(folder: &Path, tag: &str) -> Vec<(u64, f32)> {
    let mut points = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let bytes = fs::read(entry.unwrap().path()).unwrap();
        let mut rest = &bytes[..];
        while let Some(length) = rest.first_chunk() {
            let end = 12 + u64::from_le_bytes(*length) as usize;
            let event = EventMessage::decode(&rest[12..end]).unwrap();
            let scalars = event.summary.into_iter().flat_map(|summary| summary.values);
            let tagged = scalars.filter(|scalar| scalar.tag == tag);
            points.extend(tagged.map(|scalar| (event.step, scalar.simple_value.unwrap())));
            rest = &rest[end + 4..];
        }
    }
    points
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::ids::Step;
    use crate::report::metrics::Evaluation;

    #[test]
    fn a_record_has_the_bytes_that_tensorboards_own_writer_gives() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut events = EventFile(BufWriter::new(file.reopen().unwrap()));
        let line = MetricsLine::Evaluation(&Evaluation::new(Step(300), 0.0));
        events.append(line, UNIX_EPOCH + Duration::from_secs(1)).unwrap();
        events.flush().unwrap();
        let bytes = fs::read(file.path()).unwrap();
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(
            hex,
            "200000000000000029eda950\
             09000000000000f03f10ac022a120a100a096576616c2f6c6f73731500000000\
             5d8918ee"
        );
    }
}
