//! What a whole run needs beyond [`Settings`]: its model, its data, its folder and its hosts.

use std::ops::Not;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::choices::Interval;
use super::hosts::HostSettings;
use super::limits::{self, require};
use super::spelling;
use super::training::Settings;
use crate::data::{Columns, check_name, is_template_file};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::setting::{
    ADAPTER, CHECKPOINT_EVERY, DATA, DATA_WEIGHTS, EPOCHS, EVAL_DATA, EVAL_EVERY, EVAL_FRACTION,
    HOSTS, KEEP_CHECKPOINTS, LORA_ALPHA, LORA_DROPOUT, LORA_RANK, LORA_TARGETS, OUT, PATIENCE,
    RESUME, REWARM_STEPS,
};

/// All that `motley train` can be told. Start from [`RunSettings::default`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct RunSettings {
    /// A hub id, a Hugging Face folder or a GGUF file. A folder without weights starts from random ones.
    pub model: Option<String>,
    /// Freezes the model, and trains a new LoRA adapter of this rank.
    pub lora_rank: Option<usize>,
    /// The adapter's changes are multiplied by this over the rank. By default twice the rank.
    pub lora_alpha: Option<f64>,
    /// The share of the adapter's inputs that training drops. By default 0, or a stored adapter's own.
    pub lora_dropout: Option<f64>,
    /// The linear layers that the adapter changes. By default all but the head.
    #[serde(deserialize_with = "spelling::names")]
    pub lora_targets: Vec<String>,
    /// A PEFT adapter to go on from, instead of a new one.
    pub adapter: Option<PathBuf>,
    /// A chat template for the model, with the tokens that it needs: a Jinja file, or another model.
    pub chat_template: Option<String>,

    /// What to train on: files, folders, globs, or `OWNER/NAME[:SUBSET][:SPLIT]` on the hub.
    #[serde(deserialize_with = "spelling::paths")]
    pub data: Vec<PathBuf>,
    /// For each entry of `data`, the share of the examples that it supplies. By default its own size.
    #[serde(deserialize_with = "spelling::numbers")]
    pub data_weights: Vec<f64>,
    /// Held-out files, for a validation loss at the start, at intervals and at the end.
    #[serde(deserialize_with = "spelling::paths")]
    pub eval_data: Vec<PathBuf>,
    /// Holds out this share of the examples instead.
    pub eval_fraction: Option<f64>,
    /// The steps between evaluations. By default a tenth of the steps, and without a patience at least 50.
    pub eval_every: Option<u64>,
    /// Stops the run after this many evaluations without a lower loss, and makes its best step the
    /// result. 0 is off.
    pub patience: Option<u64>,
    /// The passes over the data: one, unless `steps` is set. With both, the run ends at the first.
    pub epochs: Option<u64>,
    /// Takes the examples in file order.
    pub no_shuffle: bool,
    /// How the rows of the files are read.
    #[serde(flatten)]
    pub rows: RowSettings,

    /// The run's folder. By default a new one under `runs/`.
    pub out: Option<PathBuf>,
    /// Goes on with the run in `out`, or starts it if there is none.
    #[serde(skip_serializing_if = "Not::not")]
    pub resume: bool,
    /// Lets a resumed run go on from its step though the data reads differently now.
    #[serde(skip_serializing_if = "Not::not")]
    pub accept_changed_data: bool,
    /// The updates over which the learning rate rises if a resume raises it; 0 lets it jump.
    pub rewarm_steps: Option<u64>,
    /// How often a checkpoint is saved. The last step always is.
    pub checkpoint_every: Interval,
    /// How many checkpoints stay: the newest, or under [`Interval::Auto`] also ones ten minutes apart.
    pub keep_checkpoints: usize,
    /// The type of the result. By default the source's if that keeps what was learnt, or else f32.
    pub save_dtype: Option<Dtype>,
    /// Writes every action and transfer to `trace.json` in the run's folder, for Perfetto.
    pub trace: bool,

    /// How to train.
    #[serde(flatten)]
    pub training: Settings,
    /// How other hosts join.
    #[serde(flatten)]
    pub cluster: HostSettings,
}

impl Default for RunSettings {
    fn default() -> Self {
        Self {
            model: None,
            lora_rank: None,
            lora_alpha: None,
            lora_dropout: None,
            lora_targets: Vec::new(),
            adapter: None,
            chat_template: None,

            data: Vec::new(),
            data_weights: Vec::new(),
            eval_data: Vec::new(),
            eval_fraction: None,
            eval_every: None,
            patience: None,
            epochs: None,
            no_shuffle: false,
            rows: RowSettings::default(),

            out: None,
            resume: false,
            accept_changed_data: false,
            rewarm_steps: None,
            checkpoint_every: Interval::Auto,
            keep_checkpoints: 3,
            save_dtype: None,
            trace: false,

            training: Settings::default(),
            cluster: HostSettings::default(),
        }
    }
}

/// How the rows of data files are read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct RowSettings {
    /// Reads fields under other names, each given as `prompt=question`: Motley's, then the file's.
    #[serde(deserialize_with = "spelling::names")]
    pub columns: Vec<String>,
    /// Leaves these fields out, though they could change what is trained.
    #[serde(deserialize_with = "spelling::names")]
    pub ignore_columns: Vec<String>,
    /// Leaves out rows that cannot be read, and counts them, instead of stopping.
    pub skip_bad_rows: bool,
}

