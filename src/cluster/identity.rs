//! What must stay the same while a run goes on: all that decides which examples come next, and what
//! the stored tensors mean.

use serde_json::json;

use super::Job;
use crate::checkpoint::{Checkpoint, Identity};
use crate::data::Dataset;
use crate::error::{Error, Result};

const FLAGS: [&str; 5] = ["seed", "batch-size", "seq-len", "no-shuffle", "optimizer"];

impl Job {
    pub(super) fn identity(&self, data: &Dataset) -> Result<Identity> {
        let (settings, mut identity) = (json!(self.settings), self.model.identity()?);
        identity.extend(FLAGS.map(|flag| (flag.into(), settings[flag].to_string())));
        identity.insert("data".into(), data.fingerprint());
        Ok(identity)
    }

    pub(super) fn check_resumable(&self, checkpoint: &Checkpoint, now: &Identity) -> Result<()> {
        let changed =
            checkpoint.run.identity.iter().filter(|&(key, was)| now.get(key) != Some(was));
        let mut differences: Vec<_> = changed
            .map(|(key, was)| difference(key, was, now.get(key).map_or("unknown", String::as_str)))
            .collect();
        let step = checkpoint.counters.step.0;
        if self.settings.training.steps < Some(step) {
            differences.push(format!("it has taken {step} steps, more than are asked for now"));
        }
        match differences.is_empty() {
            true => Ok(()),
            false => Err(Error::input(format!(
                "{} cannot be resumed: {}. Go back to what it had, or start a new run with another --out",
                checkpoint.folder.display(),
                differences.join("; ")
            ))),
        }
    }
}

fn difference(key: &str, was: &str, now: &str) -> String {
    match key {
        "data" => "the data differs".into(),
        "shapes" => "the shape of the model or its adapter differs".into(),
        "base" => "the model that it started from differs".into(),
        "rotary" => "the model's rotary frequencies differ".into(),
        flag if FLAGS.contains(&flag) => format!("--{flag} was {was} and is {now}"),
        constant => format!("the model's {constant} was {was} and is {now}"),
    }
}
