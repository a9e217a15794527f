//! Where a model's small files are read from: its config, tokenizer and templates.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::{is_named_template, names_in};
use super::json_file::JsonFile;
use super::names::NAMED_TEMPLATES;
use crate::error::{Error, Result};
use crate::text_file;

/// A Hugging Face folder: one on the disk, or the one that a GGUF file's header stands for.
#[derive(Clone, Default)]
pub struct ModelFolder {
    /// The folder, or the GGUF file.
    place: PathBuf,
    converted: Option<Arc<ConvertedFiles>>,
    /// Texts that stand in for its own files. None hides a file.
    changes: Arc<BTreeMap<String, Option<String>>>,
}

/// The files of a folder that exists only in memory.
pub struct ConvertedFiles {
    /// Each file's text, by its path within the folder.
    pub texts: BTreeMap<String, String>,
    /// Why there is no tokenizer among them, if there is none.
    pub tokenizer_fault: Option<Error>,
}

impl<P: AsRef<Path> + ?Sized> From<&P> for ModelFolder {
    fn from(folder: &P) -> Self {
        Self { place: folder.as_ref().into(), ..Self::default() }
    }
}

impl From<&Self> for ModelFolder {
    fn from(folder: &Self) -> Self {
        folder.clone()
    }
}

impl ModelFolder {
    pub fn converted(source: &Path, files: ConvertedFiles) -> Self {
        Self { place: source.into(), converted: Some(Arc::new(files)), ..Self::default() }
    }

    /// The same folder with other texts for some files, and without those whose text is None. Nothing
    /// on the disk changes.
    pub fn with_changes(&self, changes: BTreeMap<String, Option<String>>) -> Self {
        let mut changed = self.clone();
        Arc::make_mut(&mut changed.changes).extend(changes);
        changed
    }

    pub fn place(&self) -> &Path {
        &self.place
    }

    /// The file on the disk that holds what `name` says.
    pub fn path(&self, name: &str) -> PathBuf {
        if self.converted.is_some() { self.place.clone() } else { self.place.join(name) }
    }

    /// Refuses a folder that cannot be listed, which would otherwise seem to be empty.
    pub fn check_readable(&self) -> Result<()> {
        if self.converted.is_some() { Ok(()) } else { names_in(&self.place).map(drop) }
    }

    /// A link whose target is gone, as an interrupted download leaves it, counts as present.
    pub fn holds(&self, name: &str) -> bool {
        if let Some(change) = self.changes.get(name) {
            return change.is_some();
        }
        match &self.converted {
            Some(files) => files.texts.contains_key(name),
            None => self.path(name).symlink_metadata().is_ok(),
        }
    }

    pub fn tokenizer_fault(&self) -> Option<&Error> {
        self.converted.as_ref()?.tokenizer_fault.as_ref()
    }

    /// The paths of its further chat templates.
    pub fn named_templates(&self) -> Vec<String> {
        let mut names: BTreeSet<_> = match &self.converted {
            Some(files) => files.texts.keys().cloned().collect(),
            None => {
                let names = names_in(&self.path(NAMED_TEMPLATES)).unwrap_or_default().into_iter();
                let names = names.filter(|name| is_named_template(name));
                names.map(|name| format!("{NAMED_TEMPLATES}/{name}")).collect()
            }
        };
        names.extend(self.changes.keys().cloned());
        names
            .into_iter()
            .filter(|name| name.starts_with(NAMED_TEMPLATES) && self.holds(name))
            .collect()
    }

    pub fn text(&self, name: &str) -> Result<String> {
        let text = match (self.changes.get(name), &self.converted) {
            (Some(change), _) => change.as_ref(),
            (None, Some(files)) => files.texts.get(name),
            (None, None) => return text_file::read(&self.path(name)),
        };
        text.cloned().ok_or_else(|| Error::reading(&self.place, format!("it has no {name}")))
    }

    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        if self.is_in_memory(name) {
            return self.text(name).map(String::into_bytes);
        }
        fs::read(self.path(name)).map_err(|cause| Error::reading(&self.path(name), cause))
    }

    pub fn json(&self, name: &str) -> Result<JsonFile> {
        JsonFile::from_text(&self.path(name), &self.text(name)?)
    }

    /// Reads an optional file. If it does not exist, the result has no fields.
    pub fn json_or_empty(&self, name: &str) -> Result<JsonFile> {
        let path = self.path(name);
        let exists = if self.is_in_memory(name) { self.holds(name) } else { path.exists() };
        if exists { self.json(name) } else { JsonFile::from_text(&path, "{}") }
    }

    fn is_in_memory(&self, name: &str) -> bool {
        self.converted.is_some() || self.changes.contains_key(name)
    }
}
