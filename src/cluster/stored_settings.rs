//! A run's `config.toml`: the settings that hold when it is resumed, unless they are given again.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use toml::{Table, Value};

use super::{JobSettings, run_of};
use crate::error::{Error, Result};
use crate::text_file;

/// The key for the folder that a config's relative paths start from.
pub const RELATIVE_TO: &str = "relative-to";
/// The settings that may name a file or a folder.
const PATHS: [&str; 7] =
    ["model", "adapter", "data", "eval-data", "plan", "schedule", "secret-file"];

/// For a setting that a resume changes, the stored ones that were chosen to go with its old value.
pub fn superseded_by(key: &str) -> &'static [&'static str] {
    match key {
        "steps" => &["epochs"],
        "epochs" => &["steps"],
        "eval-data" => &["eval-fraction"],
        "eval-fraction" => &["eval-data"],
        "devices" => &["pp", "dp", "schedule", "memory", "plan"],
        "hosts" => &["pp", "dp", "schedule", "plan"],
        "pp" => &["dp", "schedule", "plan"],
        "dp" => &["pp", "plan"],
        "plan" => &["pp", "dp", "schedule", "micro-batch-size"],
        "schedule" | "micro-batch-size" | "precision" | "kernels" | "recompute" => &["plan"],
        _ => &[],
    }
}

/// `run` is the folder that it will be stored in.
pub(super) fn to_toml(settings: &JobSettings, run: &Path) -> Result<String> {
    let mut text = toml::to_string(settings)
        .map_err(|cause| Error::input(format!("a setting cannot be stored: {cause}")))?;
    if let Some(here) = working_folder_from(run).as_deref().and_then(Path::to_str) {
        text += &format!("{RELATIVE_TO} = {}\n", Value::from(here));
    }
    Ok(text)
}

/// As `..` or the like if `run` lies within it, so that a copy of a project reads its own files.
fn working_folder_from(run: &Path) -> Option<PathBuf> {
    let here = std::env::current_dir().ok()?;
    match run.canonicalize().ok()?.strip_prefix(here.canonicalize().ok()?) {
        Ok(within) => Some(std::iter::repeat_n("..", within.iter().count()).collect()),
        Err(_) => Some(here),
    }
}

/// The folder that the paths in `config` start from, given its value for [`RELATIVE_TO`].
pub fn start_of_paths(config: &Path, relative_to: Option<&Value>) -> Option<PathBuf> {
    let named = Path::new(relative_to?.as_str()?);
    match named.components().all(|part| part == Component::ParentDir) {
        // Once it is copied out of its run, it no longer says where that was.
        true => run_of(config)?.join(named).canonicalize().ok(),
        false => Some(named.into()),
    }
}

/// The value of `key` as seen from the working folder. A path that is not found from `start` stays as
/// it is, for a run that has moved without its files.
pub fn resolve(key: &str, value: &str, start: Option<&Path>) -> String {
    let is_elsewhere = |start: &&Path| !same_file::is_same_file(start, ".").unwrap_or(true);
    let start = start.filter(|_| PATHS.contains(&key)).filter(is_elsewhere);
    let path = start.map(|start| start.join(value)).filter(|path| path.exists());
    path.map_or(value.into(), |path| path.to_string_lossy().into_owned())
}

/// A setting that a resumed run has otherwise than it had.
pub(super) struct Change {
    pub key: String,
    was: String,
    now: String,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--{} was {} and is {}", self.key, self.was, self.now)
    }
}

/// Between the config in the file `stored`, and `settings`. None if that cannot be read.
pub(super) fn changes(stored: &Path, settings: &JobSettings) -> Option<Vec<Change>> {
    let was: Table = text_file::read(stored).and_then(|text| text_file::parse_toml(&text)).ok()?;
    let now: Table = text_file::parse_toml(&toml::to_string(settings).ok()?).ok()?;
    let start = start_of_paths(stored, was.get(RELATIVE_TO));
    let keys: BTreeSet<_> =
        was.keys().chain(now.keys()).filter(|key| *key != RELATIVE_TO).collect();
    let change = |key: &String| {
        let (old, new) = (items(&was, key, start.as_deref()), items(&now, key, None));
        let is_same = |(old, new): (&String, &String)| {
            old == new
                || (PATHS.contains(&&**key) && same_file::is_same_file(old, new).unwrap_or(false))
        };
        // A setting that came with a later version.
        let is_default = !was.contains_key(key) && new == ["auto"];
        let is_kept = old.len() == new.len() && old.iter().zip(&new).all(is_same);
        let [was, now] =
            [old, new].map(|all| if all.is_empty() { "not set".into() } else { all.join(", ") });
        (!is_kept && !is_default).then(|| Change { key: key.clone(), was, now })
    };
    Some(keys.into_iter().filter_map(change).collect())
}

fn items(table: &Table, key: &str, start: Option<&Path>) -> Vec<String> {
    let spelled = |item: &Value| resolve(key, &spelled(item), start);
    table.get(key).map_or(Vec::new(), |value| items_of(value).iter().map(spelled).collect())
}

pub fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// As one would type it. A count written as `1e3` is a float to TOML.
pub fn spelled(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Float(number) => number.to_string(),
        other => other.to_string(),
    }
}
