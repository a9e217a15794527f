//! A config file is its flags in another spelling, so the two cannot drift apart.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Command};
use toml::{Spanned, Value};

use crate::cluster::CONFIG;
use crate::error::{Error, Result};
use crate::text_file;

/// The command line, with a flag added for each key of its config file that no flag overrides.
pub fn expand(cli: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let matches = cli.clone().get_matches_from(&arguments);
    if let Some((name, given)) = matches.subcommand()
        && let Some(command) = cli.find_subcommand(name)
        && command.get_arguments().any(|argument| argument.get_id() == "config")
        && let Some(file) = &file_of(given)
    {
        let flags = flags(command, given, &text_file::read(file)?);
        // Straight after the command's name, where no `--` or list of files can swallow them.
        arguments.splice(2..2, flags.map_err(|error| error.within(file.display()))?);
    }
    Ok(arguments)
}

/// The one that is named, or else the run's own for a `--resume` that names no model.
fn file_of(given: &ArgMatches) -> Option<PathBuf> {
    let named = given.get_one::<PathBuf>("config").cloned();
    let is_bare =
        given.get_flag("resume") && !["model", "adapter"].iter().any(|id| given.contains_id(id));
    let stored = given.get_one::<PathBuf>("out").filter(|_| is_bare).map(|run| run.join(CONFIG));
    named.or(stored.filter(|file| file.exists()))
}

fn flags(command: &Command, given: &ArgMatches, text: &str) -> Result<Vec<OsString>> {
    let table: BTreeMap<Spanned<String>, Value> = text_file::parse_toml(text)?;
    let mut entries: Vec<_> = table.into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    let (mut flags, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in entries {
        let line = 1 + text[..key.span().start].matches('\n').count();
        let refuse = |fault: String| Error::input(format!("line {line}: {fault}"));
        let (key, name) = (key.get_ref(), key.get_ref().to_lowercase().replace('_', "-"));
        if value.is_table() {
            return Err(refuse(format!(
                "there are no sections such as [{key}]: put every key at the top"
            )));
        }
        let Some(flag) = command.get_arguments().find(|flag| flag.get_long() == Some(&name)) else {
            return Err(refuse(format!("unknown key `{key}`. {}", suggestion(command, &name))));
        };
        if seen.contains(&name) {
            return Err(refuse(format!("`{key}` is given twice")));
        }
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        if value.is_array() && !matches!(flag.get_action(), ArgAction::Append) {
            return Err(refuse(format!("`{key}` takes one value, not a list")));
        }
        for item in items {
            let argument =
                format!("--{name}={}", item.as_str().map_or_else(|| plain(item), str::to_owned));
            if let Err(error) = command.clone().try_get_matches_from(["", &argument]) {
                return Err(refuse(summary(&error)));
            }
            if given.value_source(flag.get_id().as_str()) != Some(ValueSource::CommandLine) {
                flags.push(argument.into());
            }
        }
        seen.push(name);
    }
    Ok(flags)
}

/// As one would type it. A count written as `1e3` is a float to TOML.
fn plain(value: &Value) -> String {
    value.as_float().map_or_else(|| value.to_string(), |number| number.to_string())
}

/// Clap's message without its advice on usage.
fn summary(error: &clap::Error) -> String {
    let text = error.to_string();
    let first = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn suggestion(command: &Command, name: &str) -> String {
    let likeness = |known: &&str| strsim::jaro_winkler(known, name);
    let known = command.get_arguments().filter_map(|flag| flag.get_long());
    match known
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|best| likeness(best) > 0.8)
    {
        _ if name == "learning-rate" => "Did you mean `lr`?".into(),
        Some(best) => format!("Did you mean `{best}`?"),
        None => format!("The keys are the flags of `motley {} --help`", command.get_name()),
    }
}
