//! `motley export`.

use std::path::PathBuf;

use crate::cluster::{self, Float};
use crate::console;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, finished or not; one of its checkpoints; or an adapter
    run: PathBuf,
    /// A folder that does not exist yet
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Add a LoRA adapter into its base, and write the whole model
    #[arg(long)]
    merge: bool,
    /// Where an adapter's base model is now, if it has moved
    #[arg(long, value_name = "M")]
    base: Option<String>,
    /// By default the source's type if that keeps what was learnt, or else f32
    #[arg(long, value_parser = cluster::float_parser())]
    dtype: Option<Float>,
}

pub fn run(args: &Args) -> Result<()> {
    let step = cluster::export(&args.run, &args.to, args.base.as_deref(), args.dtype, args.merge)?;
    let what = step.map_or(args.run.display().to_string(), |step| format!("step {step}"));
    console::note(format_args!("Saved {what} to {}", args.to.display()));
    Ok(())
}
