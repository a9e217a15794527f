//! What a run is made of: its settings, its model and its data, each checked.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::json;

use super::hosts::{HostSettings, Hosts, Offer};
use super::layout::Layout;
use super::problem::{Brief, Lengths};
use super::run_folder::weights_in;
use super::saver::Interval;
use super::settings::{COUNT, require};
use super::{Number, Settings, described, precision};
use crate::checkpoint::{Checkpoint, Identity, Store};
use crate::data::{Dataset, Limits, Tokenizer};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::hf::Family;
use crate::model::{Lora, Model};
use crate::report;
use crate::schedule::Forecast;

/// What to train, on what, and where to.
#[derive(Clone, Debug, Serialize, Args)]
#[serde(rename_all = "kebab-case")]
pub struct JobSettings {
    /// A hub id or a Hugging Face folder. A folder without weights starts from random ones
    #[arg(long, value_name = "M")]
    pub model: Option<String>,
    /// Text, chats or token ids: as text, JSONL, JSON, CSV, Parquet or .bin
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub data: Vec<PathBuf>,
    /// Held-out files, for a validation loss at the start, at intervals and at the end
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub eval_data: Vec<PathBuf>,
    /// Hold out this share of the examples instead
    #[arg(long, value_name = "X")]
    pub eval_fraction: Option<f64>,
    /// Leave out rows that cannot be read, and count them, instead of stopping
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    pub skip_bad_rows: bool,
    /// Steps between evaluations. By default a tenth of the steps, and at least 50
    #[arg(long, value_name = "N")]
    pub eval_every: Option<u64>,
    /// The run folder, which must not hold a run. By default a new one under runs/
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on with the run in --out, or start it if there is none
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    #[serde(skip)]
    pub resume: bool,
    /// In steps, or as a time. The last step is always saved
    #[arg(long, value_name = "N|10m", default_value = "10m")]
    pub checkpoint_every: Interval,
    /// How many of the newest stay
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub keep_checkpoints: usize,
    /// Passes over the data: one, unless --steps is given. With both, the run ends at the first
    #[arg(long, value_name = "N")]
    pub epochs: Option<u64>,
    /// Take the examples in file order
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    pub no_shuffle: bool,
    /// Of the result. By default that of the source's weights, or f32
    #[arg(long)]
    pub save_dtype: Option<Number>,
    /// Write every action and transfer to trace.json in the run folder, for Perfetto
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    pub trace: bool,
    /// Freeze the model and train a new LoRA adapter of this rank
    #[arg(long, value_name = "R", help_heading = "LoRA")]
    pub lora_rank: Option<usize>,
    /// Its changes are multiplied by this over the rank. By default twice the rank
    #[arg(long, value_name = "A", help_heading = "LoRA")]
    pub lora_alpha: Option<f64>,
    /// The linear layers that it changes. By default all but the head
    #[arg(long, value_name = "q_proj,..", value_delimiter = ',', help_heading = "LoRA")]
    pub lora_targets: Vec<String>,
    /// Go on from this PEFT adapter instead
    #[arg(long, value_name = "DIR", help_heading = "LoRA")]
    pub adapter: Option<PathBuf>,
    #[command(flatten)]
    #[serde(flatten)]
    pub training: Settings,
    #[command(flatten)]
    #[serde(flatten)]
    pub hosts: HostSettings,
}

/// A run whose model and settings have been checked.
pub struct Job {
    pub(super) settings: JobSettings,
    pub(super) model: Model,
}

impl JobSettings {
    /// What can be checked without any file, which a launcher's other tasks may lack.
    pub(super) fn check_flags(&self) -> Result<()> {
        self.training.check()?;
        self.hosts.check()
    }

