//! The fields of one row, by the names that data sets use.

use std::cell::Cell;
use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::columns::{Columns, is_named};
use super::files::reason;
use crate::error::{Error, Result};

/// A row's fields in order, repeats included. A value is parsed only when it is asked for, and the
/// row remembers which fields were asked for.
pub struct Fields<'a> {
    fields: Vec<Field<'a>>,
    /// The names of the fields that the user left out.
    pub ignored: Vec<String>,
}

struct Field<'a> {
    name: String,
    /// The file's own name for it, if the user gave it another.
    renamed_from: Option<String>,
    json: &'a str,
    was_read: Cell<bool>,
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str, columns: &Columns) -> Result<Self> {
        let Entries(entries) = serde_json::from_str(json).map_err(|cause| {
            Error::input(format!("{}; mend or remove this row", reason(&cause)))
        })?;
        let keys: Vec<_> = entries.iter().map(|(key, _)| key.as_str()).collect();
        let mut all = Self { fields: Vec::new(), ignored: Vec::new() };
        for (key, json) in &entries {
            match columns.in_row(key, &keys) {
                Some(name) => {
                    let renamed_from = columns.renames(key).then(|| key.clone());
                    let was_read = false.into();
                    all.fields.push(Field { name: name.into(), renamed_from, json, was_read });
                }
                None => all.ignored.push(key.clone()),
            }
        }
        Ok(all)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.name.as_str())
    }

    /// The name and the JSON of each field that has a value which nobody has asked for.
    pub fn unread(&self) -> impl Iterator<Item = (&str, &'a str)> {
        let unread = self.fields.iter().filter(|field| !field.was_read.get());
        unread.filter(|field| field.json != "null").map(|field| (field.name.as_str(), field.json))
    }

    /// The file's names for the fields that the user has renamed.
    pub fn renamed(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().filter_map(|field| field.renamed_from.as_deref())
    }

    /// Whether the user has asked for some field to be read as `name`.
    pub fn is_asked_for(&self, name: &str) -> bool {
        self.named(name).any(|field| field.renamed_from.is_some())
    }

    /// What the file calls the field that is read as `name`.
    pub fn name_in_file<'s>(&'s self, name: &'s str) -> &'s str {
        let field = self.named(name).next();
        field.map_or(name, |field| field.renamed_from.as_ref().unwrap_or(&field.name))
    }

    /// Whether the field is there, even as null.
    pub fn mentions(&self, name: &str) -> bool {
        self.names().any(|key| is_named(key, name))
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Field<'a>> {
        self.fields.iter().filter(move |field| is_named(&field.name, name))
    }

    /// The JSON of each field with this name. A null counts as absent.
    fn matching(&self, name: &str) -> impl Iterator<Item = &'a str> {
        self.named(name).map(|field| field.json).filter(|&json| json != "null")
    }

    pub fn has(&self, name: &str) -> bool {
        self.matching(name).next().is_some()
    }

    /// The field's JSON, without marking the field as read.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.matching(name).next()
    }

    pub fn mark_as_read(&self, name: &str) {
        self.named(name).for_each(|field| field.was_read.set(true));
    }

    /// The field's string, without marking the field as read.
    pub fn peek_text(&self, name: &str) -> Option<String> {
        self.matching(name).find_map(|json| serde_json::from_str(json).ok())
    }

    /// Whether the field holds a list or an object, rather than text.
    pub fn has_list(&self, name: &str) -> bool {
        self.matching(name).any(|json| json.starts_with(['[', '{']))
    }

    pub fn has_object(&self, name: &str) -> bool {
        self.matching(name).any(|json| json.starts_with('{'))
    }

    /// Whether the field holds a list, or text that spells messages in JSON or in Python.
    pub fn has_messages(&self, name: &str) -> bool {
        let opens_messages = |json: &str| {
            let start = json.chars().filter(|c| !r#"\"' "#.contains(*c)).take(10);
            let start = start.collect::<String>().to_lowercase();
            ["[{role:", "[{content:"].iter().any(|opening| start.starts_with(opening))
        };
        self.has_list(name) || self.matching(name).any(opens_messages)
    }

    /// The field's JSON, which marks the field as read. Two different values under one name are an
    /// error.
    pub fn get(&self, name: &str) -> Result<Option<&'a str>> {
        self.mark_as_read(name);
        let mut values = self.matching(name);
        let first = values.next();
        if values.any(|other| Some(other) != first) {
            return Err(Error::input(format!("this row has `{name}` twice; remove one of them")));
        }
        Ok(first)
    }

    /// Reads a field as text. A number counts as text, because spreadsheets and pandas turn the
    /// answer "42" into one.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let text = |json: &str| match json.as_bytes()[0] {
            b'-' | b'0'..=b'9' => Ok(json.into()),
            _ => serde_json::from_str(json),
        };
        self.get(name)?.map(text).transpose().map_err(|cause| {
            Error::input(format!("`{name}` must be one string ({:.80})", reason(&cause)))
        })
    }

    /// Reads a list or an object. It may be given as a string of JSON, which is all that a table's
    /// cell can hold. `of` describes the expected value, for the error.
    pub fn list<T: DeserializeOwned>(&self, name: &str, of: &str) -> Result<Option<T>> {
        let Some(json) = self.get(name)? else { return Ok(None) };
        let (list, advice) = match serde_json::from_str::<String>(json) {
            Ok(text) if text.trim().is_empty() => return Ok(None),
            Ok(text) => (serde_json::from_str(&text), "; write it with Python's `json.dumps`"),
            Err(_) => (serde_json::from_str(json), ""),
        };
        list.map_err(|cause| {
            let reason = reason(&cause).replace("f64", "a number");
            Error::input(format!("`{name}` must be a {of} ({reason:.80}){advice}"))
        })
    }
}

/// An object's keys, each with its unparsed JSON. Unlike a map, it keeps repeated keys.
struct Entries<'a>(Vec<(String, &'a str)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.push((name, value.get()));
        }
        Ok(self)
    }
}
