//! Pretrained weights that another host has sent, kept by their hash for the next job.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::folders;

pub(super) type Hash = [u8; 32];

pub(super) fn hash_of(bytes: &[u8]) -> Hash {
    Sha256::digest(bytes).into()
}

/// Nothing that goes wrong with it matters: the weights are then sent again.
pub struct WeightCache {
    folder: PathBuf,
    most_bytes: u64,
    found_bytes: AtomicU64,
}

impl WeightCache {
    pub fn new(folder: PathBuf, most_bytes: u64) -> Self {
        Self { folder, most_bytes, found_bytes: 0.into() }
    }

    /// What it has spared the network.
    pub fn found_bytes(&self) -> u64 {
        self.found_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn read(&self, hash: &Hash) -> Option<Bytes> {
        let path = self.path(hash);
        let bytes = fs::read(&path).ok().filter(|bytes| hash_of(bytes) == *hash)?;
        let touched = File::options().append(true).open(path);
        _ = touched.and_then(|file| file.set_modified(SystemTime::now()));
        self.found_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Some(bytes.into())
    }

    pub(super) fn write(&self, hash: &Hash, bytes: &[u8]) {
        if let Some(room) = self.most_bytes.checked_sub(bytes.len() as u64) {
            self.shrink_to(room);
            _ = folders::store(&self.path(hash), bytes);
        }
    }

    /// Removes what was used longest ago.
    fn shrink_to(&self, most_bytes: u64) {
        let about = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            Some((file.modified().ok()?, file.len(), entry.path()))
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let (mut files, mut kept_bytes) = (entries.filter_map(about).collect::<Vec<_>>(), 0);
        files.sort_unstable();
        for (_, bytes, path) in files.into_iter().rev() {
            kept_bytes += bytes;
            if kept_bytes > most_bytes {
                _ = fs::remove_file(path);
            }
        }
    }

    fn path(&self, hash: &Hash) -> PathBuf {
        self.folder.join(hash.map(|byte| format!("{byte:02x}")).concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_a_miss_and_what_was_used_longest_ago_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let cache = WeightCache::new(folder.path().join("weights"), 25);
        let [a, b, c, large] = [10, 11, 12, 26].map(|bytes| vec![1; bytes]);
        let write = |bytes: &[u8]| cache.write(&hash_of(bytes), bytes);
        let has = |bytes: &[u8]| cache.read(&hash_of(bytes)).is_some_and(|found| found == bytes);
        for bytes in [&a, &b] {
            write(bytes);
            let file = File::options().append(true).open(cache.path(&hash_of(bytes))).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert!(has(&a));
        write(&c);
        write(&large);
        assert_eq!([&a, &b, &c, &large].map(|bytes| has(bytes)), [true, false, true, false]);

        fs::write(cache.path(&hash_of(&a)), [2; 10]).unwrap();
        assert_eq!(cache.read(&hash_of(&a)), None);
    }
}
