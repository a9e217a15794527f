//! Where Motley keeps what it can make again.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::Result;

/// `MOTLEY_CACHE`, or `motley` in the user's cache folder. It may be missing or read-only.
pub fn cache() -> PathBuf {
    match std::env::var_os("MOTLEY_CACHE").filter(|folder| !folder.is_empty()) {
        Some(folder) => folder.into(),
        None => dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("motley"),
    }
}

/// The value stored in `folder` for `key` if there is a sound one, or else a new one, now stored.
/// The key must hold everything that the value depends on.
pub fn remembered<T: Serialize + DeserializeOwned>(
    folder: &Path,
    key: &str,
    is_sound: impl FnOnce(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let hash = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION")).chain_update(key).finalize();
    let file = folder.join(format!("{:.24}.json", format!("{hash:x}")));
    let stored = std::fs::read(&file).ok().and_then(|text| serde_json::from_slice(&text).ok());
    if let Some(value) = stored.filter(is_sound) {
        return Ok(value);
    }
    let value = make()?;
    // Through a temporary file, because several jobs may start at once.
    let store = || -> std::io::Result<()> {
        std::fs::create_dir_all(folder)?;
        let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
        temporary.write_all(&serde_json::to_vec(&value)?)?;
        temporary.persist(&file)?;
        Ok(())
    };
    // A cache that cannot be written only costs time at the next start.
    _ = store();
    Ok(value)
}