    fn check(&self) -> Result<()> {
        self.check_flags()?;
        self.training.pins()?;
        require("epochs", self.epochs, COUNT)?;
        require("eval-every", self.eval_every, COUNT)?;
        require("keep-checkpoints", self.keep_checkpoints as u64, COUNT)?;
        require(
            "eval-fraction",
            self.eval_fraction,
            ("between 0 and 1", |x: f64| x > 0.0 && x < 1.0),
        )?;
        if self.eval_fraction.is_some() && !self.eval_data.is_empty() {
            return Err(Error::input("give --eval-data or --eval-fraction, not both"));
        }
        if self.eval_every.is_some() && self.eval_fraction.is_none() && self.eval_data.is_empty() {
            return Err(Error::input("--eval-every needs --eval-data or --eval-fraction"));
        }
        if let Some(config) = self
            .data
            .iter()
            .chain(&self.eval_data)
            .find(|file| file.extension() == Some("toml".as_ref()))
        {
            return Err(Error::input(format!(
                "{} would be read as data. Put a config file straight after `motley train`",
                config.display()
            )));
        }
        let shapes_adapter = self.lora_alpha.is_some() || !self.lora_targets.is_empty();
        if self.adapter.is_some() && (shapes_adapter || self.lora_rank.is_some()) {
            return Err(Error::input(
                "an --adapter brings its own rank, alpha and targets: leave out the --lora flags",
            ));
        }
        if shapes_adapter && self.lora_rank.is_none() {
            return Err(Error::input("--lora-alpha and --lora-targets need a --lora-rank"));
        }
        // A mistyped name should not cost a download.
        for file in self.data.iter().chain(&self.eval_data).chain(&self.adapter) {
            file.metadata()
                .map_err(|cause| Error::reading(file, format_args!("{cause}. Check its path")))?;
        }
        Ok(())
    }

    fn open_model(&self) -> Result<Model> {
        let missing = || Error::input("there is no model: name a hub id or a folder with --model");
        let Some(name) = &self.model else {
            return Model::open(&weights_in(
                &self.adapter.as_ref().ok_or_else(missing)?.to_string_lossy(),
            )?);
        };
        let name = weights_in(name)?;
        if (self.adapter.is_some() || self.lora_rank.is_some()) && Store::holds(name.as_ref()) {
            return Err(Error::input(format!(
                "an adapter needs its base for good, and {name} is a checkpoint that its run will \
                 remove. Make a lasting copy with `motley export`, and name that"
            )));
        }
        let model = Model::open(&name)?;
        match (&self.adapter, self.lora_rank.map(Lora::new)) {
            (Some(folder), _) => {
                model.with_adapter(weights_in(&folder.to_string_lossy())?.as_ref())
            }
            (None, Some(usual)) => {
                let (alpha, targets) =
                    (self.lora_alpha.unwrap_or(usual.alpha), self.lora_targets.clone());
                model.with_lora(&Lora { alpha, targets, ..usual })
            }
            (None, None) => Ok(model),
        }
    }
}

impl Job {
    pub fn new(mut settings: JobSettings) -> Result<Self> {
        settings.check()?;
        let model = settings.open_model()?;
        model.notices().for_each(report::warn);

        let (training, config) =
            (&mut settings.training, &model.origin.as_ref().expect("an opened model").config);
        training.lr = Some(training.resolved_lr(&model));
        let (seq_len, most) =
            (*training.seq_len.insert(training.resolved_seq_len(&model)), config.max_positions);
        // An example's last token is only a target.
        if seq_len - 1 > most {
            let beyond = format!(
                "--seq-len {seq_len} is beyond the {most} positions that the model was made for"
            );
            match config.family {
                Family::Gpt2 => return Err(Error::input(format!("{beyond}. Lower it"))),
                _ => report::warn(beyond),
            }
        }
        Ok(Self { settings, model })
    }

