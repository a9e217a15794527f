//! A whole run: from a model and data files to a trained model in a folder.

use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::HumanCount;
use serde::Serialize;

use super::layout::{Layout, Lengths};
use super::settings::{COUNT, require};
use super::{Number, Settings, Trainer, described, run_folder};
use crate::data::{Dataset, Example, Limits, Order, Tokenizer};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::ids::Step;
use crate::model::Model;
use crate::report::{self, Outputs, Trace};
use crate::schedule::Forecast;

/// What to train, on what, and where to.
#[derive(Clone, Debug, Serialize, Args)]
#[serde(rename_all = "kebab-case")]
pub struct JobSettings {
    /// A hub id or a Hugging Face folder. A folder without weights starts from random ones
    #[arg(long, value_name = "M")]
    pub model: Option<String>,
    /// Text files, or JSONL rows with `text` or `input_ids`
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub data: Vec<PathBuf>,
    /// Held-out files, for a validation loss at the start, at intervals and at the end
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub eval_data: Vec<PathBuf>,
    /// Steps between evaluations. By default a tenth of the steps, and at least 50
    #[arg(long, value_name = "N")]
    pub eval_every: Option<u64>,
    /// The run folder, which must not hold a run. By default a new one under runs/
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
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
    #[command(flatten)]
    #[serde(flatten)]
    pub training: Settings,
}

/// A run whose model and settings have been checked.
pub struct Job {
    settings: JobSettings,
    model: Model,
}

/// The examples of a run, as a function of the step.
struct Batches {
    data: Dataset,
    order: Order,
    size: u64,
    /// Over all epochs.
    examples: u64,
}

impl Batches {
    fn steps(&self) -> u64 {
        self.examples.div_ceil(self.size)
    }

    fn of_step(&self, step: u64) -> Result<Vec<Example>> {
        let positions = (step - 1) * self.size..self.examples.min(step.saturating_mul(self.size));
        positions.map(|position| self.data.example(self.order.index(position))).collect()
    }
}

impl Job {
    pub fn new(mut settings: JobSettings) -> Result<Self> {
        settings.training.check()?;
        settings.training.pins()?;
        require("epochs", settings.epochs, COUNT)?;
        require("eval-every", settings.eval_every, COUNT)?;
        let missing = || Error::input("there is no model: name a hub id or a folder with --model");
        let name = settings.model.as_deref().ok_or_else(missing)?;
        // A mistyped name should not cost a download.
        for file in settings.data.iter().chain(&settings.eval_data) {
            file.metadata()
                .map_err(|cause| Error::reading(file, format_args!("{cause}. Check its path")))?;
        }
        let model = Model::open(name)?;

        let (training, config) =
            (&mut settings.training, &model.origin.as_ref().expect("an opened model").config);
        config.notices.iter().for_each(report::warn);
        training.lr = Some(training.resolved_lr(&model));
        let seq_len = *training.seq_len.insert(training.resolved_seq_len(&model));
        if seq_len > config.max_positions {
            let most = config.max_positions;
            report::warn(format_args!(
                "--seq-len {seq_len} is beyond the {most} positions that the model was made for"
            ));
        }
        Ok(Self { settings, model })
    }

    /// The plan that `run` would take here, or on the hardware that a file describes.
    pub fn forecast(&self, cluster: Option<&Path>) -> Result<Forecast> {
        let JobSettings { data, eval_data, training, .. } = &self.settings;
        let given = [data, eval_data].into_iter().filter(|files| !files.is_empty());
        let sets = given.map(|files| self.open(files)).collect::<Result<Vec<_>>>()?;
        let lengths = self.lengths(&sets.iter().collect::<Vec<_>>());
        match cluster {
            Some(file) => described::forecast(file, &self.model, training, lengths),
            None => Layout::choose(&self.model, training, lengths)?.forecast(
                &self.model,
                training,
                lengths,
            ),
        }
    }

