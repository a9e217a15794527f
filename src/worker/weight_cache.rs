//! Pretrained weights that another host has sent, kept by their hash for the next job.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::folders;
use crate::threads::lock;

pub(super) type ContentHash = [u8; 32];

pub(super) fn hash_of(bytes: &[u8]) -> ContentHash {
    Sha256::digest(bytes).into()
}

/// A folder of limited size. Failures to read or write it are ignored, because a miss only means that
/// the coordinator sends the weights again.
pub struct WeightCache {
    folder: PathBuf,
    max_bytes: u64,
    found_bytes: AtomicU64,
    /// What can still be written before the folder must be looked at again. A model comes in
    /// thousands of files, so listing them for each would take minutes.
    known_room: Mutex<u64>,
}

struct CachedFile {
    path: PathBuf,
    bytes: u64,
    last_used: SystemTime,
}

impl WeightCache {
    pub fn new(folder: PathBuf, max_bytes: u64) -> Self {
        Self { folder, max_bytes, found_bytes: 0.into(), known_room: Mutex::new(0) }
    }

    /// How many bytes were found in the cache, and so did not cross the network.
    pub fn found_bytes(&self) -> u64 {
        self.found_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn read(&self, hash: &ContentHash) -> Option<Bytes> {
        let path = self.path(hash);
        let bytes = fs::read(&path).ok().filter(|bytes| hash_of(bytes) == *hash)?;
        // The time of modification serves as the time of last use.
        let touched = File::options().append(true).open(path);
        _ = touched.and_then(|file| file.set_modified(SystemTime::now()));
        self.found_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Some(bytes.into())
    }

    pub(super) fn write(&self, hash: &ContentHash, bytes: &[u8]) {
        let size = bytes.len() as u64;
        let Some(most_others) = self.max_bytes.checked_sub(size) else { return };
        let mut room = lock(&self.known_room);
        if *room < size {
            // Making a little more room than is needed spares the next writes a look.
            let kept = self.shrink_to(most_others.saturating_sub(self.max_bytes / 64));
            *room = self.max_bytes - kept;
        }
        *room -= size;
        _ = folders::store(&self.path(hash), bytes);
    }

    /// Removes the least recently used files until the rest fit in `max_bytes`. Returns their size.
    fn shrink_to(&self, max_bytes: u64) -> u64 {
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            let last_used = metadata.modified().ok()?;
            Some(CachedFile { path: entry.path(), bytes: metadata.len(), last_used })
        };
        let Ok(entries) = fs::read_dir(&self.folder) else { return 0 };
        let mut files: Vec<_> = entries.flatten().filter_map(describe).collect();
        files.sort_unstable_by_key(|file| Reverse((file.last_used, file.bytes)));
        let mut total_bytes = 0;
        let mut kept_bytes = 0;
        for file in files {
            total_bytes += file.bytes;
            if total_bytes > max_bytes {
                _ = fs::remove_file(file.path);
            } else {
                kept_bytes = total_bytes;
            }
        }
        kept_bytes
    }

    fn path(&self, hash: &ContentHash) -> PathBuf {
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
