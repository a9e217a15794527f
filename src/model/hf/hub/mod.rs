//! Turns a model's name into a folder, through the Hugging Face hub if need be.
//!
//! This speaks HTTP itself, because the `hf-hub` crate (1.0) does not check a download against its
//! hash, starts a broken one again from its first byte, and has no offline mode.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod name;
mod progress;
mod proxy;
mod settings;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};

use self::cache::Cache;
use self::client::{Client, Listing};
use self::download::{download, retry};
use self::name::HubName;
use self::settings::Settings;
use super::Config;
use super::files::{
    self, COMPANIONS, CONFIG, HOW_TO_CONVERT, NAMED_TEMPLATES, WEIGHTS, WEIGHTS_INDEX,
};
use crate::error::{Error, Result};
use crate::events::{self, Warning};

/// The folder of a model: `model` itself if it is one, or else a snapshot of the hub's `id` or
/// `id@revision` in the cache that Python's `huggingface_hub` uses. A snapshot always has weights.
pub fn locate(model: &str) -> Result<PathBuf> {
    locate_with(model, Settings::from_environment)
}

/// The same for one who needs only the config and the tokenizer.
pub fn locate_without_weights(model: &str) -> Result<PathBuf> {
    locate_with(model, || Ok(Settings { weights: false, ..Settings::from_environment()? }))
}

/// A model's name and its revision apart, as PEFT stores them. A folder has no revision.
pub fn split_revision(model: &str) -> (&str, Option<&str>) {
    let parts = model.split_once('@').filter(|_| HubName::parse(model).is_some());
    parts.map_or((model, None), |(id, revision)| (id, Some(revision)))
}

/// Takes the settings lazily, so that a fault in them does not keep anyone from a local folder.
fn locate_with(model: &str, settings: impl FnOnce() -> Result<Settings>) -> Result<PathBuf> {
    let path = Path::new(model);
    match path.metadata() {
        Ok(found) if found.is_dir() => return Ok(path.to_owned()),
        Ok(_) => {
            return Err(Error::input(format!(
                "{model} is a file; name the model's folder, which holds {CONFIG}"
            )));
        }
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            return Err(Error::reading(path, cause));
        }
        Err(_) => {}
    }
    let Some(name) = HubName::parse(model) else {
        return Err(Error::input(format!(
            "there is no folder {model:?}; name a model's folder, or a hub id such as \
             HuggingFaceTB/SmolLM2-135M"
        )));
    };
    let settings = settings()?;
    let cache = Cache::new(&settings.cache, &name.id);
    let cached = cache.whole_snapshot(&name.revision, settings.weights);
    if settings.offline {
        return cached.ok_or_else(|| {
            Error::input(format!(
                "there is no folder {model}, and no whole copy of such a hub model in {}; unset \
                 HF_HUB_OFFLINE to download it",
                settings.cache.display()
            ))
        });
    }

    let client = Client::new(&settings, &name);
    let Some(cached) = cached else {
        let listing = retry(&client, || 0, || client.list());
        return fetch(
            &client,
            &cache,
            &listing.map_err(|error| not_found(path, error))?,
            settings.weights,
        );
    };
    client.list().and_then(|listing| fetch(&client, &cache, &listing, settings.weights)).or_else(
        |error| {
            events::warn(Warning::CachedModelUsed { model: name.to_string(), cause: error });
            Ok(cached)
        },
    )
}

/// `runs/tuned` is a valid hub id, but beside a folder `runs` it is more likely a mistyped path.
fn not_found(path: &Path, from_hub: Error) -> Error {
    let model = path.display();
    match path.parent() {
        Some(parent) if parent.is_dir() || parent == Path::new("") => Error::input(format!(
            "there is no folder {model}. As a hub id it fails too: {from_hub}"
        )),
        _ => Error::new(from_hub.kind(), format!("{model} is not a folder, and {from_hub}")),
    }
}

/// Completes the listed commit's snapshot with the files that training needs.
fn fetch(client: &Client, cache: &Cache, listing: &Listing, weights: bool) -> Result<PathBuf> {
    let Listing { commit, files: offered } = listing;
    let (model, snapshot) = (client.name, cache.snapshot(commit));
    let get = |name: &str| match offered.get(name) {
        Some(file) => download(client, cache, commit, file),
        None => Err(Error::input(format!("{model} lacks {name}, so it is not a whole model"))),
    };
    let is_single = offered.contains_key(WEIGHTS);
    if !is_single && !offered.contains_key(WEIGHTS_INDEX) {
        let found = offered.keys().find_map(|name| Some((name, files::unusable_weights(name)?)));
        return Err(Error::input(match found {
            Some((name, advice)) => format!("{model} has no {WEIGHTS}, and its {name} {advice}"),
            None => format!("{model} has no {WEIGHTS}; if it has other weights, {HOW_TO_CONVERT}"),
        }));
    }
    get(CONFIG)?;
    // Before gigabytes are fetched for nothing.
    Config::read(&snapshot).map_err(|error| error.within(model))?;
    for name in COMPANIONS {
        if offered.contains_key(name) { get(name) } else { cache.record_absence(commit, name) }?;
    }
    offered
        .keys()
        .filter(|name| name.starts_with(NAMED_TEMPLATES))
        .try_for_each(|name| get(name))?;
    if !weights {
        // Unless that would hide an older copy that has weights.
        if cache.whole_snapshot(&model.revision, true).is_none() {
            cache.record_revision(&model.revision, commit)?;
        }
        return Ok(snapshot);
    }
    if is_single {
        get(WEIGHTS)?;
    } else {
        get(WEIGHTS_INDEX)?;
        files::shard_names(&snapshot.join(WEIGHTS_INDEX))?.iter().try_for_each(|name| get(name))?;
    }
    // Last, so that an interrupted update leaves the revision on its older, whole snapshot.
    cache.record_revision(&model.revision, commit)?;
    Ok(snapshot)
}