impl RowSettings {
    pub(crate) fn parse_columns(&self) -> Result<Columns> {
        Columns::new(&self.columns, &self.ignore_columns)
    }
}

impl RunSettings {
    /// The passes over the data that end the run. That is one if neither they nor steps are given.
    pub(crate) fn last_epoch(&self) -> Option<u64> {
        self.epochs.or(self.training.steps.is_none().then_some(1))
    }

    /// None if the run never stops early.
    pub(crate) fn patience(&self) -> Option<u64> {
        self.patience.filter(|&evaluations| evaluations > 0)
    }

    /// The checks of each value by itself.
    pub(super) fn check_ranges(&self) -> Result<()> {
        require(LORA_DROPOUT, self.lora_dropout, limits::BETA)?;
        require(EPOCHS, self.epochs, limits::COUNT)?;
        self.data_weights
            .iter()
            .try_for_each(|&weight| require(DATA_WEIGHTS, weight, limits::WEIGHT))?;
        require(EVAL_EVERY, self.eval_every, limits::COUNT)?;
        require(PATIENCE, self.patience, limits::COUNT_OR_ZERO)?;
        require(REWARM_STEPS, self.rewarm_steps, limits::COUNT_OR_ZERO)?;
        require(KEEP_CHECKPOINTS, self.keep_checkpoints as u64, limits::COUNT)?;
        require(EVAL_FRACTION, self.eval_fraction, limits::FRACTION)?;
        require(HOSTS, self.cluster.hosts, limits::HOSTS)?;
        if self.out.as_ref().is_some_and(|out| out.as_os_str().is_empty()) {
            return Err(Error::input(format!("{OUT} is empty: name a folder")));
        }
        self.training.check()
    }

    /// The checks that need no file, which is all that a launcher's other tasks can make.
    pub(crate) fn check_without_files(&self) -> Result<()> {
        self.check_ranges()?;
        self.cluster.check()
    }

    /// Refuses all that can be seen to be wrong before the model and the data are opened.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_without_files()?;
        self.training.pins()?;
        self.rows.parse_columns()?;
        if self.checkpoint_every.is_zero() {
            return Err(Error::input(format!("{CHECKPOINT_EVERY} must be above 0")));
        }
        if self.eval_fraction.is_some() && !self.eval_data.is_empty() {
            return Err(Error::input(format!("give {EVAL_DATA} or {EVAL_FRACTION}, not both")));
        }
        if ![0, self.data.len()].contains(&self.data_weights.len()) {
            return Err(Error::input(format!(
                "{DATA_WEIGHTS} needs one number for each of the {} names in {DATA}, and has {}. Put a \
                 glob in quotes to make it one name",
                self.data.len(),
                self.data_weights.len()
            )));
        }
        self.check_lora()?;
        self.check_paths()
    }

    /// For a run whose held-out examples, if any, are those that these settings name.
    pub(crate) fn check_eval_every(&self) -> Result<()> {
        let has_held_out = self.eval_fraction.is_some() || !self.eval_data.is_empty();
        for (setting, value) in [(EVAL_EVERY, self.eval_every), (PATIENCE, self.patience())] {
            if value.is_some() && !has_held_out {
                return Err(Error::input(format!(
                    "{setting} needs {EVAL_DATA} or {EVAL_FRACTION}"
                )));
            }
        }
        Ok(())
    }

    /// A resumed run cannot get a numbered folder, since that would always be a new one.
    pub(crate) fn check_out(&self) -> Result<()> {
        if self.resume && self.out.is_none() {
            return Err(Error::input(format!(
                "{RESUME} needs the run's folder: name it with {OUT}"
            )));
        }
        Ok(())
    }

    fn check_lora(&self) -> Result<()> {
        let shapes_adapter = self.lora_alpha.is_some() || !self.lora_targets.is_empty();
        if self.adapter.is_some() && (shapes_adapter || self.lora_rank.is_some()) {
            return Err(Error::input(format!(
                "an {ADAPTER} brings its own rank, alpha and targets: leave out {LORA_RANK}, \
                 {LORA_ALPHA} and {LORA_TARGETS}"
            )));
        }
        if shapes_adapter && self.lora_rank.is_none() {
            return Err(Error::input(format!(
                "{LORA_ALPHA} and {LORA_TARGETS} need a {LORA_RANK}"
            )));
        }
        Ok(())
    }

    /// A mistyped name should be found before the model is downloaded.
    fn check_paths(&self) -> Result<()> {
        let mut data_files = self.data.iter().chain(&self.eval_data).map(PathBuf::as_path);
        let is_config = |file: &&Path| file.extension() == Some("toml".as_ref());
        if let Some(config) = data_files.clone().find(is_config) {
            return Err(Error::input(format!(
                "{} would be read as data. Put a config file straight after `motley train`",
                config.display()
            )));
        }
        let template =
            self.chat_template.iter().map(Path::new).filter(|path| is_template_file(path));
        // A resumed run has its adapter and its template in its checkpoint.
        let of_model = self.adapter.as_deref().into_iter().chain(template).filter(|_| !self.resume);
        for file in data_files.clone().chain(of_model.clone()) {
            if file.to_str().is_none() {
                return Err(Error::input(format!(
                    "the path {} is not UTF-8, so a run cannot store it. Rename it",
                    file.display()
                )));
            }
        }
        for file in of_model {
            file.metadata()
                .map_err(|cause| Error::reading(file, cause).with_advice("Check its path"))?;
        }
        data_files.try_for_each(check_name)
    }
}
