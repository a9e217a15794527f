//! Linux's `/dev`, `/proc` and `/sys`. On other systems their files are simply not there.

use std::fs;
use std::path::{Path, PathBuf};

/// The root of the file system, or a made-up one in tests.
pub struct SystemFiles(PathBuf);

impl SystemFiles {
    pub fn own() -> Self {
        Self(crate::faults::system_root().unwrap_or_else(|| "/".into()))
    }

    /// Where the file with this absolute name is.
    pub(super) fn locate(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name.as_ref().strip_prefix("/").unwrap_or(name.as_ref()))
    }

    /// The text of a file, without the white space around it.
    pub fn read(&self, name: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.locate(name)).ok()?.trim().to_owned())
    }

    /// The names in a folder, sorted.
    pub(super) fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.locate(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort_unstable();
        names
    }

    /// A made-up system with these files and texts. It lasts until the returned folder is dropped.
    #[cfg(test)]
    pub fn made_up(files: &[(&str, &str)]) -> (Self, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let system = Self(folder.path().into());
        for (name, text) in files {
            fs::create_dir_all(system.locate(name).parent().unwrap()).unwrap();
            fs::write(system.locate(name), format!("{text}\n")).unwrap();
        }
        (system, folder)
    }
}
