//! Where Motley keeps what it can make again.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::Result;

/// After this long, a process stops waiting for another to make the value, and makes its own.
const LONGEST_TURN: Duration = Duration::from_secs(120);

/// `MOTLEY_CACHE`, or `motley` in the user's cache folder. It may be missing or read-only.
pub fn cache() -> PathBuf {
    match std::env::var_os("MOTLEY_CACHE").filter(|folder| !folder.is_empty()) {
        Some(folder) => folder.into(),
        None => dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("motley"),
    }
}

/// The value stored in `folder` for `key` if there is a sound one, or else a new one, which is stored
/// if it is sound. The key must hold everything that the value depends on.
pub fn remembered<T: Serialize + DeserializeOwned>(
    folder: &Path,
    key: &str,
    is_sound: impl Fn(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let hash = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION")).chain_update(key).finalize();
    let file = folder.join(format!("{:.24}.json", format!("{hash:x}")));
    let stored = || {
        let text = std::fs::read(&file).ok()?;
        serde_json::from_slice(&text).ok().filter(&is_sound)
    };
    if let Some(value) = stored() {
        return Ok(value);
    }
    // Processes that timed the same thing at once would disturb each other, and disagree.
    let _turn = take_turn(&file.with_extension("lock"));
    if let Some(value) = stored() {
        return Ok(value);
    }
    let value = make()?;
    if is_sound(&value) {
        // A cache that cannot be written only costs time at the next start.
        _ = store(&file, &serde_json::to_vec(&value).expect("plain data"));
    }
    Ok(value)
}

/// Through a temporary file, because several jobs may read and write at once.
pub fn store(file: &Path, content: &[u8]) -> io::Result<()> {
    let folder = file.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    temporary.write_all(content)?;
    Ok(temporary.persist(file).map(drop)?)
}

fn take_turn(lock: &Path) -> Option<File> {
    std::fs::create_dir_all(lock.parent()?).ok()?;
    let (file, start) = (File::create(lock).ok()?, Instant::now());
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < LONGEST_TURN
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    Some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_is_unsound_when_made_is_used_once_and_not_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let ask = |is_sound: bool, made: u32| {
            remembered(folder.path(), "key", |_| is_sound, || Ok(made)).unwrap()
        };
        assert_eq!([ask(false, 1), ask(true, 2), ask(true, 3)], [1, 2, 2]);
    }
}
