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

use self::cache::HubCache;
use self::client::{HubClient, Listing};
use self::download::{download, retry};
use self::name::HubName;
use self::settings::HubSettings;
use super::files::{self, HOW_TO_CONVERT};
use super::gguf_names::is_gguf_file;
use super::names::{COMPANIONS, CONFIG, NAMED_TEMPLATES, WEIGHTS, WEIGHTS_INDEX};
use crate::error::{Error, Result};
use crate::events::{self, Warning};

/// Refuses a model by the config in the given folder. It is called before any weights are fetched,
/// so that gigabytes are not downloaded for nothing.
type ConfigCheck = fn(&Path) -> Result<()>;

/// The folder of a model: `model` itself if it is one, or else a snapshot of the hub's `id` or
/// `id@revision` in the cache that Python's `huggingface_hub` uses. A snapshot always has weights.
pub fn locate(model: &str, check_config: ConfigCheck) -> Result<PathBuf> {
    locate_with(model, check_config, HubSettings::from_environment)
}

/// Like [`locate`], but downloads only the config and the tokenizer.
pub fn locate_without_weights(model: &str, check_config: ConfigCheck) -> Result<PathBuf> {
    locate_with(model, check_config, || {
        Ok(HubSettings { weights: false, ..HubSettings::from_environment()? })
    })
}

/// Splits `id@revision` into its two parts, as PEFT stores them. A folder has no revision.
pub fn split_revision(model: &str) -> (&str, Option<&str>) {
    let parts = model.split_once('@').filter(|_| HubName::parse(model).is_some());
    parts.map_or((model, None), |(id, revision)| (id, Some(revision)))
}

/// Takes the settings lazily, so that a fault in them does not keep anyone from a local folder.
fn locate_with(
    model: &str,
    check_config: ConfigCheck,
    settings: impl FnOnce() -> Result<HubSettings>,
) -> Result<PathBuf> {
    let path = Path::new(model);
    match path.metadata() {
        Ok(found) if found.is_dir() || is_gguf_file(path) => return Ok(path.to_owned()),
        Ok(_) => {
            return Err(Error::input(format!(
                "{model} is a file; name the model's folder, which holds {CONFIG}, or a GGUF file"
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
    let cache = HubCache::new(&settings.cache, &name.id);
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

    let client = HubClient::new(&settings, &name);
    let Some(cached) = cached else {
        let listing = retry(&client, || 0, || client.list());
        let listing = listing.map_err(|error| not_found(path, error))?;
        return fetch(&client, &cache, &listing, check_config);
    };
    let updated = client.list().and_then(|listing| fetch(&client, &cache, &listing, check_config));
    updated.or_else(|error| {
        events::warn(Warning::CachedModelUsed { model: name.to_string(), cause: error });
        Ok(cached)
    })
}

/// `runs/tuned` is a valid hub id, but beside a folder `runs` it is more likely a mistyped path.
fn not_found(path: &Path, from_hub: Error) -> Error {
    let model = path.display();
    let error = match path.parent() {
        Some(parent) if parent.is_dir() || parent == Path::new("") => Error::input(format!(
            "there is no folder {model}. As a hub id it fails too: {from_hub}"
        )),
        _ => Error::new(from_hub.kind(), format!("{model} is not a folder, and {from_hub}")),
    };
    error.with_source(from_hub)
}

/// Completes the listed commit's snapshot with the files that training needs.
fn fetch(
    client: &HubClient,
    cache: &HubCache,
    listing: &Listing,
    check_config: ConfigCheck,
) -> Result<PathBuf> {
    let Listing { commit, files: offered } = listing;
    let model = client.name;
    let snapshot = cache.snapshot(commit);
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
    check_config(&snapshot).map_err(|error| error.within(model))?;
    for name in COMPANIONS {
        if offered.contains_key(name) { get(name) } else { cache.record_absence(commit, name) }?;
    }
    offered
        .keys()
        .filter(|name| name.starts_with(NAMED_TEMPLATES))
        .try_for_each(|name| get(name))?;
    if !client.settings.weights {
        // The revision is moved to this snapshot, unless that would hide an older copy that has
        // weights.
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
    // The revision is recorded last, so that an interrupted update leaves it on its older, whole
    // snapshot.
    cache.record_revision(&model.revision, commit)?;
    Ok(snapshot)
}