    /// Trains, and returns the folder of the result.
    pub fn run(mut self) -> Result<PathBuf> {
        let name = self.settings.model.clone().unwrap_or_default();
        let folder = run_folder::choose(self.settings.out.as_deref(), &name)?;
        let batches = self.batches()?;
        let held_out = Some(&self.settings.eval_data).filter(|files| !files.is_empty());
        let held_out = held_out.map(|files| self.open(files)).transpose()?;
        let training = &mut self.settings.training;
        training.steps = Some(batches.steps());
        training.warmup_steps = Some(training.resolved_warmup());
        training.rates(&self.model)?;

        let start =
            if self.model.stored_weights().is_some() { "" } else { ", from random weights" };
        report::note(format_args!(
            "Model: {name}, {} parameters{start}",
            HumanCount(self.model.size() as u64)
        ));
        report::note(format_args!("Data: {}", batches.data.summary()));
        held_out.iter().for_each(|data| report::note(format_args!("Held out: {}", data.summary())));
        let lengths =
            self.lengths(&[&batches.data].into_iter().chain(&held_out).collect::<Vec<_>>());
        let layout = Layout::choose(&self.model, &self.settings.training, lengths)?;
        self.announce(&layout);
        let mut trainer =
            Trainer::start(self.model.clone(), &self.settings.training, &layout, |mesh| mesh)?;

        let config = toml::to_string(&self.settings)
            .map_err(|cause| Error::input(format!("a setting cannot be stored: {cause}")))?;
        let metrics = run_folder::claim(
            &folder,
            &[(run_folder::CONFIG, config), (run_folder::PLAN, layout.to_json())],
        )?;
        report::note(format_args!("Run folder: {}", folder.display()));
        let workers = layout.worker_names(&self.model);
        let trace = || Trace::create(&folder.join(run_folder::TRACE), &workers);
        let trace = self.settings.trace.then(trace).transpose()?;
        let mut outputs = Outputs::new(metrics, trace, &workers, batches.steps());
        self.train(&mut trainer, &batches, held_out.as_ref(), &mut outputs)?;

        let result = folder.join(run_folder::MODEL);
        trainer.export(&result, self.settings.save_dtype)?;
        outputs.finish(batches.steps())?;
        report::note(format_args!("Weight hash: {:.16}", trainer.weight_hash()?));
        Ok(result)
    }

    fn train(
        &self,
        trainer: &mut Trainer,
        batches: &Batches,
        held_out: Option<&Dataset>,
        outputs: &mut Outputs,
    ) -> Result<()> {
        let steps = batches.steps();
        let stretch =
            held_out.map_or(steps, |_| self.settings.eval_every.unwrap_or((steps / 10).max(50)));
        let mut done = 0;
        loop {
            if let Some(data) = held_out {
                let loss = trainer.evaluate((0..data.len()).map(|index| data.example(index)))?;
                outputs.evaluation(Step(done), loss)?;
            }
            if done == steps {
                return Ok(());
            }
            let end = steps.min(done + stretch);
            outputs.resume();
            trainer.train((done + 1..=end).map(|step| batches.of_step(step)), |record| {
                outputs.step(record)
            })?;
            done = end;
        }
    }

    fn open(&self, files: &[PathBuf]) -> Result<Dataset> {
        let tokenizer = Tokenizer::open(self.model.folder().expect("an opened model"))?;
        let seq_len = self.settings.training.resolved_seq_len(&self.model);
        Dataset::open(files, &tokenizer, Limits { seq_len, vocab_size: self.model.vocabulary })
    }

    fn batches(&self) -> Result<Batches> {
        let JobSettings { data, epochs, no_shuffle, training, .. } = &self.settings;
        let (data, size) = (self.open(data)?, training.batch_size as u64);
        let ends = [
            training.steps.map(|steps| steps.saturating_mul(size)),
            epochs.map(|epochs| epochs.saturating_mul(data.len() as u64)),
        ];
        let examples = ends.into_iter().flatten().min().unwrap_or(data.len() as u64);
        let order = Order::new(data.len(), (!no_shuffle).then_some(training.seed.into()));
        Ok(Batches { data, order, size, examples })
    }

    /// The first set decides the time of a step, and all of them its memory.
    fn lengths(&self, sets: &[&Dataset]) -> Lengths {
        let seq_len = self.settings.training.resolved_seq_len(&self.model);
        Lengths {
            mean: sets.first().map_or(seq_len as f64, |data| data.summary().mean_tokens()),
            most: sets.iter().map(|data| data.summary().most_tokens()).max().unwrap_or(seq_len),
        }
    }

    fn announce(&self, layout: &Layout) {
        report::note(format_args!("Plan: {layout}"));
        layout.left_out().iter().for_each(report::note);
        if (layout.operands(), self.settings.training.wire(layout.operands()))
            == (Dtype::F32, Dtype::F16)
        {
            report::warn(
                "f32 has no loss scale, so --reduce-dtype f16 loses gradients below 1e-7; bf16 does not",
            );
        }
    }
}
