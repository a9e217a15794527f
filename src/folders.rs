//! The cache, where Motley keeps what it can compute again.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::Result;

/// After this long, a process stops waiting for another to make the value, and makes its own.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);

/// The cache's folder: `MOTLEY_CACHE`, or `motley` in the user's cache folder. It may be missing or
/// read-only.
pub fn cache() -> PathBuf {
    match std::env::var_os("MOTLEY_CACHE").filter(|folder| !folder.is_empty()) {
        Some(folder) => folder.into(),
        None => dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("motley"),
    }
}

/// Returns the value that is stored in `folder` for `key`, if there is one and `is_valid` accepts
/// it. Otherwise it makes a new one, and stores that if it is valid. The key must hold everything
/// that the value depends on.
pub fn remembered<T: Serialize + DeserializeOwned>(
    folder: &Path,
    key: &str,
    is_valid: impl Fn(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let hash = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION")).chain_update(key).finalize();
    let file = folder.join(format!("{:.24}.json", format!("{hash:x}")));
    let stored = || {
        let text = std::fs::read(&file).ok()?;
        serde_json::from_slice(&text).ok().filter(&is_valid)
    };
    if let Some(value) = stored() {
        return Ok(value);
    }
    // Processes that timed the same thing at once would disturb each other, and disagree.
    let _lock = wait_for_lock(&file.with_extension("lock"));
    if let Some(value) = stored() {
        return Ok(value);
    }
    let value = make()?;
    if is_valid(&value) {
        // A cache that cannot be written only costs time at the next start.
        _ = store(&file, &serde_json::to_vec(&value).expect("plain data"));
    }
    Ok(value)
}

/// Writes `file` through a temporary file, because several jobs may read and write it at once.
pub fn store(file: &Path, content: &[u8]) -> io::Result<()> {
    let folder = file.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    temporary.write_all(content)?;
    Ok(temporary.persist(file).map(drop)?)
}

/// Waits for the lock on this file, which is held until the result is dropped. It gives up after
/// [`LOCK_TIMEOUT`], or at once where the file cannot be created or locked.
fn wait_for_lock(lock: &Path) -> Option<File> {
    std::fs::create_dir_all(lock.parent()?).ok()?;
    let file = File::create(lock).ok()?;
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < LOCK_TIMEOUT
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    Some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_is_invalid_when_made_is_used_once_and_not_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let ask = |is_valid: bool, made: u32| {
            remembered(folder.path(), "key", |_| is_valid, || Ok(made)).unwrap()
        };
        assert_eq!([ask(false, 1), ask(true, 2), ask(true, 3)], [1, 2, 2]);
    }
}
