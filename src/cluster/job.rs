//! What a run is made of: its settings, its model and its data, each checked.

use std::path::Path;

use clap::ValueEnum;

use super::hosts::{Hosts, Offer};
use super::layout::Layout;
use super::problem::{Brief, Lengths};
use super::run_folder::weights_in;
use super::{JobSettings, described, precision, seq_len_for};
use crate::checkpoint::Store;
use crate::console;
use crate::data::{Dataset, Limits, Tokenizer};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::{Lora, Model};
use crate::schedule::Forecast;

/// A run whose model and settings have been checked.
pub struct Job {
    pub(super) settings: JobSettings,
    pub(super) model: Model,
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
    pub fn new(mut settings: JobSettings) -> Result<Self> {
        settings.check()?;
        let model = settings.open_model()?;
        model.notices().for_each(console::warn);

        let (training, config) =
            (&mut settings.training, &model.origin.as_ref().expect("an opened model").config);
        training.lr = Some(training.resolved_lr(&model));
        training.seq_len = Some(seq_len_for(config, training.seq_len)?);
        Ok(Self { settings, model })
    }

    /// The plan that `run` would take here, or on the hardware that a file describes, and its precision.
    pub fn forecast(&self, cluster: Option<&Path>) -> Result<(Forecast, Dtype)> {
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

    pub(super) fn result_dtype(&self) -> String {
        let dtype = self.settings.save_dtype.unwrap_or(self.model.dtype().into());
        dtype.to_possible_value().expect("every type has a name").get_name().into()
    }
}
