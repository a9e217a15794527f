//! What a name in the list of data has been found to hold.

use std::path::{Path, PathBuf};

/// The files that one name stands for.
#[derive(Debug)]
pub struct Source {
    /// As the user wrote it.
    pub name: String,
    pub files: Vec<PathBuf>,
    /// Each file's path within its folder or its data set, which stays the same when that is moved.
    pub file_names: Vec<String>,
    /// What was taken and what was left out, in words. A single file needs none.
    pub description: Option<String>,
}

impl Source {
    pub fn of_file(file: &Path) -> Self {
        Self {
            name: file.to_string_lossy().into(),
            files: vec![file.into()],
            file_names: vec![file.file_name().unwrap_or_default().to_string_lossy().into()],
            description: None,
        }
    }

    pub(super) fn is_single_file(&self) -> bool {
        self.description.is_none()
    }
}

pub fn files_of(sources: &[Source]) -> Vec<PathBuf> {
    sources.iter().flat_map(|source| &source.files).cloned().collect()
}
