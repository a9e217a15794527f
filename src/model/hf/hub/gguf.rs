//! Choosing a GGUF model among a repository's files, and fetching it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::super::files::names_in;
use super::super::gguf_names::{has_gguf_extension, split_parts};
use super::cache::HubCache;
use super::client::{HubClient, RemoteFile};
use super::download::{download, retry};
use super::name::{GgufChoice, HubName, is_plain_path};
use crate::error::{Error, Result};

/// Refuses a GGUF model by the start of its first file, which has so many bytes in all.
pub type HeaderCheck = fn(&mut dyn Read, u64) -> Result<()>;

/// The first file of the chosen model, if the cache holds all of its files.
pub fn cached(cache: &HubCache, name: &HubName) -> Option<PathBuf> {
    let snapshot = cache.snapshot_of(&name.revision)?;
    let mut paths = Vec::new();
    list_files(&snapshot, "", &mut paths);
    let parts = choose(name, paths.iter()).ok()?;
    parts.iter().all(|part| snapshot.join(part).is_file()).then(|| snapshot.join(&parts[0]))
}

/// Downloads the chosen model, and returns its first file.
pub fn fetch(
    client: &HubClient,
    cache: &HubCache,
    commit: &str,
    check_header: HeaderCheck,
) -> Result<PathBuf> {
    let model = client.name;
    let offered = retry(client, || 0, || client.list_all(commit))?;
    let parts = choose(model, offered.keys())?;
    let file = |part: &String| {
        let missing = || Error::input(format!("{model} lacks {part}, so it is not a whole model"));
        offered.get(part).ok_or_else(missing)
    };
    let files = parts.iter().map(file).collect::<Result<Vec<_>>>()?;
    let first = cache.snapshot(commit).join(&parts[0]);
    if !first.is_file() {
        check_remotely(client, commit, files[0], check_header)?;
    }
    files.into_iter().try_for_each(|file| download(client, cache, commit, file))?;
    cache.record_revision(&model.revision, commit)?;
    Ok(first)
}

/// The refusal for a repository that was named without a choice, if it has GGUF models.
pub fn ask_for_choice<'a>(
    name: &HubName,
    paths: impl Iterator<Item = &'a String>,
) -> Option<Error> {
    let models = models_among(paths);
    (!models.is_empty()).then(|| refusal(name, "has no safetensors, but GGUF", &models))
}

/// The files of the model that `name` chooses, in order.
fn choose<'a>(name: &HubName, paths: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
    let models = models_among(paths);
    if models.is_empty() {
        return Err(Error::input(format!("{} has no GGUF model", name.id)));
    }
    let is_chosen = |parts: &&Vec<String>| match &name.gguf {
        Some(GgufChoice::File(file)) => parts.contains(file),
        Some(GgufChoice::Quantization(label)) => has_label(&parts[0], label),
        None => false,
    };
    match Vec::from_iter(models.iter().filter(is_chosen).cloned()) {
        chosen if chosen.is_empty() => Err(refusal(name, "is none of its GGUF models", &models)),
        chosen if chosen.len() > 1 => Err(refusal(name, "fits several GGUF models", &chosen)),
        mut only => Ok(only.remove(0)),
    }
}

/// The files of each GGUF model. Those named `mmproj` are the vision parts of others.
fn models_among<'a>(paths: impl Iterator<Item = &'a String>) -> Vec<Vec<String>> {
    let is_model = |path: &&String| {
        has_gguf_extension(path) && is_plain_path(path) && !path.to_lowercase().contains("mmproj")
    };
    let parts = |path: &String| split_parts(path).unwrap_or_else(|| vec![path.clone()]);
    paths.filter(is_model).map(parts).dedup().collect()
}

/// Whether `label` is a word of `path`. `Q4_K` is none of `Q4_K_M`, and `F16` none of `BF16`.
fn has_label(path: &str, label: &str) -> bool {
    let path = path.to_lowercase();
    path.match_indices(&label.to_lowercase()).any(|(at, _)| {
        !path[..at].ends_with(char::is_alphanumeric)
            && path[at + label.len()..].starts_with(['-', '.', '/'])
    })
}

fn refusal(name: &HubName, problem: &str, models: &[Vec<String>]) -> Error {
    let id = &name.id;
    let list = models.iter().map(|parts| format!("  {id}/{}", parts[0])).join("\n");
    Error::input(format!(
        "{name} {problem}. Name one of these, in full or as {id}:QUANTISATION\n{list}"
    ))
}

fn list_files(snapshot: &Path, folder: &str, paths: &mut Vec<String>) {
    for name in names_in(&snapshot.join(folder)).unwrap_or_default() {
        let path = format!("{folder}{name}");
        if snapshot.join(&path).symlink_metadata().is_ok_and(|found| found.is_dir()) {
            list_files(snapshot, &format!("{path}/"), paths);
        } else {
            paths.push(path);
        }
    }
}

/// Reads only the header, so that gigabytes are not downloaded for nothing. A failure of the network
/// is left to the download, which tries again.
fn check_remotely(
    client: &HubClient,
    commit: &str,
    file: &RemoteFile,
    check_header: HeaderCheck,
) -> Result<()> {
    let Ok((body, _)) = client.open(commit, &file.name, 0) else { return Ok(()) };
    let mut body = WatchedBody { body, has_failed: false };
    match check_header(&mut body, file.size) {
        Err(error) if !body.has_failed => {
            Err(error.within(format!("{}/{}", client.name.id, file.name)))
        }
        _ => Ok(()),
    }
}

/// Remembers whether the connection broke or ended.
struct WatchedBody<R> {
    body: R,
    has_failed: bool,
}

impl<R: Read> Read for WatchedBody<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = self.body.read(buffer);
        self.has_failed |= !matches!(outcome, Ok(1..));
        outcome
    }
}
