//! Arguments and printing, nothing else. It is public only for the binary.

mod bench;
mod chat;
mod choices;
mod console;
mod data;
mod devices;
mod doctor;
mod eval;
mod event_printer;
mod export;
mod flags;
mod generate;
mod join;
mod json_events;
mod other_trainers;
mod sampling_flags;
mod schedule;
mod short_help;
mod status;
mod step_progress;
mod task_bar;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::console::print;
use self::event_printer::EventPrinter;
use crate::error::{ErrorKind, Result};

/// Train transformer language models on whatever GPUs you have
#[derive(Parser)]
#[command(name = "motley", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model
    #[command(allow_negative_numbers = true, args_override_self = true)]
    Train(Box<train::TrainArgs>),
    /// Lend this host's GPUs to a job on another
    Join(join::Args),
    /// Show who takes part in a run, and how far it has come
    Status(status::Args),
    /// Show the layout that `train` would choose, and why
    #[command(allow_negative_numbers = true, args_override_self = true)]
    Plan(Box<train::PlanArgs>),
    /// Check a data set, and show what would be trained on
    Data(data::Args),
    /// Measure the loss and perplexity of a model or a run on each of some files
    Eval(eval::Args),
    /// Sample text from a model or a run
    #[command(allow_negative_numbers = true)]
    Generate(generate::Args),
    /// Talk to a model or a run, on the terminal or on lines of standard input
    #[command(allow_negative_numbers = true)]
    Chat(chat::Args),
    /// Write a run's newest or best step as a Hugging Face folder, or its adapter as GGUF
    Export(export::Args),
    /// List this host's GPUs
    Devices(devices::Args),
    /// Check every kernel against the CPU on each GPU, and print a report for a bug tracker
    Doctor(doctor::Args),
    /// Print or draw a pipeline schedule
    Schedule(schedule::Args),
    /// Measure kernels, links and pipelines
    #[command(subcommand)]
    Bench(bench::Command),
    /// Print a script that completes this command in a shell
    Completions {
        /// As in: source <(motley completions bash)
        shell: clap_complete::Shell,
    },
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    crate::setting::spell_with(|field, f| write!(f, "--{}", field.replace('_', "-")));
    let printer = EventPrinter::default();
    crate::events::set_event_sink(move |event| printer.print(event));
    crate::gpu::silence_device_selection();
    crate::gpu::isolate_shader_compiler();
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let lines: Vec<_> = error.to_string().lines().map(shortened).collect();
    console::note(format_args!("error: {}", lines.join("\n")));
    ExitCode::from(match error.kind() {
        ErrorKind::Input | ErrorKind::DoesNotFit | ErrorKind::OutOfMemory => 2,
        kind if kind.is_transient() => 75,
        _ => 1,
    })
}

/// A message may quote what it refuses, which may be a whole file on one line.
fn shortened(line: &str) -> String {
    const KEPT_AT_EACH_END: usize = 700;
    let head = line.floor_char_boundary(KEPT_AT_EACH_END);
    let tail = line.ceil_char_boundary(line.len().saturating_sub(KEPT_AT_EACH_END));
    if head < tail { format!("{} [...] {}", &line[..head], &line[tail..]) } else { line.into() }
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().collect();
    join::refuse_misplaced_ticket(&arguments)?;
    let command = Cli::command();
    other_trainers::refuse_their_flags(&command, &arguments)?;
    let matches = command.get_matches_from(arguments);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let (_, given) = matches.subcommand().expect("clap asks for a command");
    match cli.command {
        Command::Train(args) => train::train(&args, given),
        Command::Join(args) => join::run(&args, given),
        Command::Status(args) => status::run(&args),
        Command::Plan(args) => train::plan(&args, given),
        Command::Data(args) => data::run(&args, given),
        Command::Eval(args) => eval::run(&args, given),
        Command::Generate(args) => generate::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Schedule(args) => print(schedule::run(args)?),
        Command::Bench(command) => bench::run(command),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "motley", &mut script);
            print(String::from_utf8_lossy(&script))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_that_a_message_can_name_is_a_flag() {
        let cli = Cli::command();
        let nested = cli.get_subcommands().flat_map(clap::Command::get_subcommands);
        let flags = cli.get_subcommands().chain(nested).flat_map(clap::Command::get_arguments);
        let flags: Vec<_> = flags.filter_map(clap::Arg::get_long).collect();
        for setting in crate::setting::ALL {
            assert!(flags.contains(&&*setting.name().replace('_', "-")), "{setting}");
        }
    }
}
