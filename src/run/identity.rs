//! What must stay the same while a run goes on: all that decides which examples come next, and what
//! the stored tensors mean. Checkpoints hold it as texts under fixed keys.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Identity, RunInfo};
use crate::config::RunSettings;
use crate::data::listed;
use crate::error::{Error, Result};
use crate::events::Event;
use crate::model::Model;
use crate::quant::Quantize;
use crate::setting::{self, ACCEPT_CHANGED_DATA, LORA_ALPHA, OUT, Setting};
use crate::train::Examples;

const DATA_KEY: &str = "data";
const OBJECTIVE_KEY: &str = "objective";
/// The objective of every model that has none on pairs.
const SFT: &str = "sft";
const QUANTIZE_KEY: &str = "quantize";
const SEQ_LEN_KEY: &str = "seq-len";

/// A setting that a run must keep.
struct FixedSetting {
    key: &'static str,
    setting: Setting,
    value: fn(&RunSettings, &Model, &Examples) -> Value,
}

const FIXED_SETTINGS: [FixedSetting; 6] = [
    FixedSetting {
        key: "seed",
        setting: setting::SEED,
        value: |run, _, _| json!(run.training.seed),
    },
    FixedSetting {
        key: "batch-size",
        setting: setting::BATCH_SIZE,
        value: |run, _, _| json!(run.training.batch_size),
    },
    FixedSetting {
        key: SEQ_LEN_KEY,
        setting: setting::SEQ_LEN,
        value: |_, _, data| json!(data.seq_len()),
    },
    FixedSetting {
        key: "no-shuffle",
        setting: setting::NO_SHUFFLE,
        value: |run, _, _| json!(run.no_shuffle),
    },
    FixedSetting {
        key: "optimizer",
        setting: setting::OPTIMIZER,
        value: |run, _, _| json!(run.training.optimizer),
    },
    FixedSetting {
        key: QUANTIZE_KEY,
        setting: setting::QUANTIZE,
        // Every choice that leaves the base's numbers as its files have them counts as `auto`.
        value: |run, model, _| match run.training.quantize {
            Quantize::Off => json!(Quantize::Auto),
            _ if model.keeps_quantized_files() => json!(Quantize::Auto),
            choice => json!(choice),
        },
    },
];

/// Adds the objective of `model`, the settings and the data to the identity `of_model`.
pub fn of_run(
    of_model: Identity,
    model: &Model,
    settings: &RunSettings,
    data: &Examples,
) -> Identity {
    let mut identity = of_model;
    for FixedSetting { key, value, .. } in FIXED_SETTINGS {
        identity.insert(key.into(), value(settings, model, data).to_string());
    }
    let objective = model.objective.as_ref().map_or(SFT, |objective| objective.name());
    identity.insert(OBJECTIVE_KEY.into(), objective.into());
    identity.insert(DATA_KEY.into(), data.fingerprint());
    identity
}

/// How a stored run rounds its base. One that does not say was not quantised.
pub fn quantize_of(run: &RunInfo) -> Quantize {
    let stored = run.identity.get(QUANTIZE_KEY);
    stored.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

/// `settings` have their steps filled in.
pub fn check_resumable(
    checkpoint: &Checkpoint,
    now: &RunInfo,
    settings: &RunSettings,
) -> Result<()> {
    let mut was = checkpoint.run.clone();
    // A run that does not say was not quantised, and not trained on pairs.
    was.identity.entry(OBJECTIVE_KEY.into()).or_insert(SFT.into());
    was.identity.entry(QUANTIZE_KEY.into()).or_insert(json!(Quantize::Auto).to_string());
    // A stored run may name the format that its files had already, where `now` says `auto`.
    let asked = json!(settings.training.quantize).to_string();
    if was.identity[QUANTIZE_KEY] == asked {
        was.identity.insert(QUANTIZE_KEY.into(), now.identity[QUANTIZE_KEY].clone());
    }
    let was = &was;
    let is_of_data = |key: &&String| [DATA_KEY, SEQ_LEN_KEY].contains(&key.as_str());
    let changed: Vec<_> = was
        .identity
        .keys()
        .filter(|&key| now.identity.get(key) != was.identity.get(key))
        .filter(|key| !(settings.accept_changed_data && is_of_data(key)))
        .collect();
    let mut differences: Vec<_> = changed.iter().map(|key| difference(key, was, now)).collect();
    differences.dedup();
    let step = checkpoint.counters.step.0;
    if settings.training.steps < Some(step) {
        differences.push(format!("it has taken {step} steps, more than are asked for now"));
    }
    if differences.is_empty() {
        return Ok(());
    }
    let other_way = if !changed.is_empty() && changed.iter().all(is_of_data) {
        format!("go on from its step with {ACCEPT_CHANGED_DATA}")
    } else {
        format!("start a new run with another {OUT}")
    };
    Err(Error::input(format!(
        "{} cannot be resumed: {}. Go back to what it had, or {other_way}",
        checkpoint.folder.display(),
        differences.join("; ")
    )))
}

/// An event each if the data or the held-out data has changed.
pub fn data_changes(was: &RunInfo, now: &RunInfo) -> Vec<Event> {
    let mut changes = Vec::new();
    if was.identity.get(DATA_KEY) != now.identity.get(DATA_KEY) {
        changes.push(Event::DataChanged);
    }
    // Format 1, which has no summary, does not say what was held out.
    if was.data_summary.is_some() && was.held_out_fingerprint != now.held_out_fingerprint {
        changes.push(Event::HeldOutDataChanged);
    }
    changes
}

fn difference(key: &str, was_run: &RunInfo, now_run: &RunInfo) -> String {
    let was = &was_run.identity[key];
    let now = now_run.identity.get(key).map_or("unknown", String::as_str);
    if let Some(FixedSetting { setting, .. }) = FIXED_SETTINGS.iter().find(|fixed| fixed.key == key)
    {
        // The values are JSON, whose quotes no user has typed.
        return format!("{setting} was {} and is {}", was.trim_matches('"'), now.trim_matches('"'));
    }
    match key {
        DATA_KEY => data_difference(was_run, now_run),
        OBJECTIVE_KEY => format!("its objective was {was} and is {now}"),
        "shapes" => "the shape of the model or its adapter differs".into(),
        "base" | "base-weights" => "the model that it started from differs".into(),
        "adapter-scale" => format!("the scale from {LORA_ALPHA} was {was} and is {now}"),
        "rotary" => "the model's rotary frequencies differ".into(),
        constant => format!("the model's {constant} was {was} and is {now}"),
    }
}

/// Names the files that have appeared or gone, if the run has recorded its files.
fn file_changes(was: &RunInfo, now: &RunInfo) -> Vec<String> {
    let only_in = |one: &RunInfo, other: &RunInfo, label: &str| {
        let others: HashSet<_> = other.data_files.iter().collect();
        let own =
            Vec::from_iter(one.data_files.iter().filter(|file| !others.contains(file)).cloned());
        (!own.is_empty() && !others.is_empty()).then(|| format!("{label}: {}", listed(&own)))
    };
    [only_in(now, was, "new"), only_in(was, now, "gone")].into_iter().flatten().collect()
}

fn data_difference(was: &RunInfo, now: &RunInfo) -> String {
    let changes = file_changes(was, now);
    if !changes.is_empty() {
        return format!("the data differs in its files ({})", changes.join("; "));
    }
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
