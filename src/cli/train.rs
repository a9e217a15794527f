//! `motley train` and `motley plan`.

use std::path::PathBuf;

use super::{print, print_json};
use crate::cluster::{self, Job, JobSettings, run_of};
use crate::console;
use crate::error::Result;

#[derive(clap::Args)]
#[group(id = "train")]
pub struct Args {
    /// A TOML file whose keys are these flags. A flag wins over its key
    #[arg(value_name = "CONFIG.toml")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: JobSettings,
}

#[derive(clap::Args)]
pub struct PlanArgs {
    /// Plan for the hardware that this TOML file describes, instead of this host's
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: Args,
}

pub fn train(mut args: Args) -> Result<()> {
    // A stored config names no folder, so that a run that was copied or moved resumes in place.
    if args.settings.resume && args.settings.out.is_none() {
        args.settings.out = args.config.as_deref().and_then(run_of);
    }
    if let Some(result) = cluster::train(args.settings)? {
        console::note(format_args!("Saved the result to {}", result.display()));
    }
    Ok(())
}

pub fn plan(args: PlanArgs) -> Result<()> {
    let (forecast, operands) = Job::new(args.job.settings)?.forecast(args.cluster.as_deref())?;
    if args.json {
        let mut json = serde_json::json!(forecast);
        json["precision"] = operands.name().into();
        print_json(&json)
    } else {
        print(format_args!("{}, {}\n", operands.name(), forecast.to_string().trim_end()))
    }
}