    /// The plan that `run` would take here, or on the hardware that a file describes.
    pub fn forecast(&self, cluster: Option<&Path>) -> Result<Forecast> {
        let (data, held_out) =
            (!self.settings.data.is_empty()).then(|| self.data()).transpose()?.unzip();
        let (training, lengths) =
            (&self.settings.training, self.lengths(data.iter().chain(held_out.iter().flatten())));
        match cluster {
            Some(_)
                if !(training.devices.is_empty()
                    && training.memory.is_empty()
                    && training.plan.is_none()) =>
            {
                Err(Error::input(
                    "with --cluster, its file gives the devices and their memory: leave out --devices, --memory and --plan",
                ))
            }
            Some(file) => described::forecast(file, &self.model, training, lengths),
            None => {
                if self.settings.hosts.invites() {
                    report::warn(
                        "this is the plan for this host alone. Describe all hosts with --cluster",
                    );
                }
                let hosts = &mut Hosts::new(
                    Offer::own(&training.devices, &training.memory)?,
                    training,
                    None,
                );
                let (model, operands) = (&self.model, Dtype::F32);
                let mut brief = Brief { model, settings: training, lengths, operands, saves: true };
                brief.operands = precision::choose(hosts, &brief, None)?;
                Layout::first(hosts, &brief)?.forecast(&brief)
            }
        }
    }

    /// What to train on, and what is held out.
    pub(super) fn data(&self) -> Result<(Dataset, Option<Dataset>)> {
        let JobSettings { data, eval_data, eval_fraction, skip_bad_rows, training, .. } =
            &self.settings;
        let tokenizer = Tokenizer::open(self.model.folder().expect("an opened model"))?;
        let limits = Limits {
            seq_len: training.resolved_seq_len(&self.model),
            vocab_size: self.model.vocabulary,
        };
        let open = if *skip_bad_rows { Dataset::open_skipping } else { Dataset::open };
        let data = open(data, &tokenizer, limits)?;
        match eval_fraction {
            Some(fraction) => data
                .split(*fraction, training.seed.into())
                .map(|(rest, held_out)| (rest, Some(held_out))),
            None => Ok((
                data,
                (!eval_data.is_empty()).then(|| open(eval_data, &tokenizer, limits)).transpose()?,
            )),
        }
    }

    /// The first set decides the time of a step, and all of them its memory.
    pub(super) fn lengths<'a>(&self, sets: impl Iterator<Item = &'a Dataset>) -> Lengths {
        let (seq_len, sets) = (
            self.settings.training.resolved_seq_len(&self.model),
            sets.map(Dataset::summary).collect::<Vec<_>>(),
        );
        Lengths {
            mean: sets.first().map_or(seq_len as f64, |summary| summary.mean_tokens()),
            most: sets.iter().map(|summary| summary.most_tokens()).max().unwrap_or(seq_len),
        }
    }

    /// All that decides which examples come next and what the stored tensors mean.
    pub(super) fn identity(&self, data: &Dataset) -> Result<Identity> {
        let (settings, mut identity) = (json!(self.settings), self.model.identity()?);
        for key in ["seed", "batch-size", "seq-len", "no-shuffle", "optimizer"] {
            identity.insert(format!("--{key}"), settings[key].to_string());
        }
        identity.insert("the data".into(), data.fingerprint());
        Ok(identity)
    }

    pub(super) fn check_resumable(
        &self,
        checkpoint: &Checkpoint,
        identity: &Identity,
    ) -> Result<()> {
        let (stored, step) = (&checkpoint.run.identity, checkpoint.counters.step.0);
        let difference = |(key, was): (&String, &String)| {
            let now = identity.get(key).filter(|now| *now != was)?;
            Some(if key.starts_with("--") {
                format!("{key} was {was} and is {now}")
            } else {
                format!("{key} differs")
            })
        };
        let mut differences: Vec<_> = stored.iter().filter_map(difference).collect();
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

    pub(super) fn result_dtype(&self) -> String {
        let dtype = self.settings.save_dtype.unwrap_or(self.model.dtype().into());
        dtype.to_possible_value().expect("every type has a name").get_name().into()
    }
}
