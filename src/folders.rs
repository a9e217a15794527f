//! Where Motley keeps what it can make again.

use std::path::PathBuf;

/// `MOTLEY_CACHE`, or `motley` in the user's cache folder. It may be missing or read-only.
pub fn cache() -> PathBuf {
    match std::env::var_os("MOTLEY_CACHE").filter(|folder| !folder.is_empty()) {
        Some(folder) => folder.into(),
        None => dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("motley"),
    }
}
