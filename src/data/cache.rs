//! Keeps token stores on disk, so that a large data set is tokenized only once.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::files::DataFile;
use super::ingest::Ingest;
use super::options::ReadOptions;
use super::store::{TokenStore, sha256};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{LongTask, TaskProgress};
use crate::folders;

/// Raise this whenever the same files would give another store.
const FORMAT_VERSION: u32 = 5;
const PARTIAL_SUFFIX: &str = ".partial";
/// A partial store that has not grown for this long was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

pub struct TokenCache {
    pub folder: PathBuf,
    /// Data sets of fewer bytes, once unpacked, are tokenized into memory on every start.
    pub min_bytes: u64,
}

impl TokenCache {
    pub fn of_user() -> Self {
        // A smaller data set is tokenized in a second or two.
        Self { folder: folders::cache().join("data"), min_bytes: 4 << 20 }
    }

    /// Returns the store of these files, and tokenizes them first unless it is cached. All files
    /// share one store, so that a thousand shards need only one open file.
    pub fn store(&self, sources: &[DataFile], ingest: &Ingest) -> Result<TokenStore> {
        if self.is_small(sources)? {
            let mut bytes = Vec::new();
            ingest.write(sources, &mut bytes, &|_| {})?;
            return TokenStore::open(bytes).map_err(read_failed);
        }
        let key = key(sources, ingest)?;
        let path = self.folder.join(format!("{key}.tokens"));
        if let Ok(store) = File::open(&path).and_then(TokenStore::open) {
            return Ok(store);
        }
        let file = match self.write(&path, &key, sources, ingest) {
            Err(error) if matches!(error.kind(), ErrorKind::Other | ErrorKind::DiskFull) => {
                write_temporary(sources, ingest).map_err(|error| match error.kind() {
                    ErrorKind::Other | ErrorKind::DiskFull => self.nowhere_to_write(&error),
                    _ => error,
                })
            }
            written => written,
        }?;
        TokenStore::open(file).map_err(read_failed)
    }

    fn is_small(&self, sources: &[DataFile]) -> Result<bool> {
        let mut room = self.min_bytes;
        for source in sources {
            room -= source.content_bytes(room)?;
        }
        Ok(room > 0)
    }

    /// The store gets its name only when it is whole, so processes may race to make the same one.
    /// It is not synced: the checksum catches what a power cut leaves.
    fn write(&self, path: &Path, key: &str, sources: &[DataFile], ingest: &Ingest) -> Result<File> {
        let unwritable = |cause| Error::writing(&self.folder, cause);
        fs::create_dir_all(&self.folder).map_err(unwritable)?;
        self.remove_abandoned();
        let partial = tempfile::Builder::new().suffix(PARTIAL_SUFFIX).tempfile_in(&self.folder);
        let mut partial = partial.map_err(unwritable)?;
        write_with_progress(sources, ingest, &mut partial)?;
        // If a file changed meanwhile, the tokens would be cached under the key of content that
        // they were not made from.
        if self::key(sources, ingest)? != key {
            return Err(Error::input(
                "the data changed while it was being read; start again when it is fully written",
            ));
        }
        // Windows may refuse to replace a store that another process has open. The new store can
        // still be read through its handle.
        Ok(partial.persist(path).unwrap_or_else(|refused| refused.file.into_file()))
    }

    fn remove_abandoned(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            let is_old =
                modified.is_ok_and(|at| at.elapsed().unwrap_or_default() > ABANDONED_AFTER);
            if is_old && entry.file_name().to_string_lossy().ends_with(PARTIAL_SUFFIX) {
                // A file that cannot be removed only wastes space.
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn nowhere_to_write(&self, cause: &Error) -> Error {
        Error::other(format!(
            "{cause}; neither {} nor the temporary folder takes it, so set MOTLEY_CACHE to a \
             writable folder with room",
            self.folder.display()
        ))
        .with_source(cause.clone())
    }
}

fn write_temporary(sources: &[DataFile], ingest: &Ingest) -> Result<File> {
    let mut file =
        tempfile::tempfile().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
    write_with_progress(sources, ingest, &mut file)?;
    Ok(file)
}

fn write_with_progress(sources: &[DataFile], ingest: &Ingest, out: &mut dyn Write) -> Result<()> {
    let bytes: u64 = sources.iter().map(|source| source.bytes).sum();
    let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
    let task = TaskProgress::start(LongTask::Tokenize, 0, mebibytes(bytes));
    ingest.write(sources, out, &|bytes_read| task.set_done(mebibytes(bytes_read)))
}

/// Hashes all that decides the store's content. File names and times are left out, so a copied file
/// is found again and an edited one never is.
fn key(sources: &[DataFile], ingest: &Ingest) -> Result<String> {
    let digest = |source: &DataFile| {
        File::open(source.path).and_then(sha256).map_err(|cause| Error::reading(source.path, cause))
    };
    let digests: Vec<_> = sources.par_iter().map(digest).collect();
    let tokenizer = ingest.tokenizer.fingerprint();
    // A store serves any sequence length. The vocabulary size is part of the key, because ids are
    // checked against it only while the store is written.
    let options = ReadOptions { seq_len: 0, grows_to: None, ..ingest.options.clone() };
    let mut key = Sha256::new_with_prefix(format!("{FORMAT_VERSION} {tokenizer} {options:?}"));
    for (source, digest) in sources.iter().zip(digests) {
        key.update(format!(" {:?} ", source.format));
        key.update(digest?);
    }
    Ok(format!("{:x}", key.finalize()))
}

pub fn read_failed(cause: io::Error) -> Error {
    Error::other(format!("cannot read the tokenized data back: {cause}; check the cache's disk"))
        .with_source(cause)
}
