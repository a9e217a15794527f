//! `motley train` and `motley plan`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::ArgMatches;

use super::console::{note, print, print_json};
use super::event_printer::EventPrinter;
use super::flags::TrainFlags;
use super::json_events::JsonEvents;
use super::short_help::{ShortHelp, TRAIN_EXAMPLES};
use crate::config::{CONFIG, ConfigFile, RunSettings, run_of};
use crate::error::Result;
use crate::events::set_event_sink;
use crate::run::{self, Run, RunOutcome};
use crate::stop::StopToken;

#[derive(clap::Args)]
#[group(id = "train")]
#[command(with_short_help())]
struct Args {
    /// A TOML file whose keys are these flags. A flag wins over its key
    #[arg(value_name = "CONFIG.toml")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: TrainFlags,
}

#[derive(clap::Args)]
#[command(after_help = TRAIN_EXAMPLES)]
pub struct TrainArgs {
    /// Print events as lines of JSON on standard output
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    train: Args,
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
    train: Args,
}

pub fn train(args: &TrainArgs, given: &ArgMatches) -> Result<()> {
    let json = args.json.then(print_events_as_json_too);
    let train = |settings| Run::new(settings).with_stop_token(StopToken::on_signals()).train();
    let outcome = args.train.settings(given).and_then(train);
    if let Some(json) = json {
        json.end_with(&outcome);
    }
    if let RunOutcome::Trained { result, .. } = outcome? {
        note(format_args!("Saved the result to {}", result.display()));
    }
    Ok(())
}

fn print_events_as_json_too() -> Arc<JsonEvents> {
    let json = Arc::new(JsonEvents::default());
    let printer = EventPrinter::default();
    let for_sink = json.clone();
    set_event_sink(move |event| {
        printer.print(event);
        for_sink.print(event);
    });
    json
}

pub fn plan(args: &PlanArgs, given: &ArgMatches) -> Result<()> {
    let (forecast, operands) =
        run::forecast(&args.train.settings(given)?, args.cluster.as_deref())?;
    if args.json {
        let mut json = serde_json::json!(forecast);
        json["precision"] = operands.name().into();
        print_json(&json)
    } else {
        print(format_args!("{}, {}\n", operands.name(), forecast.to_string().trim_end()))
    }
}

impl Args {
    /// A flag wins over the named config file, and that over the stored settings of a resumed run.
    fn settings(&self, given: &ArgMatches) -> Result<RunSettings> {
        let named = self.config.as_deref().map(ConfigFile::read).transpose()?;
        let layered = |base: &RunSettings, file: Option<&ConfigFile>| -> Result<_> {
            let mut settings = file.map_or_else(|| Ok(base.clone()), |file| file.apply_to(base))?;
            self.flags.apply_to(&mut settings, given);
            Ok(settings)
        };
        let asked = layered(&RunSettings::default(), named.as_ref())?;
        if !asked.resume {
            return Ok(asked);
        }
        // A stored config names no folder, so that a run that was copied or moved resumes in place.
        let out = asked.out.clone().or_else(|| self.config.as_deref().and_then(run_of));
        let stored_file = out.as_ref().map(|run| run.join(CONFIG));
        let Some(stored_file) = stored_file.filter(|file| file.exists() && run_of(file).is_some())
        else {
            return Ok(asked);
        };
        let is_stored_file =
            |named: &PathBuf| same_file::is_same_file(named, &stored_file).unwrap_or(false);
        let named = named.filter(|_| !self.config.as_ref().is_some_and(is_stored_file));
        let stored = RunSettings::from_file(&stored_file)?;
        let kept = stored.without_superseded(&layered(&stored, named.as_ref())?);
        Ok(RunSettings { out, resume: true, ..layered(&kept, named.as_ref())? })
    }
}
