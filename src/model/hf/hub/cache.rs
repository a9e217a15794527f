//! One repository's part of the cache that Python's `huggingface_hub` keeps:
//!
//! ```text
//! models--OWNER--NAME/      or datasets--OWNER--NAME/
//!   refs/REVISION           the commit that it last stood for
//!   blobs/HASH              contents
//!   snapshots/COMMIT/FILE   links to blobs: a model folder
//!   .no_exist/COMMIT/FILE   empty, for a file that the commit is known not to have
//!   listings/COMMIT.json    all of a data set's files; only Motley keeps this
//! .locks/models--OWNER--NAME/HASH.lock
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use super::super::files;
use super::super::names::{CONFIG, TOKENIZER};
use super::client::RemoteFile;
use super::name::{HubName, is_commit};
use crate::error::{Error, Result};

pub struct HubCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl HubCache {
    pub fn of(root: &Path, name: &HubName) -> Self {
        let name = format!("{}--{}", name.kind.plural(), name.id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn lock(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    /// The snapshot that `revision` last stood for, if it holds a whole model, or all of one but its
    /// weights.
    ///
    /// Other tools fetch single files. Without this check a missing tokenizer would turn into
    /// training on bytes, and missing weights into random ones.
    pub fn whole_snapshot(&self, revision: &str, needs_weights: bool) -> Option<PathBuf> {
        let commit = self.commit_of(revision)?;
        let snapshot = self.snapshot(&commit);
        let weights = files::weight_files(&snapshot).unwrap_or_default();
        let has_weights = !weights.is_empty() && weights.iter().all(|file| file.is_file());
        let tokenizer_is_settled =
            snapshot.join(TOKENIZER).is_file() || self.absence(&commit, TOKENIZER).is_file();
        let has_the_rest = tokenizer_is_settled && snapshot.join(CONFIG).is_file();
        (has_the_rest && (has_weights || !needs_weights)).then_some(snapshot)
    }

    /// The snapshot that `revision` last stood for, whatever it holds.
    pub fn snapshot_of(&self, revision: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit_of(revision)?))
    }

    /// Makes a blob the file `name` of a snapshot.
    pub fn link(&self, hash: &str, commit: &str, name: &str) -> Result<()> {
        let link = self.snapshot(commit).join(name);
        // The link is made under another name and then renamed, so that readers never find the file
        // missing.
        let temporary = self.snapshot(commit).join(format!(".{hash}.link"));
        create_parent(&link)?;
        let _ = fs::remove_file(&temporary);
        let to_model: PathBuf = std::iter::repeat_n("..", 2 + name.matches('/').count()).collect();
        symlink(to_model.join("blobs").join(hash), &temporary)
            .and_then(|()| fs::rename(&temporary, &link))
            // Without links, as on Windows by default, Python too keeps the file itself there.
            .or_else(|_| fs::rename(self.blobs().join(hash), &link))
            .map_err(|cause| unwritable(&link, cause))
    }

    pub fn record_absence(&self, commit: &str, name: &str) -> Result<()> {
        store(&self.absence(commit, name), "")
    }

    pub fn record_revision(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit { Ok(()) } else { store(&self.reference(revision), commit) }
    }

    /// All files of a commit, if they have been recorded.
    pub fn listing(&self, commit: &str) -> Option<BTreeMap<String, RemoteFile>> {
        serde_json::from_slice(&fs::read(self.listing_file(commit)).ok()?).ok()
    }

    pub fn record_listing(&self, commit: &str, files: &BTreeMap<String, RemoteFile>) -> Result<()> {
        store(&self.listing_file(commit), &serde_json::json!(files).to_string())
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        fs::read_to_string(self.reference(revision)).ok().filter(|commit| is_commit(commit))
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn listing_file(&self, commit: &str) -> PathBuf {
        self.folder.join("listings").join(format!("{commit}.json"))
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|cause| unwritable(path, cause))
}

pub fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::writing(path, format!("{cause}; HF_HUB_CACHE moves the cache elsewhere"))
        .with_source(cause)
}

/// Replaces a small file in one step, unless it has this content already.
fn store(path: &Path, content: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|stored| stored == content.as_bytes()) {
        return Ok(());
    }
    create_parent(path)?;
    let folder = path.parent().expect("cache files lie in folders");
    // The file is created here with the usual permissions, because `tempfile` would make it private
    // to this user.
    tempfile::Builder::new()
        .make_in(folder, |temporary| fs::File::create_new(temporary))
        .and_then(|mut temporary| {
            temporary.write_all(content.as_bytes())?;
            temporary.persist(path).map(drop).map_err(io::Error::from)
        })
        .map_err(|cause| unwritable(path, cause))
}
