//! A data set on the hub: the names of one commit's files, and those of them that are asked for.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::cache::HubCache;
use super::client::{HubClient, RemoteFile};
use super::download::{download, retry};
use super::name::{HubName, RepositoryKind, is_commit};
use super::settings::HubSettings;
use crate::error::{Error, Result};
use crate::events::{self, Warning};

/// `owner/name`, with the branch, tag or commit that the user has named, if any.
pub struct DataSetName {
    name: HubName,
    names_revision: bool,
}

impl DataSetName {
    /// None if these can be no names on the hub.
    pub fn new(id: &str, revision: Option<&str>) -> Option<Self> {
        let text = revision.map_or(id.into(), |revision| format!("{id}@{revision}"));
        let name = HubName::parse(&text).filter(|name| name.gguf.is_none())?;
        let name = HubName { kind: RepositoryKind::DataSet, ..name };
        Some(Self { name, names_revision: revision.is_some() })
    }

    pub fn id(&self) -> &str {
        &self.name.id
    }
}

impl fmt::Display for DataSetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name.id)?;
        if self.names_revision { write!(f, "@{}", self.name.revision) } else { Ok(()) }
    }
}

pub struct HubDataSet<'a> {
    client: HubClient<'a>,
    cache: HubCache,
    commit: String,
    /// The revision, if the hub has just said that it stands for this commit.
    fresh_revision: Option<&'a str>,
    files: BTreeMap<String, RemoteFile>,
}

impl<'a> HubDataSet<'a> {
    /// Lists the data set at the `pinned` commit, or else at the one that its revision stands for.
    pub fn open(
        settings: &'a HubSettings,
        name: &'a DataSetName,
        pinned: Option<&str>,
    ) -> Result<Self> {
        let client = HubClient::new(settings, &name.name);
        let cache = HubCache::of(&settings.cache, &name.name);
        let revision = pinned.unwrap_or(&name.name.revision);
        let known = cache.commit_of(revision).filter(|commit| cache.listing(commit).is_some());
        let not_found = |error: Error| {
            let message = format!("there is no file or folder {name}, and {error}");
            Error::new(error.kind(), message).with_source(error)
        };
        let fresh = match known.clone() {
            Some(_) if is_commit(revision) || settings.offline => None,
            None if settings.offline => return Err(not_found(not_cached(settings, "it"))),
            Some(_) => client.commit_of(revision).map(Some).unwrap_or_else(|cause| {
                events::warn(Warning::CachedModelUsed { model: name.to_string(), cause });
                None
            }),
            None => Some(retry(&client, || 0, || client.commit_of(revision)).map_err(not_found)?),
        };
        let fresh_revision = (fresh.is_some() && pinned.is_none()).then_some(&*name.name.revision);
        let commit = fresh.or(known).expect("the hub or the cache has named a commit");

        // The listing is kept, since only it can show offline that no shard is missing.
        let files = match cache.listing(&commit) {
            Some(files) => files,
            None => {
                let mut files = retry(&client, || 0, || client.list_all(&commit))?;
                files.retain(|path, file| !file.is_folder() && stays_within_folder(path));
                // Without access to a gated data set, the hashes are masked.
                files.values().try_for_each(|file| client.checksum(file).map(drop))?;
                cache.record_listing(&commit, &files)?;
                files
            }
        };
        Ok(Self { client, cache, commit, fresh_revision, files })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The paths of all of its files, sorted.
    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.files.keys()
    }

    /// Brings one of its [`files`](Self::files) into the cache, and returns its path there.
    pub fn fetch_one(&self, name: &str) -> Result<PathBuf> {
        let file = &self.files[name];
        let path = self.cache.snapshot(&self.commit).join(name);
        let settings = self.client.settings;
        if !settings.offline {
            download(&self.client, &self.cache, &self.commit, file)?;
        } else if !path.metadata().is_ok_and(|found| found.len() == file.size) {
            return Err(not_cached(settings, &format!("{name} of {}", self.client.name.id)));
        }
        Ok(path)
    }

    /// Fetches all that is needed. Only then does the revision move to this commit, so that an
    /// interrupted update leaves the older copy usable.
    pub fn fetch(&self, names: &[String]) -> Result<Vec<PathBuf>> {
        let paths = names.iter().map(|name| self.fetch_one(name)).collect::<Result<_>>()?;
        if let Some(revision) = self.fresh_revision {
            self.cache.record_revision(revision, &self.commit)?;
        }
        Ok(paths)
    }
}

fn not_cached(settings: &HubSettings, what: &str) -> Error {
    Error::input(format!(
        "Motley has not downloaded {what} from the hub into {}; unset HF_HUB_OFFLINE to do so",
        settings.cache.display()
    ))
}

/// Whether a path that the hub lists leads, on every platform, to a file within a snapshot.
fn stays_within_folder(path: &str) -> bool {
    let is_foreign = |c: char| c == '\\' || (cfg!(windows) && c == ':');
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(is_foreign))
}
