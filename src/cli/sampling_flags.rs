//! What `motley generate` and `motley chat` share: their flags, loading the model, and showing its text.

use std::io::IsTerminal;

use super::choices;
use super::console::{note, print};
use crate::config::spelling::parse_size;
use crate::config::{Precision, Switch};
use crate::error::Result;
use crate::kernels::KernelMode;
use crate::model::Sampling;
use crate::printable::printable;
use crate::quant::Quantize;
use crate::run::weights_in;
use crate::sampling::{ContextRange, HostDevices, SamplingSettings, TextModel, Writer};

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// A hub id, a Hugging Face folder, a GGUF file, a PEFT adapter or a run folder
    model: String,
    /// Where an adapter's base model is now, if it has moved
    #[arg(long, value_name = "M")]
    base: Option<String>,
    /// The system message of the chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.8)]
    temperature: f64,
    /// Draw only from the likeliest tokens that together have this chance
    #[arg(long, value_name = "X", default_value_t = 0.95)]
    top_p: f64,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The most tokens that the model sees. By default it follows from the model and the memory
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    loading: LoadingFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices and memory")]
pub struct LoadingFlags {
    /// Adapters to split the layers over, as `motley devices` numbers them. By default as few as fit
    #[arg(long, alias = "device", value_name = "0,1", value_delimiter = ',')]
    devices: Vec<usize>,
    /// What may be taken of each, such as 8GiB: one size, or one for each. By default the driver's
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = parse_size)]
    memory: Vec<u64>,
    /// Of the weights; all arithmetic is f32. By default as in the files, or f16 if only that fits
    #[arg(
        long,
        default_value = "auto",
        value_parser = choices::precision(),
        ignore_case = true,
        hide_possible_values = true,
        value_name = "auto|f32|f16"
    )]
    precision: Precision,
    /// Store the model, or an adapter's base, in fewer bits
    #[arg(long, default_value = "auto", value_parser = choices::quantize())]
    pub quantize: Quantize,
    /// Whether the base's matrices stay in the host's memory
    #[arg(long, default_value = "auto", value_parser = choices::offload())]
    offload: Switch,
    /// Whether a prompt's products run on tensor cores. They are in f32, which few of those take
    #[arg(long, default_value = "auto", value_parser = choices::kernels())]
    kernels: KernelMode,
}

impl LoadingFlags {
    pub fn settings(&self) -> SamplingSettings {
        SamplingSettings {
            devices: self.devices.clone(),
            memory: self.memory.clone(),
            precision: self.precision,
            offload: self.offload,
            kernels: self.kernels,
        }
    }
}

impl SamplingFlags {
    fn sampling(&self) -> Sampling {
        Sampling { temperature: self.temperature, top_p: self.top_p, seed: self.seed }
    }

    /// Checks the flags and opens the model's files. No device is needed yet.
    pub fn open(&self) -> Result<TextModel> {
        self.sampling().check()?;
        TextModel::open(&weights_in(&self.model)?, self.base.as_deref(), self.loading.quantize)
    }

    /// Puts the model onto devices. Unless a flag says otherwise, its context should hold `wanted`
    /// tokens, and must hold `needed`.
    pub fn load<'a>(
        &self,
        source: &'a TextModel,
        wanted: usize,
        needed: usize,
    ) -> Result<Writer<'a>> {
        let context = ContextRange::new(&source.model, self.context, wanted, needed)?;
        let mut devices = HostDevices::find(self.loading.settings())?;
        let plan = devices.plan(&source.model, context)?;
        note(&plan);
        Ok(Writer { source, generator: devices.load(&source.model, &plan, self.sampling())? })
    }
}

/// Prints what a model has written. A terminal would obey its control characters, so there they are
/// spelled out.
pub fn show(text: &str) -> Result<()> {
    if std::io::stdout().is_terminal() { print(printable(text)) } else { print(text) }
}
