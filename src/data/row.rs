//! What one JSON object asks to be trained on.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::pieces;
use super::records::reason;
use super::store::{Kind, Sequence};
use super::tokenizer::Tokenizer;
use crate::error::{Error, Result};

/// The label that masks a token, as in PyTorch.
const MASK: f64 = -100.0;
/// Fields that hold a conversation. A `text` beside one need not be its rendering.
const CHAT_FIELDS: [&str; 4] = ["messages", "conversations", "conversation", "role"];
/// Other trainers' ways to choose the trained tokens. Ignoring one would train on everything.
const OTHER_MASKS: [&str; 4] = ["label", "loss_mask", "completion_mask", "assistant_masks"];

/// The kind of a row and all its tokens, not yet cut to a length.
pub fn tokenize(json: &str, tokenizer: &Tokenizer, vocab_size: usize) -> Result<(Kind, Sequence)> {
    let fields: Fields = serde_json::from_str(json)
        .map_err(|cause| Error::input(format!("{}; mend or remove this row", reason(&cause))))?;
    if let Some(ids) = fields.numbers("input_ids")? {
        return Ok((Kind::IdRows, from_ids(&ids, &fields, vocab_size)?));
    }
    if let Some(name) = CHAT_FIELDS.into_iter().find(|name| fields.has(name)) {
        return Err(unread(&format!("part of a chat data set (it has `{name}`)")));
    }
    if let Some(text) = fields.get("text")? {
        let text: String = serde_json::from_str(text).map_err(|cause| {
            Error::input(format!("`text` must be one string ({})", reason(&cause)))
        })?;
        let ids = from_text(&text, tokenizer)?;
        tokenizer.check_vocabulary(&ids, vocab_size)?;
        return Ok((Kind::TextRows, Sequence { ids, labels: None }));
    }
    Err(if fields.has("instruction") && fields.has("output") {
        unread("in Alpaca's form (`instruction` and `output`)")
    } else if fields.has("prompt") && fields.has("completion") {
        unread("a `prompt` with a `completion`")
    } else {
        let names: Vec<_> = fields.0.iter().take(12).map(|(name, _)| name).collect();
        Error::input(format!(
            "this row has no value for `text` or `input_ids` (its fields are {names:?}); \
             put what should be trained in one of the two, or remove the row"
        ))
    })
}

fn unread(what: &str) -> Error {
    Error::input(format!(
        "this row is {what}, which Motley does not read; apply the model's chat template, and \
         give rows with only `text`, or with `input_ids` and `labels`"
    ))
}

/// A whole document: between the start and end tokens, unless it spells them out itself.
fn from_text(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let mut ids = pieces::encode_whole(text, tokenizer)?;
    // Framing an empty row would teach the model to stop before it has said anything.
    if ids.is_empty() {
        return Ok(ids);
    }
    if !ids.starts_with(tokenizer.start()) {
        ids.splice(..0, tokenizer.start().iter().copied());
    }
    let last = ids.last().copied();
    ids.extend(tokenizer.end().filter(|&end| Some(end) != last));
    Ok(ids)
}

fn from_ids(numbers: &[f64], fields: &Fields, vocab_size: usize) -> Result<Sequence> {
    let beside_ids = |name: &str| match fields.numbers(name)? {
        Some(values) if values.len() != numbers.len() => Err(Error::input(format!(
            "`{name}` has {} entries but `input_ids` has {}; give one for each id, unshifted",
            values.len(),
            numbers.len()
        ))),
        values => Ok(values),
    };
    let labels = beside_ids("labels")?;
    for name in OTHER_MASKS {
        if labels.is_none() && fields.get(name)?.is_some_and(|json| json.starts_with('[')) {
            return Err(Error::input(format!(
                "Motley does not read `{name}`; give `labels`: the ids, with -100 for each token \
                 that should not be trained"
            )));
        }
    }
    let kept = match beside_ids("attention_mask")? {
        Some(mask) => unpadded(&mask)?,
        None => 0..numbers.len(),
    };

    let id = |name: &str, at: usize, number: f64| {
        token_id(number, vocab_size)
            .map_err(|fault| Error::input(format!("`{name}[{at}]` is {number}, {fault}")))
    };
    let ids = kept.clone().map(|at| id("input_ids", at, numbers[at])).collect::<Result<_>>()?;
    let labels = labels.map(|labels| {
        let label = |at| (labels[at] != MASK).then(|| id("labels", at, labels[at])).transpose();
        kept.map(label).collect::<Result<_>>()
    });
    Ok(Sequence { ids, labels: labels.transpose()? })
}

fn token_id(number: f64, vocab_size: usize) -> Result<u32, String> {
    if number < 0.0 {
        Err("but no token has a negative id; to mask a token, write -100 in `labels`".into())
    } else if number.fract() != 0.0 {
        Err("but ids are whole numbers; tokenize the data again".into())
    } else if number >= vocab_size as f64 {
        Err(format!(
            "outside the model's vocabulary of {vocab_size}; tokenize the data with this model's \
             tokenizer"
        ))
    } else {
        Ok(number as u32)
    }
}

/// The positions that are left without the padding on either side.
fn unpadded(attention_mask: &[f64]) -> Result<std::ops::Range<usize>> {
    let end = attention_mask.iter().rposition(|&flag| flag != 0.0).map_or(0, |last| last + 1);
    let start = attention_mask[..end].iter().take_while(|&&flag| flag == 0.0).count();
    if attention_mask[start..end].iter().any(|&flag| flag != 1.0) {
        return Err(Error::input(
            "`attention_mask` must be one run of ones, with zeros only for padding at the ends; \
             give each sequence its own row, and mask tokens with -100 in `labels`",
        ));
    }
    Ok(start..end)
}

/// An object's fields in order, repeats included. Values stay unparsed until they are needed.
struct Fields<'a>(Vec<(String, &'a str)>);

impl<'a> Fields<'a> {
    /// Names match in any letter case, and null is the same as absent.
    fn matching(&self, name: &str) -> impl Iterator<Item = &'a str> {
        let named = self.0.iter().filter(move |(key, _)| key.trim().eq_ignore_ascii_case(name));
        named.map(|&(_, json)| json).filter(|&json| json != "null")
    }

    fn has(&self, name: &str) -> bool {
        self.matching(name).next().is_some()
    }

    fn get(&self, name: &str) -> Result<Option<&'a str>> {
        let mut values = self.matching(name);
        let first = values.next();
        if values.any(|other| Some(other) != first) {
            return Err(Error::input(format!("this row has `{name}` twice; remove one of them")));
        }
        Ok(first)
    }

    /// As floats, which hold every id exactly, because pandas writes 7 as 7.0.
    fn numbers(&self, name: &str) -> Result<Option<Vec<f64>>> {
        self.get(name)?.map(serde_json::from_str).transpose().map_err(|cause| {
            let reason: String =
                reason(&cause).replace("f64", "a number").chars().take(80).collect();
            Error::input(format!("`{name}` must be a flat list of numbers ({reason})"))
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
