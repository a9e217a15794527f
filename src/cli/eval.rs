//! `motley eval`.

use std::path::PathBuf;

use clap::ArgMatches;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::console::{print, print_json};
use super::flags::{EvalDeviceFlags, EvalFlags, RowFlags};
use crate::error::Result;
use crate::printable::printable;
use crate::run::{self, FileLoss};

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a Hugging Face folder, a GGUF file, a PEFT adapter, a run folder or a checkpoint
    model: String,
    /// Files, folders, globs or data sets on the hub, read as `train` reads --eval-data
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// Where an adapter's base model is now, if it has moved
    #[arg(long, value_name = "M")]
    base: Option<String>,
    #[command(flatten)]
    rows: RowFlags,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    batches: EvalFlags,
    #[command(flatten)]
    devices: EvalDeviceFlags,
}

pub fn run(args: &Args, given: &ArgMatches) -> Result<()> {
    let mut settings = run::evaluation_settings(&args.model)?;
    settings.eval_data.clone_from(&args.data);
    args.rows.apply_to(&mut settings.rows, given);
    args.batches.apply_to(&mut settings.training, given);
    args.devices.apply_to(&mut settings.training, given);
    let files = run::evaluate(&args.model, args.base.as_deref(), settings)?;
    let all = FileLoss {
        name: "All".into(),
        examples: files.iter().map(|file| file.examples).sum(),
        sums: files.iter().map(|file| &file.sums).sum(),
    };
    if args.json {
        let named = |file: &FileLoss| {
            let mut object = figures(file);
            object["file"] = file.name.as_str().into();
            object
        };
        let mut report = figures(&all);
        report["files"] = files.iter().map(named).collect();
        return print_json(&report);
    }
    print(format_args!(
        "{:>8}  {:>10}  {:>13}  {:>11}  File\n",
        "Loss", "Perplexity", "Tokens", "Examples"
    ))?;
    files.iter().chain((files.len() > 1).then_some(&all)).try_for_each(|file| print(row(file)))
}

fn figures(file: &FileLoss) -> Value {
    let loss = file.sums.mean();
    json!({ "loss": loss, "perplexity": loss.exp(), "tokens": file.sums.terms, "examples": file.examples })
}

fn row(file: &FileLoss) -> String {
    let loss = file.sums.mean();
    let tokens = HumanCount(file.sums.terms).to_string();
    let examples = HumanCount(file.examples as u64).to_string();
    let name = printable(&file.name);
    format!("{loss:>8.4}  {:>10.3}  {tokens:>13}  {examples:>11}  {name}\n", loss.exp())
}
