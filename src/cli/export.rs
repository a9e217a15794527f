//! `motley export`.

use std::path::PathBuf;

use crate::cluster::{self, Number};
use crate::error::Result;
use crate::report;

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, finished or not
    run: PathBuf,
    /// A folder that does not exist yet
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Add a LoRA adapter into its base, and write the whole model
    #[arg(long)]
    merge: bool,
    /// By default that of the run's result, or with --merge that of the base
    #[arg(long)]
    dtype: Option<Number>,
}

pub fn run(args: &Args) -> Result<()> {
    let step = cluster::export(&args.run, &args.to, args.dtype, args.merge)?;
    report::note(format_args!("Saved step {step} to {}", args.to.display()));
    Ok(())
}
