//! `motley eval`.

use std::path::PathBuf;

use clap::ArgMatches;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::console::{print, print_json};
use super::flags::{EvalDeviceFlags, EvalFlags, ObjectiveFlags, RowFlags};
use crate::config::RunSettings;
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
    /// Give the model this chat template, as `train` does: a Jinja file, or another model or run
    #[arg(long, value_name = "FILE|M")]
    chat_template: Option<String>,
    #[command(flatten)]
    rows: RowFlags,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    batches: EvalFlags,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    devices: EvalDeviceFlags,
}

pub fn run(args: &Args, given: &ArgMatches) -> Result<()> {
    let mut settings = RunSettings {
        eval_data: args.data.clone(),
        chat_template: args.chat_template.clone(),
        ..RunSettings::default()
    };
    args.rows.apply_to(&mut settings.rows, given);
    args.batches.apply_to(&mut settings.training, given);
    args.objective.apply_to(&mut settings.training, given);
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
    let [second, third] = match all.sums.mean_rewards() {
        Some(_) => ["Margin", "Accuracy"],
        None => ["Perplexity", "Tokens"],
    };
    print(line(["Loss", second, third, "Examples", "File"]))?;
    files.iter().chain((files.len() > 1).then_some(&all)).try_for_each(|file| print(row(file)))
}

fn figures(file: &FileLoss) -> Value {
    let loss = file.sums.mean();
    let mut figures = match file.sums.mean_rewards() {
        Some(rewards) => json!(rewards),
        None => json!({ "perplexity": loss.exp(), "tokens": file.sums.terms }),
    };
    figures["loss"] = json!(loss);
    figures["examples"] = json!(file.examples);
    figures
}

fn row(file: &FileLoss) -> String {
    let loss = file.sums.mean();
    let [second, third] = match file.sums.mean_rewards() {
        Some(rewards) => {
            [format!("{:.4}", rewards.margin), format!("{:.1}%", 100.0 * rewards.accuracy)]
        }
        None => [format!("{:.3}", loss.exp()), HumanCount(file.sums.terms).to_string()],
    };
    let examples = HumanCount(file.examples as u64).to_string();
    line([&format!("{loss:.4}"), &second, &third, &examples, &printable(&file.name)])
}

fn line([loss, second, third, examples, name]: [&str; 5]) -> String {
    format!("{loss:>8}  {second:>10}  {third:>13}  {examples:>11}  {name}\n")
}
