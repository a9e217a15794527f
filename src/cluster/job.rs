//! What a run is made of: its settings, its model and its data, each checked.

use std::path::Path;

use super::data::{list_stops, note_needs, read_options, with_needed_rows};
use super::hosts::{Hosts, Offer};
use super::layout::Layout;
use super::problem::{Brief, Lengths};
use super::run_folder::weights_in;
use super::stored_settings::Change;
use super::{JobSettings, described, precision};
use crate::checkpoint::{Checkpoint, Store};
use crate::console;
use crate::data::{Dataset, ReadOptions, Tokenizer};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::{Lora, Model, hf};
use crate::planner::Forecast;

/// A run whose model and settings have been checked.
pub struct Job {
    pub(super) settings: JobSettings,
    pub(super) model: Model,
    /// Whether the model comes from the run's own checkpoint, because its base has gone or changed.
    pub(super) has_lost_its_base: bool,
    read_options: ReadOptions,
}

/// What to train on, and what is held out.
pub(super) struct JobData {
    pub training: Dataset,
    pub held_out: Option<Dataset>,
}

impl JobSettings {
    fn open_model(&self) -> Result<Model> {
        let missing = || Error::input("there is no model: name a hub id or a folder with --model");
        let Some(name) = &self.model else {
            return Model::open(weights_in(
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
            (Some(folder), _) => model.with_adapter(weights_in(&folder.to_string_lossy())?),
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
    pub fn new(settings: JobSettings) -> Result<Self> {
        settings.check()?;
        let model = settings.open_model()?;
        Self::with_model(settings, model)
    }

    /// `changes` are those to the stored settings, if these are known.
    pub(super) fn resuming(
        settings: JobSettings,
        checkpoint: &Checkpoint,
        changes: Option<&[Change]>,
    ) -> Result<Self> {
        let names_model =
            |change: &Change| ["model", "adapter", "lora-rank"].contains(&&*change.key);
        let is_same_model = changes.is_some_and(|changes| !changes.iter().any(names_model));
        let Some(own) = checkpoint.weights_folder().ok().filter(|_| is_same_model) else {
            return Self::new(settings);
        };
        if hf::is_adapter(&own) {
            // The adapter that the run started from may have gone.
            let adapter = settings.adapter.as_ref().map(|_| own);
            let model = JobSettings { adapter, ..settings.clone() }.open_model()?;
            return Self::with_model(settings, model);
        }
        let is_its_base = |model: &Model| {
            let agrees =
                |(key, now): (&String, &String)| checkpoint.run.identity.get(key) == Some(now);
            model.identity().is_ok_and(|identity| identity.iter().all(agrees))
        };
        if let Some(base) = settings.open_model().ok().filter(is_its_base) {
            return Self::with_model(settings, base);
        }
        console::note(
            "The model that the run started from has gone or changed, so its checkpoint stands in",
        );
        Ok(Self { has_lost_its_base: true, ..Self::with_model(settings, Model::open(own)?)? })
    }

    fn with_model(mut settings: JobSettings, model: Model) -> Result<Self> {
        model.notices().for_each(console::warn);
        settings.training.lr = Some(settings.training.resolved_lr(&model));
        let config = &model.origin.as_ref().expect("an opened model").config;
        let options = read_options(config, settings.training.seq_len, model.adapter.is_some())?;
        let read_options = settings.rows.apply_to(options)?;
        Ok(Self { settings, model, has_lost_its_base: false, read_options })
    }

    /// The plan that `run` would take here, or on the hardware that a file describes, and its precision.
    pub fn forecast(mut self, cluster: Option<&Path>) -> Result<(Forecast, Dtype)> {
        let data = (!self.settings.data.is_empty()).then(|| self.open_data(None)).transpose()?;
        let sets = data.iter().flat_map(|data| [&data.training].into_iter().chain(&data.held_out));
        let lengths = self.lengths(sets);
        let training = &self.settings.training;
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
                    console::warn(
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
                brief.operands = precision::choose(hosts, &brief, None, false)?;
                let layout = Layout::first(hosts, &brief)?;
                let operands = layout.operands;
                Ok((layout.forecast(&brief)?, operands))
            }
        }
    }

    /// Reads the data, and fits the model to it. A `resumed` run's model keeps its shape.
    pub(super) fn open_data(&mut self, resumed: Option<&Checkpoint>) -> Result<JobData> {
        let JobSettings { data, eval_data, eval_fraction, training, .. } = &self.settings;
        let tokenizer = Tokenizer::open(self.model.folder().expect("an opened model"))?;
        let open = |files| Dataset::open(files, &tokenizer, &self.read_options);
        let all = open(data)?;
        note_needs(&self.model, &all, &tokenizer)?;
        let given = (!eval_data.is_empty()).then(|| open(eval_data)).transpose()?;
        let renamed =
            [&all].into_iter().chain(&given).flat_map(|set| set.summary().renamed_fields());
        self.read_options.columns.require_all_found(renamed)?;
        let (training, held_out) = match eval_fraction {
            Some(fraction) => {
                let (rest, held_out) = all.split(*fraction, training.seed.into())?;
                (rest, Some(held_out))
            }
            None => (all, given),
        };
        self.model = match resumed {
            Some(checkpoint) => {
                self.model.clone().with_trained_tokens(&checkpoint.run.trained_tokens)
            }
            None => with_needed_rows(self.model.clone()),
        };
        list_stops(&mut self.model);
        Ok(JobData { training, held_out })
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
}
