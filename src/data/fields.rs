//! The fields of one row, by the names that data sets use.

use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::files::reason;
use crate::error::{Error, Result};

/// For messages.
pub const FORMS: &str = "`text`, `messages`, `conversations`, `instruction` and `output`, `prompt` \
                         and `completion`, or `input_ids`";
pub const CHAT_FIELDS: [&str; 3] = ["messages", "conversations", "conversation"];
/// Other trainers' ways to choose the trained tokens. Ignoring one would train on everything.
pub const OTHER_MASKS: [&str; 4] = ["label", "loss_mask", "completion_mask", "assistant_masks"];
pub const ALPACA: [&str; 2] = ["instruction", "output"];
pub const COMPLETION: [&str; 2] = ["prompt", "completion"];
const OTHERS: [&str; 8] =
    ["text", "input_ids", "labels", "attention_mask", "input", "history", "system", "tools"];

/// `Input IDs` and `inputIds` are both `input_ids`.
fn is_named(key: &str, name: &str) -> bool {
    let is_letter = |c: &char| !c.is_whitespace() && !"_-".contains(*c);
    let letters = key.chars().filter(is_letter).map(|c| c.to_ascii_lowercase());
    letters.eq(name.chars().filter(is_letter))
}

/// Whether a column of this name can bear on what is trained.
pub fn is_known(column: &str) -> bool {
    let known = [&CHAT_FIELDS[..], &OTHER_MASKS, &ALPACA, &COMPLETION, &OTHERS];
    known.into_iter().flatten().any(|name| is_named(column, name))
}

/// Whether these columns are enough for one of the forms.
pub fn names_a_form(columns: &[&str]) -> bool {
    let has = |name: &&str| columns.iter().any(|column| is_named(column, name));
    ["text", "input_ids"].iter().chain(&CHAT_FIELDS).any(has)
        || [ALPACA, COMPLETION].iter().any(|pair| pair.iter().all(has))
}

/// An object's fields in order, repeats included. Values stay unparsed until they are needed.
pub struct Fields<'a>(Vec<(String, &'a str)>);

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        serde_json::from_str(json)
            .map_err(|cause| Error::input(format!("{}; mend or remove this row", reason(&cause))))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Whether the field is there, even as null.
    pub fn mentions(&self, name: &str) -> bool {
        self.names().any(|key| is_named(key, name))
    }

    /// Null is the same as absent.
    fn matching(&self, name: &str) -> impl Iterator<Item = &'a str> {
        let named = self.0.iter().filter(move |(key, _)| is_named(key, name));
        named.map(|&(_, json)| json).filter(|&json| json != "null")
    }

    pub fn has(&self, name: &str) -> bool {
        self.matching(name).next().is_some()
    }

    /// Whether the field holds a list, rather than text.
    pub fn has_list(&self, name: &str) -> bool {
        self.matching(name).any(|json| json.starts_with('['))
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

    pub fn get(&self, name: &str) -> Result<Option<&'a str>> {
        let mut values = self.matching(name);
        let first = values.next();
        if values.any(|other| Some(other) != first) {
            return Err(Error::input(format!("this row has `{name}` twice; remove one of them")));
        }
        Ok(first)
    }

    /// A number counts as text, because spreadsheets and pandas turn the answer "42" into one.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let text = |json: &str| match json.as_bytes()[0] {
            b'-' | b'0'..=b'9' => Ok(json.into()),
            _ => serde_json::from_str(json),
        };
        self.get(name)?.map(text).transpose().map_err(|cause| {
            Error::input(format!("`{name}` must be one string ({:.80})", reason(&cause)))
        })
    }

    /// A list, or a string that spells one in JSON, which is all that a table's cell can hold.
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

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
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
