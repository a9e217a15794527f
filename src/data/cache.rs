//! Where a store is kept, so that a large data set is tokenized only once.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::files::Source;
use super::ingest::Ingest;
use super::options::ReadOptions;
use super::store::{Medium, Store, sha256};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{LongTask, TaskProgress};
use crate::folders;

/// Raise this whenever the same files would give another store.
const FORMAT_VERSION: u32 = 4;
const PARTIAL_SUFFIX: &str = ".partial";
/// A partial store that has not grown for this long was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Cache {
    pub folder: PathBuf,
    /// Data sets of fewer bytes are tokenized into memory on every start.
    pub min_bytes: u64,
}

impl Cache {
    pub fn of_user() -> Self {
        // Less is tokenized in a second or two.
        Self { folder: folders::cache().join("data"), min_bytes: 4 << 20 }
    }

    /// One store for all the sources, so that a thousand shards hold one file open.
    pub fn store(&self, sources: &[Source], ingest: &Ingest) -> Result<Store> {
        if sources.iter().map(|source| source.bytes).sum::<u64>() < self.min_bytes {
            let mut bytes = Vec::new();
            ingest.write(sources, &mut bytes, &|_| {})?;
            return Store::open(Medium::Memory(bytes)).map_err(read_failed);
        }
        let key = key(sources, ingest)?;
        let path = self.folder.join(format!("{key}.tokens"));
        if let Ok(store) = File::open(&path).and_then(|file| Store::open(Medium::File(file))) {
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
        Store::open(Medium::File(file)).map_err(read_failed)
    }

    /// The store gets its name only when it is whole, so processes may race to make the same one.
    /// It is not synced: the checksum catches what a power cut leaves.
    fn write(&self, path: &Path, key: &str, sources: &[Source], ingest: &Ingest) -> Result<File> {
        let unwritable = |cause| Error::writing(&self.folder, cause);
        fs::create_dir_all(&self.folder).map_err(unwritable)?;
        self.remove_abandoned();
        let partial = tempfile::Builder::new().suffix(PARTIAL_SUFFIX).tempfile_in(&self.folder);
        let mut partial = partial.map_err(unwritable)?;
        write_with_progress(sources, ingest, &mut partial)?;
        // Otherwise these tokens would later be served for content that they were not made from.
        if self::key(sources, ingest)? != key {
            return Err(Error::input(
                "the data changed while it was being read; start again when it is fully written",
            ));
        }
        // Windows may refuse to replace a store that is in use. This one is as good without a name.
        Ok(partial.persist(path).unwrap_or_else(|refused| refused.file.into_file()))
    }

    fn remove_abandoned(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            let is_old =
                modified.is_ok_and(|at| at.elapsed().unwrap_or_default() > ABANDONED_AFTER);
            if is_old && entry.file_name().to_string_lossy().ends_with(PARTIAL_SUFFIX) {
                // It only wastes space if it stays.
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
    }
}

fn write_temporary(sources: &[Source], ingest: &Ingest) -> Result<File> {
    let mut file =
        tempfile::tempfile().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
    write_with_progress(sources, ingest, &mut file)?;
    Ok(file)
}

fn write_with_progress(sources: &[Source], ingest: &Ingest, out: &mut dyn Write) -> Result<()> {
    let bytes: u64 = sources.iter().map(|source| source.bytes).sum();
    let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
    let task = TaskProgress::start(LongTask::Tokenize, 0, mebibytes(bytes));
    ingest.write(sources, out, &|bytes_read| task.set_done(mebibytes(bytes_read)))
}

/// Names and times play no part: a copied file is found again, and an edited one never is.
fn key(sources: &[Source], ingest: &Ingest) -> Result<String> {
    let digest = |source: &Source| {
        File::open(source.path).and_then(sha256).map_err(|cause| Error::reading(source.path, cause))
    };
    let digests: Vec<_> = sources.par_iter().map(digest).collect();
    let tokenizer = ingest.tokenizer.fingerprint();
    // The length plays no part, and ids are checked against the vocabulary only while writing.
    let options = ReadOptions { seq_len: 0, grows_to: None, ..ingest.options.clone() };
    let mut key = Sha256::new_with_prefix(format!("{FORMAT_VERSION} {tokenizer} {options:?}"));
    for (source, digest) in sources.iter().zip(digests) {
        key.update(format!(" {:?} ", source.form));
        key.update(digest?);
    }
    Ok(format!("{:x}", key.finalize()))
}

pub fn read_failed(cause: io::Error) -> Error {
    Error::other(format!("cannot read the tokenized data back: {cause}; check the cache's disk"))
}
