//! What must stay the same while a run goes on: all that decides which examples come next, and what
//! the stored tensors mean.

use serde_json::json;

use super::Job;
use crate::checkpoint::{Checkpoint, Identity, RunInfo};
use crate::data::Dataset;
use crate::error::{Error, Result};

const FLAGS: [&str; 5] = ["seed", "batch-size", "seq-len", "no-shuffle", "optimizer"];

impl Job {
    pub(super) fn identity(
        &self,
        data: &Dataset,
        resumed: Option<&Checkpoint>,
    ) -> Result<Identity> {
        let mut settings = json!(self.settings);
        settings["seq-len"] = data.summary().seq_len().into();
        let mut identity = match resumed.filter(|_| self.has_lost_its_base) {
            Some(checkpoint) => checkpoint.run.identity.clone(),
            None => self.model.identity()?,
        };
        identity.extend(FLAGS.map(|flag| (flag.into(), settings[flag].to_string())));
        identity.insert("data".into(), data.fingerprint());
        Ok(identity)
    }

    pub(super) fn check_resumable(&self, checkpoint: &Checkpoint, now: &RunInfo) -> Result<()> {
        let was = &checkpoint.run;
        let mut changed: Vec<_> =
            was.identity.iter().filter(|&(key, was)| now.identity.get(key) != Some(was)).collect();
        let is_of_data = |key: &str| ["data", "seq-len"].contains(&key);
        let is_only_data = changed.iter().all(|(key, _)| is_of_data(key));
        changed.retain(|(key, _)| !(self.settings.accept_changed_data && is_of_data(key)));
        let describe = |&(key, old): &(&String, &String)| match key.as_str() {
            "data" => data_difference(was, now),
            _ => difference(key, old, now.identity.get(key).map_or("unknown", String::as_str)),
        };
        let mut differences: Vec<_> = changed.iter().map(describe).collect();
        differences.dedup();
        let other_way = match is_only_data && !changed.is_empty() {
            true => "go on from its step with --accept-changed-data",
            false => "start a new run with another --out",
        };
        let step = checkpoint.counters.step.0;
        if self.settings.training.steps < Some(step) {
            differences.push(format!("it has taken {step} steps, more than are asked for now"));
        }
        match differences.is_empty() {
            true => Ok(()),
            false => Err(Error::input(format!(
                "{} cannot be resumed: {}. Go back to what it had, or {other_way}",
                checkpoint.folder.display(),
                differences.join("; ")
            ))),
        }
    }
}

fn data_difference(was: &RunInfo, now: &RunInfo) -> String {
    match (&was.data_summary, &now.data_summary) {
        (Some(was), Some(now)) if was != now => {
            format!("the data differs (it was {was}, and is {now})")
        }
        (Some(_), _) => "the data differs".into(),
        (None, _) => {
            "the data differs. The version that stored the run read some files wrongly, such \
                      as long documents, tool calls, reasoning and empty answers (see CHANGELOG.md)"
                .into()
        }
    }
}

fn difference(key: &str, was: &str, now: &str) -> String {
    match key {
        "shapes" => "the shape of the model or its adapter differs".into(),
        "base" | "base-weights" => "the model that it started from differs".into(),
        "rotary" => "the model's rotary frequencies differ".into(),
        flag if FLAGS.contains(&flag) => format!("--{flag} was {was} and is {now}"),
        constant => format!("the model's {constant} was {was} and is {now}"),
    }
}
