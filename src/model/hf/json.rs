//! JSON settings files, with errors that name the file, the key and its value.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::files::refuse_lfs_pointer;
use crate::error::{Error, Result};

/// An object in a JSON file. Its getters take `null` as absent and refuse a value of another type.
pub struct JsonObject {
    path: PathBuf,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    fields: Map<String, Value>,
}

impl JsonObject {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        match serde_json::from_str(&text) {
            Ok(Value::Object(fields)) => {
                Ok(Self { path: path.to_owned(), prefix: String::new(), fields })
            }
            Ok(_) => Err(Error::reading(path, "it must hold one JSON object, in braces")),
            Err(_) if text.trim().is_empty() => Err(Error::reading(path, "it is empty")),
            Err(cause) => {
                let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
                let line = shortened(line.trim().to_owned());
                Err(Error::reading(path, format!("it is not valid JSON: {cause}: `{line}`")))
            }
        }
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn integer(&self, key: &str) -> Result<Option<i64>> {
        self.typed(key, "an integer, in plain digits", Value::as_i64)
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// A number that is above zero and finite, also as an f32.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number in the range of f32", |value| {
            value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
        })
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Vec<&str>> {
        let texts = self.typed(key, "a list of strings", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        });
        texts.map(Option::unwrap_or_default)
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.typed(key, "an object", Value::as_object)?.map(|fields| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            fields: fields.clone(),
        }))
    }

    /// The value of `key` if `convert` takes it; `kind` says in words what it takes.
    pub fn typed<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let refusal = || self.invalid(key, format!("must be {kind}"));
        self.get(key).map(|value| convert(value).ok_or_else(refusal)).transpose()
    }

    /// An error that reads "FILE: KEY is VALUE, but `problem`".
    pub fn invalid(&self, key: &str, problem: impl Display) -> Error {
        let value = shortened(self.fields.get(key).map_or("missing".into(), Value::to_string));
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

pub fn read_text(path: &Path) -> Result<String> {
    let text = crate::text_file::read(path)?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_refused, folder_with};
    use super::*;

    fn read(bytes: &[u8]) -> Result<JsonObject> {
        let folder = folder_with(&[]);
        let path = folder.path().join("settings.json");
        std::fs::write(&path, bytes).unwrap();
        JsonObject::read(&path)
    }

    #[test]
    fn every_encoding_that_editors_write_gives_the_same_value() {
        let text = "\u{feff}{\r\n\"name\": \"é\"\r\n}\r\n";
        for bytes in [
            text.as_bytes().to_vec(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(read(&bytes).unwrap().text("name"), Ok(Some("é")));
        }
    }

    #[test]
    fn a_broken_file_is_refused_with_the_cause() {
        assert_refused(read(b"{\n\"a\": 1,\n}"), "trailing comma at line 3");
        assert_refused(read(b""), "it is empty");
        assert_refused(read(b"{\n  // a note\n}"), "line 2 column 3: `// a note`");
        assert_refused(read(b"[{}]"), "one JSON object");
        assert_refused(read(b"{\"a\": \"\xe9\"}"), "save it as UTF-8");
        assert_refused(read(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
    }

    #[test]
    fn a_wrong_type_is_named_with_its_place_and_value() {
        let outer = read(br#"{"outer": {"size": "8", "unset": null}}"#).unwrap();
        let inner = outer.object("outer").unwrap().unwrap();
        let message = r#"settings.json: outer.size is "8", but must be an integer"#;
        assert_refused(inner.integer("size"), message);
        assert_eq!(inner.integer("unset"), Ok(None));
    }
}
