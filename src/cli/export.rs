//! `motley export`.

use std::path::PathBuf;

use super::choices;
use super::console;
use crate::error::Result;
use crate::quant::{Format, Quantize};
use crate::run::{self, ExportOptions, WantedStep};
use crate::stop::StopToken;

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, finished or not; one of its checkpoints; an adapter; or a model's folder
    run: PathBuf,
    /// A folder that does not exist yet, or FILE.gguf for llama.cpp
    #[arg(long, value_name = "PATH")]
    to: PathBuf,
    /// Take the run's step with the lowest validation loss. By default its result's, or its newest
    #[arg(long, conflicts_with = "step")]
    best: bool,
    /// Take the run's checkpoint of this step
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// Add a LoRA adapter into its base, and write the whole model
    #[arg(long)]
    merge: bool,
    /// Where an adapter's base model is now, if it has moved; or the model that its quantised base was made from
    #[arg(long, value_name = "M")]
    base: Option<String>,
    /// Round the base before merging. By default as the adapter was trained on it; `off` does not
    #[arg(long, default_value = "auto", value_parser = choices::quantize(), requires = "merge")]
    quantize: Quantize,
    /// By default the source's type if that keeps what was learnt, or else f32
    #[arg(long, value_parser = choices::export_format())]
    dtype: Option<Format>,
}

pub fn run(args: &Args) -> Result<()> {
    let merge = args.merge.then_some(args.quantize);
    let wanted = match args.step {
        Some(step) => WantedStep::Numbered(step),
        None if args.best => WantedStep::Best,
        None => WantedStep::Usual,
    };
    let options = ExportOptions {
        step: wanted,
        base: args.base.as_deref(),
        format: args.dtype,
        merge,
        stop: StopToken::on_signals(),
    };
    let step = run::export(&args.run, &args.to, &options)?;
    let what = step.map_or(args.run.display().to_string(), |step| format!("step {step}"));
    console::note(format_args!("Saved {what} to {}", args.to.display()));
    Ok(())
}
