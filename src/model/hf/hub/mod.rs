//! Turns a model's name into a folder or a GGUF file, through the Hugging Face hub if need be.
//! `data_set` fetches data through the same client and cache.
//!
//! This speaks HTTP itself, because the `hf-hub` crate (1.0) does not check a download against its
//! hash, starts a broken one again from its first byte, and has no offline mode.

mod cache;
mod client;
mod data_set;
mod download;
mod gguf;
#[cfg(test)]
pub mod mock;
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
pub use self::data_set::{DataSetName, HubDataSet};
use self::download::{download, retry};
use self::name::HubName;
pub use self::settings::HubSettings;
use super::files::{self, HOW_TO_CONVERT};
use super::gguf_names::{has_gguf_extension, is_gguf_file};
use super::names::{COMPANIONS, CONFIG, NAMED_TEMPLATES, WEIGHTS, WEIGHTS_INDEX};
use crate::error::{Error, Result};
use crate::events::{self, Warning};

/// These refuse a model before any weights are fetched, so that gigabytes are not downloaded for
/// nothing.
#[derive(Clone, Copy)]
pub struct EarlyChecks {
    /// Is given the folder that holds the config.
    pub config: fn(&Path) -> Result<()>,
    pub gguf_header: gguf::HeaderCheck,
}

/// The folder or the GGUF file of a model: `model` itself if it is one, or else what a [`HubName`]
/// stands for, in the cache that Python's `huggingface_hub` uses. A hub model always has weights.
pub fn locate(model: &str, checks: EarlyChecks) -> Result<PathBuf> {
    locate_with(model, checks, HubSettings::from_environment)
}

/// Like [`locate`], but downloads no safetensors.
pub fn locate_without_weights(model: &str, checks: EarlyChecks) -> Result<PathBuf> {
    locate_with(model, checks, || {
        Ok(HubSettings { weights: false, ..HubSettings::from_environment()? })
    })
}

/// A model's name and revision as PEFT stores them. For a GGUF file that is its folder or its
/// repository, since transformers takes the file's own name separately.
pub fn peft_name(model: &str) -> (String, Option<String>) {
    let path = Path::new(model);
    match (HubName::parse(model), path.parent()) {
        (Some(name), _) => (name.id, model.contains('@').then_some(name.revision)),
        (None, Some(folder)) if has_gguf_extension(path) => (folder.to_string_lossy().into(), None),
        (None, _) => (model.into(), None),
    }
}

/// Takes the settings lazily, so that a fault in them does not keep anyone from a local folder.
fn locate_with(
    model: &str,
    checks: EarlyChecks,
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
    // Few repositories are named like a GGUF file, and those are only of use with a choice.
    let name =
        HubName::parse(model).filter(|name| name.gguf.is_some() || !has_gguf_extension(path));
    let Some(name) = name else {
        return Err(Error::input(format!(
            "there is no {} {model:?}; name a model's folder, a GGUF file, or a hub id such as \
             HuggingFaceTB/SmolLM2-135M",
            kind_of(path)
        )));
    };
    let settings = settings()?;
    let cache = HubCache::of(&settings.cache, &name);
    let cached = match name.gguf {
        Some(_) => gguf::cached(&cache, &name),
        None => cache.whole_snapshot(&name.revision, settings.weights),
    };
    if settings.offline {
        return cached.ok_or_else(|| {
            Error::input(format!(
                "there is no {} {model}, and no whole copy of such a hub model in {}; unset \
                 HF_HUB_OFFLINE to download it",
                kind_of(path),
                settings.cache.display()
            ))
        });
    }

    let client = HubClient::new(&settings, &name);
    let Some(cached) = cached else {
        let listing = retry(&client, || 0, || client.list());
        let listing = listing.map_err(|error| not_found(path, error))?;
        return fetch(&client, &cache, &listing, checks);
    };
    let updated = client.list().and_then(|listing| fetch(&client, &cache, &listing, checks));
    updated.or_else(|error| {
        events::warn(Warning::CachedModelUsed { model: name.to_string(), cause: error });
        Ok(cached)
    })
}

/// What `path` would be if it existed, for messages.
fn kind_of(path: &Path) -> &'static str {
    if has_gguf_extension(path) { "file" } else { "folder" }
}

/// `runs/tuned` is a valid hub id, but beside a folder `runs` it is more likely a mistyped path.
fn not_found(path: &Path, from_hub: Error) -> Error {
    let model = path.display();
    let kind = kind_of(path);
    let error = match path.parent() {
        Some(parent) if parent.is_dir() || parent == Path::new("") => Error::input(format!(
            "there is no {kind} {model}. As a hub id it fails too: {from_hub}"
        )),
        _ => Error::new(from_hub.kind(), format!("{model} is not a {kind}, and {from_hub}")),
    };
    error.with_source(from_hub)
}

/// Completes the listed commit's snapshot with the files that training needs.
fn fetch(
    client: &HubClient,
    cache: &HubCache,
    listing: &Listing,
    checks: EarlyChecks,
) -> Result<PathBuf> {
    let Listing { commit, files: offered } = listing;
    let model = client.name;
    if model.gguf.is_some() {
        return gguf::fetch(client, cache, commit, checks.gguf_header);
    }
    let snapshot = cache.snapshot(commit);
    let get = |name: &str| match offered.get(name) {
        Some(file) => download(client, cache, commit, file),
        None => Err(Error::input(format!("{model} lacks {name}, so it is not a whole model"))),
    };
    let is_single = offered.contains_key(WEIGHTS);
    if !is_single && !offered.contains_key(WEIGHTS_INDEX) {
        if let Some(refusal) = gguf::ask_for_choice(model, client.list_all(commit)?.keys()) {
            return Err(refusal);
        }
        let found = offered.keys().find_map(|name| Some((name, files::unusable_weights(name)?)));
        return Err(Error::input(match found {
            Some((name, advice)) => format!("{model} has no {WEIGHTS}, and its {name} {advice}"),
            None => format!("{model} has no {WEIGHTS}; if it has other weights, {HOW_TO_CONVERT}"),
        }));
    }
    get(CONFIG)?;
    (checks.config)(&snapshot).map_err(|error| error.within(model))?;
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
