//! A config file is its flags in another spelling, so the two cannot drift apart.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::{Spanned, Value};

use crate::cluster::stored_settings::{
    RELATIVE_TO, items_of, resolve, spelled, start_of_paths, superseded_by,
};
use crate::cluster::{CONFIG, run_of};
use crate::error::{Error, Result};
use crate::text_file;

/// One key of a config file.
struct Entry<'a> {
    flag: &'a Arg,
    name: String,
    values: Vec<String>,
}

/// The command line, with a flag for each setting that only a config file gives. A flag wins over the
/// named config, and that over the stored settings of a run that is resumed.
pub fn expand(cli: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let matches = cli.clone().get_matches_from(&arguments);
    let Some((name, given)) = matches.subcommand() else { return Ok(arguments) };
    let takes_config =
        |command: &&Command| command.get_arguments().any(|it| it.get_id() == "config");
    let Some(command) = cli.find_subcommand(name).filter(takes_config) else {
        return Ok(arguments);
    };

    let is_stored = |named: &&PathBuf| {
        stored_config(given)
            .is_some_and(|stored| same_file::is_same_file(stored, named).unwrap_or(false))
    };
    if let Some(named) = given.get_one::<PathBuf>("config").filter(|named| !is_stored(named)) {
        add_flags(&mut arguments, read(command, named)?, given);
    }
    let matches = cli.clone().get_matches_from(&arguments);
    let given = matches.subcommand_matches(name).expect("the same command");
    if let Some(stored) = stored_config(given) {
        add_flags(&mut arguments, still_holding(read(command, &stored)?, command, given), given);
    }
    Ok(arguments)
}

/// That of the run that is resumed, if there is one.
fn stored_config(given: &ArgMatches) -> Option<PathBuf> {
    let in_out = given.get_one::<PathBuf>("out").map(|run| run.join(CONFIG));
    let file = in_out.or_else(|| given.get_one::<PathBuf>("config").cloned())?;
    (given.get_flag("resume") && file.exists() && run_of(&file).is_some()).then_some(file)
}

/// The stored entries but those that went with a value which has been changed.
fn still_holding<'a>(
    mut stored: Vec<Entry<'a>>,
    command: &Command,
    given: &ArgMatches,
) -> Vec<Entry<'a>> {
    let is_changed = |flag: &&Arg| {
        let was =
            stored.iter().find(|entry| entry.flag == *flag).map(|entry| entry.values.join(","));
        let now = given.get_raw(flag.get_id().as_str()).into_iter().flatten();
        let now: Vec<_> = now.map(|value| value.to_string_lossy()).collect();
        is_given(flag, given) && was != Some(now.join(","))
    };
    let changed = command.get_arguments().filter(is_changed).filter_map(Arg::get_long);
    let superseded: Vec<_> = changed.flat_map(superseded_by).copied().collect();
    // A checkpoint holds the plan itself.
    let is_lost_plan =
        |entry: &Entry| entry.name == "plan" && !Path::new(&entry.values.concat()).exists();
    stored.retain(|entry| !superseded.contains(&entry.name.as_str()) && !is_lost_plan(entry));
    stored
}

fn is_given(flag: &Arg, given: &ArgMatches) -> bool {
    given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
}

fn add_flags(arguments: &mut Vec<OsString>, entries: Vec<Entry>, given: &ArgMatches) {
    let missing = entries.iter().filter(|entry| !is_given(entry.flag, given));
    let flags = missing.flat_map(|Entry { name, values, .. }| {
        values.iter().map(move |value| format!("--{name}={value}").into())
    });
    // Straight after the command's name, where no `--` or list of files can swallow them.
    arguments.splice(2..2, flags);
}

fn read<'a>(command: &'a Command, file: &Path) -> Result<Vec<Entry<'a>>> {
    parse(command, file, &text_file::read(file)?).map_err(|error| error.within(file.display()))
}

fn parse<'a>(command: &'a Command, file: &Path, text: &str) -> Result<Vec<Entry<'a>>> {
    let table: BTreeMap<Spanned<String>, Value> = text_file::parse_toml(text)?;
    let start = start_of_paths(file, table.get(RELATIVE_TO));
    let mut keys: Vec<_> = table.iter().filter(|(key, _)| key.get_ref() != RELATIVE_TO).collect();
    keys.sort_by_key(|(key, _)| key.span().start);

    let mut entries: Vec<Entry> = Vec::new();
    for (key, value) in keys {
        let line = 1 + text[..key.span().start].matches('\n').count();
        let refuse = |fault: String| Error::input(format!("line {line}: {fault}"));
        let key = format!("{:.60}", key.get_ref());
        let name = key.to_lowercase().replace('_', "-");
        if value.is_table() {
            return Err(refuse(format!(
                "there are no sections such as [{key}]: put every key at the top"
            )));
        }
        let Some(flag) = command.get_arguments().find(|flag| flag.get_long() == Some(&name)) else {
            return Err(refuse(format!("unknown key `{key}`. {}", suggestion(command, &name))));
        };
        if entries.iter().any(|entry| entry.name == name) {
            return Err(refuse(format!("`{key}` is given twice")));
        }
        if value.is_array() && !matches!(flag.get_action(), ArgAction::Append) {
            return Err(refuse(format!("`{key}` takes one value, not a list")));
        }
        let values =
            items_of(value).iter().map(|item| resolve(&name, &spelled(item), start.as_deref()));
        let values: Vec<_> = values.collect();
        for value in &values {
            if let Err(error) =
                command.clone().try_get_matches_from(["", &format!("--{name}={value}")])
            {
                return Err(refuse(summary(&error)));
            }
        }
        entries.push(Entry { flag, name, values });
    }
    Ok(entries)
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
