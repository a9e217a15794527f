//! Settings in TOML: a user's config file, and the `config.toml` that a run stores in its folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use toml::{Spanned, Table, Value};

use super::other_trainers::{answer_to, key_of};
use super::paths::{CONFIG, name_from_run, start_of_paths};
use super::run::RunSettings;
use super::spelling::as_text;
use crate::error::{Error, Result};
use crate::text_file;
use crate::type_errors::expectation_in;

/// The key for the folder that a file's relative paths start from.
const RELATIVE_TO: &str = "relative-to";

/// The settings that a file gives. Each is known to have a value of its type.
pub struct ConfigFile {
    given: Table,
    /// The folder that its paths were resolved from, unless that is the working folder.
    start: Option<PathBuf>,
}

impl ConfigFile {
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(file, &text_file::read(file)?).map_err(|error| error.within(file.display()))
    }

    /// Replaces the settings that the file gives, and keeps the others.
    pub fn apply_to(&self, base: &RunSettings) -> Result<RunSettings> {
        let mut table = base.to_table()?;
        table.extend(self.given.clone());
        // Each value has been read before, but a host's name may no longer resolve.
        table.try_into().map_err(|cause| Error::input(cause.message()).with_source(cause))
    }

    fn parse(file: &Path, text: &str) -> Result<Self> {
        let entries: BTreeMap<Spanned<String>, Value> = text_file::parse_toml(text)
            .map_err(|error| refusal_of_yaml(file, text).unwrap_or(error))?;
        let mut entries = Vec::from_iter(entries);
        entries.sort_by_key(|(key, _)| key.span().start);

        let mut given = Table::new();
        let mut entries = entries.into_iter();
        while let Some((key, value)) = entries.next() {
            if let Err(error) = add_entry(&mut given, key.get_ref(), value) {
                let line = 1 + text[..key.span().start].matches('\n').count();
                let later_keys = entries.map(|(key, _)| key.into_inner());
                return Err(with_answers(error.within(format_args!("line {line}")), later_keys));
            }
        }
        let relative_to = given.remove(RELATIVE_TO);
        let start =
            relative_to.as_ref().and_then(|folder| start_of_paths(file, as_text(folder).as_ref()));
        let mut config = Self { given, start };
        let mut settings = config.apply_to(&RunSettings::default())?;
        match (&config.start, file.parent()) {
            (Some(start), _) => settings.resolve_paths_from(start),
            (None, Some(beside)) if relative_to.is_none() => settings.find_missing_data_in(beside),
            (None, _) => {}
        }
        let mut resolved = settings.to_table()?;
        resolved.retain(|key, _| config.given.contains_key(key));
        config.given.extend(resolved);
        Ok(config)
    }
}

/// Keys may be written with underscores, and in any case.
fn add_entry(given: &mut Table, written_key: &str, value: Value) -> Result<()> {
    let written_key = format!("{written_key:.60}");
    let key = key_of(&written_key);
    let refuse = |fault: String| Err(Error::input(fault));
    if value.is_table() {
        return refuse(format!(
            "there are no sections such as [{written_key}]: put every key at the top"
        ));
    }
    if key == RELATIVE_TO && !value.is_str() {
        return refuse(format!("`{written_key}` takes the path of a folder, in quotes"));
    }
    if key != RELATIVE_TO && !RunSettings::keys().contains(&key) {
        return refuse(format!("unknown key `{written_key}`. {}", suggestion(&key)));
    }
    if given.contains_key(&key) {
        return refuse(format!("`{written_key}` is given twice"));
    }
    let try_value = |value: Value| {
        let settings = Table::from_iter([(key.clone(), value.clone())]).try_into::<RunSettings>();
        settings.map(|settings| (value, settings))
    };
    // As after a flag, quotes make no difference: "5" is a number, and 5 can name a folder.
    let text = as_text(&value);
    let quoted = Value::String(text.clone());
    let accepted = match &value {
        Value::Array(_) => try_value(value.clone()),
        // The quoted form comes last, since only its error lists the words of a choice.
        _ => {
            let mut spellings = std::iter::once(value.clone()).chain(text.parse());
            let accepted = spellings.find_map(|spelling| try_value(spelling).ok());
            accepted.map_or_else(|| try_value(quoted), Ok)
        }
    };
    match accepted {
        Ok((value, settings)) => {
            settings.check_ranges()?;
            given.insert(key, value);
            Ok(())
        }
        Err(_) if value.is_array() && try_value(Value::Array(Vec::new())).is_err() => {
            refuse(format!("`{written_key}` takes one value, not a list"))
        }
        Err(cause) => {
            let fault = expectation_in(cause.message());
            let message = format!("invalid value '{text:.60}' for `{written_key}`: {fault:.400}");
            Err(Error::input(message).with_source(cause))
        }
    }
}

