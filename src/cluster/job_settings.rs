//! The flags of `motley train` that the library has no use for: files, saving and hosts.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use super::hosts::HostSettings;
use super::saver::Interval;
use super::settings::{COUNT, require};
use super::{Float, Settings};
use crate::data::{Columns, ReadOptions};
use crate::error::{Error, Result};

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
    #[command(flatten)]
    #[serde(flatten)]
    pub rows: RowSettings,
    /// Steps between evaluations. By default a tenth of the steps, and at least 50
    #[arg(long, value_name = "N")]
    pub eval_every: Option<u64>,
    /// The run folder, which must not hold a run. By default a new one under runs/
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on with the run in --out under its stored settings, or start it if there is none
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    #[serde(skip)]
    pub resume: bool,
    /// Let --resume go on from its step though the data reads differently now
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    #[serde(skip)]
    pub accept_changed_data: bool,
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
    /// Of the result. By default the source's type if that keeps what was learnt, or else f32
    #[arg(long, value_parser = super::float_parser())]
    pub save_dtype: Option<Float>,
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

/// How rows are read.
#[derive(Clone, Debug, Serialize, Args)]
#[serde(rename_all = "kebab-case")]
pub struct RowSettings {
    /// Read fields under other names: Motley's first, then the file's
    #[arg(long, value_name = "prompt=question,..", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// Leave these fields out, though they could change what is trained
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    pub ignore_columns: Vec<String>,
    /// Leave out rows that cannot be read, and count them, instead of stopping
    #[arg(long, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    pub skip_bad_rows: bool,
}

impl RowSettings {
    pub fn apply_to(&self, options: ReadOptions) -> Result<ReadOptions> {
        let columns = Columns::new(&self.columns, &self.ignore_columns)?;
        Ok(ReadOptions { columns, skips_bad_rows: self.skip_bad_rows, ..options })
    }
}

impl JobSettings {
    /// What can be checked without any file, which a launcher's other tasks may lack.
    pub(super) fn check_flags(&self) -> Result<()> {
        self.training.check()?;
        self.hosts.check()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.check_flags()?;
        self.training.pins()?;
        Columns::new(&self.rows.columns, &self.rows.ignore_columns)?;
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
        for file in self
            .data
            .iter()
            .chain(&self.eval_data)
            .chain(self.adapter.iter().filter(|_| !self.resume))
        {
            file.metadata()
                .map_err(|cause| Error::reading(file, format!("{cause}. Check its path")))?;
        }
        Ok(())
    }
}
