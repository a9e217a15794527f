//! Where a model's small files are read from: its config, tokenizer and templates.

use std::collections::BTreeMap;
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
        Self { place: folder.as_ref().into(), converted: None }
    }
}

impl From<&Self> for ModelFolder {
    fn from(folder: &Self) -> Self {
        folder.clone()
    }
}

impl ModelFolder {
    pub fn converted(source: &Path, files: ConvertedFiles) -> Self {
        Self { place: source.into(), converted: Some(Arc::new(files)) }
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
        if let Some(files) = &self.converted {
            let names = files.texts.keys();
            return names.filter(|name| name.starts_with(NAMED_TEMPLATES)).cloned().collect();
        }
        let names = names_in(&self.path(NAMED_TEMPLATES)).unwrap_or_default().into_iter();
        let names = names.filter(|name| is_named_template(name));
        names.map(|name| format!("{NAMED_TEMPLATES}/{name}")).collect()
    }

    pub fn text(&self, name: &str) -> Result<String> {
        let Some(files) = &self.converted else { return text_file::read(&self.path(name)) };
        let missing = || Error::reading(&self.place, format!("it has no {name}"));
        files.texts.get(name).cloned().ok_or_else(missing)
    }

    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        if self.converted.is_some() {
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
        let exists = if self.converted.is_some() { self.holds(name) } else { path.exists() };
        if exists { self.json(name) } else { JsonFile::from_text(&path, "{}") }
    }
}
