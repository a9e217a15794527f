//! Settings in TOML: a user's config file, and the `config.toml` that a run stores in its folder.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use toml::{Spanned, Table, Value};

use super::run::RunSettings;
use super::schedule_source::ScheduleSource;
use super::spelling::as_text;
use crate::checkpoint::Store;
use crate::error::{Error, Result};
use crate::text_file;

/// The name of the stored settings in a run's folder.
pub const CONFIG: &str = "config.toml";
/// The key for the folder that a file's relative paths start from.
const RELATIVE_TO: &str = "relative-to";

/// The settings that a file gives. Each is known to have a value of its type.
pub struct ConfigFile(Table);

impl ConfigFile {
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(file, &text_file::read(file)?).map_err(|error| error.within(file.display()))
    }

    /// Replaces the settings that the file gives, and keeps the others.
    pub fn apply_to(&self, base: &RunSettings) -> Result<RunSettings> {
        let mut table = base.to_table()?;
        table.extend(self.0.clone());
        // Each value has been read before, but a host's name may no longer resolve.
        table.try_into().map_err(|cause| Error::input(cause.message()).with_source(cause))
    }

    fn parse(file: &Path, text: &str) -> Result<Self> {
        let mut entries: BTreeMap<Spanned<String>, Value> = text_file::parse_toml(text)?;
        let relative_to = entries.remove(RELATIVE_TO);
        let mut entries = Vec::from_iter(entries);
        entries.sort_by_key(|(key, _)| key.span().start);

        let mut given = Table::new();
        for (key, value) in entries {
            let line = 1 + text[..key.span().start].matches('\n').count();
            add_entry(&mut given, key.get_ref(), value)
                .map_err(|error| error.within(format_args!("line {line}")))?;
        }
        let Some(start) = relative_to.and_then(|folder| start_of_paths(file, &folder)) else {
            return Ok(Self(given));
        };
        let mut settings = Self(given.clone()).apply_to(&RunSettings::default())?;
        // A path that is not found from there stays, for a run that has moved without its files.
        settings.map_input_paths(|path| Some(start.join(path)).filter(|path| path.exists()));
        let mut resolved = settings.to_table()?;
        resolved.retain(|key, _| given.contains_key(key));
        given.extend(resolved);
        Ok(Self(given))
    }
}

/// Keys may be written with underscores, and in any case.
fn add_entry(given: &mut Table, written_key: &str, value: Value) -> Result<()> {
    let written_key = format!("{written_key:.60}");
    let key = written_key.to_lowercase().replace('_', "-");
    let refuse = |fault: String| Err(Error::input(fault));
    if value.is_table() {
        return refuse(format!(
            "there are no sections such as [{written_key}]: put every key at the top"
        ));
    }
    if !RunSettings::keys().contains(&key) {
        return refuse(format!("unknown key `{written_key}`. {}", suggestion(&key)));
    }
    if given.contains_key(&key) {
        return refuse(format!("`{written_key}` is given twice"));
    }
    let try_value = |value: Value| {
        let settings = Table::from_iter([(key.clone(), value.clone())]).try_into::<RunSettings>();
        settings.map(|_| value)
    };
    // As after a flag, quotes make no difference: "5" is a number, and 5 can name a folder.
    let text = as_text(&value);
    let respelled = [text.parse().ok(), Some(Value::String(text.clone()))];
    let mut respelled = respelled.into_iter().flatten().filter(|_| !value.is_array());
    let accepted = try_value(value.clone())
        .or_else(|cause| respelled.find_map(|other| try_value(other).ok()).ok_or(cause));
    match accepted {
        Ok(value) => {
            given.insert(key, value);
            Ok(())
        }
        Err(_) if value.is_array() && try_value(Value::Array(Vec::new())).is_err() => {
            refuse(format!("`{written_key}` takes one value, not a list"))
        }
        Err(cause) => {
            let fault =
                format!("invalid value '{text:.60}' for `{written_key}`: {:.400}", cause.message());
            Err(Error::input(fault).with_source(cause))
        }
    }
}

fn suggestion(unknown: &str) -> String {
    let likeness = |key: &String| strsim::jaro_winkler(key, unknown);
    let nearest =
        RunSettings::keys().into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|key| likeness(key) > 0.8) {
        _ if unknown == "learning-rate" => "Did you mean `lr`?".into(),
        Some(key) => format!("Did you mean `{key}`?"),
        None => "The keys are the flags of `motley train`".into(),
    }
}

/// The folder that the paths in `config` start from, unless that is the working folder.
fn start_of_paths(config: &Path, relative_to: &Value) -> Option<PathBuf> {
    let named = Path::new(relative_to.as_str()?);
    let start = if named.components().all(|part| part == Component::ParentDir) {
        // This counts from the run's folder, so it means nothing once the file is copied elsewhere.
        run_of(config)?.join(named).canonicalize().ok()?
    } else {
        named.into()
    };
    (!same_file::is_same_file(&start, ".").unwrap_or(true)).then_some(start)
}

/// The working folder, as `..` or the like if `run` lies within it, so that a copy of a project
/// reads its own files.
fn working_folder_from(run: &Path) -> Option<PathBuf> {
    let here = std::env::current_dir().ok()?;
    match run.canonicalize().ok()?.strip_prefix(here.canonicalize().ok()?) {
        Ok(within) => Some(std::iter::repeat_n("..", within.iter().count()).collect()),
        Err(_) => Some(here),
    }
}

/// The folder of the run whose stored settings `config` holds, if it is such a file.
pub fn run_of(config: &Path) -> Option<PathBuf> {
    let run = config.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    (config.file_name()? == CONFIG && run.join(Store::NAME).is_dir()).then(|| run.into())
}

impl RunSettings {
    /// Reads a config file of `motley train`, such as the `config.toml` in a run's folder. What the
    /// file leaves out has its default.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        ConfigFile::read(file.as_ref())?.apply_to(&Self::default())
    }

    /// The text of the config that is stored in the folder `run`.
    pub(crate) fn to_stored_toml(&self, run: &Path) -> Result<String> {
        let mut text = toml::to_string(&self.as_stored()).map_err(cannot_be_stored)?;
        if let Some(here) = working_folder_from(run).as_deref().and_then(Path::to_str) {
            text += &format!("{RELATIVE_TO} = {}\n", Value::from(here));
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

    /// Replaces each path of an input for which `replacement` gives another.
    pub(super) fn map_input_paths(&mut self, replacement: impl Fn(&Path) -> Option<PathBuf>) {
        let lists = self.data.iter_mut().chain(&mut self.eval_data);
        let others = [&mut self.adapter, &mut self.training.plan, &mut self.cluster.secret_file];
        for path in lists.chain(others.into_iter().flatten()) {
            if let Some(new) = replacement(path) {
                *path = new;
            }
        }
        let schedule = match &mut self.training.schedule {
            ScheduleSource::Named(name) => Some(name),
            ScheduleSource::Own(_) => None,
        };
        for name in self.model.iter_mut().chain(schedule) {
            if let Some(new) = replacement(name.as_ref()) {
                *name = new.to_string_lossy().into_owned();
            }
        }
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
