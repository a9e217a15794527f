//! A model's JSON files, read into derived structs, with errors that name the file and the key.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::lfs::refuse_lfs_pointer;
use crate::error::{Error, Result};
use crate::type_errors::in_plain_words;

/// A file that holds one JSON object.
#[derive(Clone)]
pub struct JsonFile {
    path: PathBuf,
    /// What precedes its keys in messages, if it is a [section](Self::section) of the file.
    prefix: String,
    pub fields: Map<String, Value>,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_text(path, &crate::text_file::read(path)?)
    }

    /// `path` is for messages.
    pub fn from_text(path: &Path, text: &str) -> Result<Self> {
        refuse_lfs_pointer(path, text.as_bytes())?;
        match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => {
                Ok(Self { path: path.to_owned(), prefix: String::new(), fields })
            }
            Ok(_) => Err(Error::reading(path, "it must hold one JSON object, in braces")),
            Err(_) if text.trim().is_empty() => Err(Error::reading(path, "it is empty")),
            Err(cause) => {
                let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
                let line = shortened(line.trim().to_owned());
                let fault = format!("it is not valid JSON: {cause}: `{line}`");
                Err(Error::reading(path, fault).with_source(cause))
            }
        }
    }

    /// Deserialises the keys that `T` has. Several structs may each take their keys from one file.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.fields).map_err(|cause| {
            // A missing key is a fault of the whole object, whose path is empty.
            let is_of_key = cause.path().iter().next().is_some();
            let key = if is_of_key { format!("{}: ", cause.path()) } else { String::new() };
            self.unreadable(&key, cause.into_inner())
        })
    }

    /// The value of one key. None if it is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde::Deserialize::deserialize(self.fields.get(key).unwrap_or(&Value::Null))
            .map_err(|cause| self.unreadable(&format!("{key}: "), cause))
    }

    /// `label` stands before the fault.
    fn unreadable(&self, label: &str, cause: serde_json::Error) -> Error {
        let fault = in_plain_words(&cause.to_string());
        self.refusal(format!("{}{label}{fault}", self.prefix)).with_source(cause)
    }

    /// The object that `key` holds, which is empty if the key is missing or null.
    pub fn section(&self, key: &str) -> Result<Self> {
        let fields = self.get(key)?.unwrap_or_default();
        Ok(Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), fields })
    }

    /// Adds those of `defaults` whose keys it lacks.
    pub fn fill_in(&mut self, defaults: impl IntoIterator<Item = (impl Into<String>, Value)>) {
        for (key, value) in defaults {
            self.fields.entry(key).or_insert(value);
        }
    }

    /// An error that reads "FILE: KEY is VALUE, but `problem`".
    pub fn invalid(&self, key: &str, problem: impl Display) -> Error {
        self.invalid_value(key, self.fields.get(key), problem)
    }

    /// Like [`invalid`](Self::invalid), for a key of the object that `section` holds.
    pub fn invalid_in(&self, section: &str, key: &str, problem: impl Display) -> Error {
        let value = self.fields.get(section).and_then(|section| section.get(key));
        self.invalid_value(&format!("{section}.{key}"), value, problem)
    }

    fn invalid_value(&self, key: &str, value: Option<&Value>, problem: impl Display) -> Error {
        let value = shortened(value.map_or("missing".into(), Value::to_string));
        self.refusal(format!("{}{key} is {value}, but {problem}", self.prefix))
    }

    /// An error about the file as a whole.
    pub fn refusal(&self, problem: impl Into<String>) -> Error {
        Error::input(problem).within(self.path.display())
    }
}

fn shortened(mut quote: String) -> String {
    const LONGEST: usize = 80;
    if let Some((cut, _)) = quote.char_indices().nth(LONGEST) {
        quote.replace_range(cut.., "...");
    }
    quote
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_refused, folder_with};
    use super::*;

    fn read(bytes: &[u8]) -> Result<JsonFile> {
        let folder = folder_with(&[]);
        let path = folder.path().join("settings.json");
        std::fs::write(&path, bytes).unwrap();
        JsonFile::read(&path)
    }

    #[test]
    fn every_encoding_that_editors_write_gives_the_same_value() {
        let text = "\u{feff}{\r\n\"name\": \"é\"\r\n}\r\n";
        for bytes in [
            text.as_bytes().to_vec(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(read(&bytes).unwrap().fields["name"], "é");
        }
    }

    #[test]
    fn a_broken_file_is_refused_with_the_cause_and_the_message_says_why() {
        assert_refused(read(b"{\n\"a\": 1,\n}"), "trailing comma at line 3");
        assert_refused(read(b""), "it is empty");
        assert_refused(read(b"{\n  // a note\n}"), "line 2 column 3: `// a note`");
        assert_refused(read(b"[{}]"), "one JSON object");
        assert_refused(read(b"{\"a\": \"\xe9\"}"), "save it as UTF-8");
        assert_refused(read(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
    }

    #[test]
    fn a_wrong_type_is_named_with_its_place_and_value() {
        #[derive(serde::Deserialize)]
        struct Outer {
            outer: Inner,
        }
        #[derive(serde::Deserialize)]
        struct Inner {
            size: Option<i64>,
        }
        let size = |json: &[u8]| read(json)?.parse().map(|keys: Outer| keys.outer.size);
        let message = r#"settings.json: outer.size: expected a whole number, not the text "8""#;
        assert_refused(size(br#"{"outer": {"size": "8"}}"#), message);
        assert_eq!(size(br#"{"outer": {"size": null}}"#), Ok(None));
    }
}