fn suggestion(unknown: &str) -> String {
    if let Some(answer) = answer_to(unknown, spell_key) {
        return answer;
    }
    let likeness = |key: &String| strsim::jaro_winkler(key, unknown);
    let nearest =
        RunSettings::keys().into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|key| likeness(key) > 0.8) {
        Some(key) => format!("Did you mean `{key}`?"),
        None => "The keys are the flags of `motley train`".into(),
    }
}

fn spell_key(key: &str, value: Option<&str>) -> String {
    match value {
        None => format!("`{key}`"),
        Some("true") => format!("`{key} = true`"),
        Some(word) => format!("`{key} = \"{word}\"`"),
    }
}

/// Adds a line for each of `keys` that is another trainer's, so that all can be mended at once.
fn with_answers(error: Error, keys: impl Iterator<Item = String>) -> Error {
    let answers = keys.filter_map(|key| Some((answer_to(&key_of(&key), spell_key)?, key)));
    answers.fold(error, |error, (answer, key)| error.with_line(format_args!("  `{key}`: {answer}")))
}

/// None unless the file is a config in YAML or JSON, as other trainers have them.
fn refusal_of_yaml(file: &Path, text: &str) -> Option<Error> {
    file.extension()
        .filter(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == known))?;
    let entries: BTreeMap<String, IgnoredAny> = serde_norway::from_str(text).ok()?;
    let error = Error::input("a config file is TOML, and its keys are the flags of `motley train`");
    Some(with_answers(error, entries.into_keys()))
}

impl RunSettings {
    /// Reads a config file of `motley train`, such as the `config.toml` in a run's folder. What the
    /// file leaves out has its default.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        ConfigFile::read(file.as_ref())?.apply_to(&Self::default())
    }

    /// The text of the config that is stored in the folder `run`. Its paths count from the folder
    /// that the run was first started in, wherever it is resumed from.
    pub(crate) fn to_stored_toml(&self, run: &Path) -> Result<String> {
        let mut stored = self.as_stored();
        let earlier_start =
            ConfigFile::read(&run.join(CONFIG)).ok().and_then(|config| config.start);
        if let Some(start) = &earlier_start {
            stored.make_paths_relative_to(start);
        }
        let mut text = toml::to_string(&stored).map_err(cannot_be_stored)?;
        let start = name_from_run(earlier_start.as_deref().unwrap_or(".".as_ref()), run);
        if let Some(start) = start.as_deref().and_then(Path::to_str) {
            text += &format!("{RELATIVE_TO} = {}\n", Value::from(start));
        }
        Ok(text)
    }

    /// Without what only concerns one start of the run. So a run that is moved resumes in place.
    pub(super) fn as_stored(&self) -> Self {
        Self { out: None, resume: false, accept_changed_data: false, ..self.clone() }
    }

    pub(super) fn to_table(&self) -> Result<Table> {
        Table::try_from(self).map_err(cannot_be_stored)
    }

    /// The keys that a config file may have.
    pub(crate) fn keys() -> Vec<String> {
        let none_skipped = Self { resume: true, accept_changed_data: true, ..Self::default() };
        // Unlike TOML, JSON keeps the keys of settings that are not set.
        let json = serde_json::json!(none_skipped);
        json.as_object().expect("settings are a struct").keys().cloned().collect()
    }
}

fn cannot_be_stored(cause: toml::ser::Error) -> Error {
    Error::input(format!("a setting cannot be stored: {cause}")).with_source(cause)
}
