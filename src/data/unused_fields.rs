//! Whether a field that nothing has read could change what is trained.
//!
//! Data sets carry ids, sources and scores, which should pass without any setting. But to train
//! without a mask, a weight, a verdict or a second text would silently teach something else.

use serde_json::Value;

use super::field_names::{FieldName, TRAINING_SWITCHES};
use super::sequence::Sequence;
use super::words::{holds, holds_value};
use crate::error::Error;
use crate::setting::{COLUMNS, IGNORE_COLUMNS, OBJECTIVE};

/// A string with this many words is no longer a category or a name.
const PROSE_WORDS: usize = 6;
/// In scripts without spaces, a string with this many letters counts as prose.
const PROSE_CHARACTERS: usize = 24;
/// How many bytes may follow an answer at the end of a text, for an end token or the like.
const LONGEST_ENDING: usize = 40;
#[rustfmt::skip]
const BAD_VERDICTS: &[&str] = &[
    "bad", "wrong", "incorrect", "rejected", "thumbs_down", "down", "downvote", "dislike",
    "negative", "fail", "failed",
];
/// What data sets put under `reasoning` to say whether the answer has any.
const REASONING_SWITCHES: &[&str] =
    &["on", "off", "true", "false", "none", "low", "medium", "high"];

/// Tells the user how to train on rows that hold a preference pair.
fn advice_for_pairs() -> String {
    format!(
        "Train on both answers with {OBJECTIVE} dpo, or on the better one with {COLUMNS} \
         completion=chosen, or messages=chosen if that is the whole chat"
    )
}

/// What a row is trained as, with the field in question left out.
#[derive(Clone, Copy)]
pub enum TrainedContent<'a> {
    Ids {
        sequence: &'a Sequence,
        /// Whether its own `labels` leave tokens out.
        is_masked: bool,
    },
    Document {
        text: &'a str,
        /// The file's name for the field that holds the document.
        field: &'a str,
    },
    /// A question and its answer, from two fields.
    Pair {
        question: &'a str,
        answer: &'a str,
        text: &'a str,
        /// The file's names for the fields of the question and the answer.
        fields: [&'a str; 2],
    },
    /// A chat that the row gives as messages.
    Chat {
        text: &'a str,
        /// The last message, if it is an answer.
        answer: Option<&'a str>,
    },
    /// A rendered chat, where the field in question belongs to one message or is a variable for the
    /// template.
    Message { text: &'a str },
}

/// An unread field that could change what is trained.
pub struct RefusedField {
    pub field: String,
    /// Why it matters, and what the user can do other than ignore it.
    pub reason: String,
}

/// Makes one error for all refused fields of a row, so that the user can settle them with one
/// change.
pub fn refusal(refused_fields: &[RefusedField]) -> Option<Error> {
    let first = refused_fields.first()?;
    let mut names = Vec::new();
    for name in refused_fields.iter().map(|refused| format!("{:.60}", refused.field)).take(12) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let others = match names.len() {
        1 => String::new(),
        _ => format!(" Also not read: `{}`.", names[1..].join("`, `")),
    };
    Some(Error::input(format!(
        "`{}` {}.{others} Leave out knowingly what is not to be read: {IGNORE_COLUMNS} {}",
        names[0],
        first.reason,
        names.join(",")
    )))
}

/// Returns why an unread field could change what is trained, or None if it is harmless. `chosen` is
/// the value of the row's field `chosen`, if it has one.
pub fn check(
    name: &str,
    value: &Value,
    chosen: Option<&Value>,
    trained: TrainedContent,
) -> Option<String> {
    let name = &FieldName::new(name);
    let is_a_chat = matches!(trained, TrainedContent::Pair { .. } | TrainedContent::Chat { .. });
    if name.is_always_harmless() || is_empty(value) {
        None
    } else if calls_row_bad(name, value) {
        Some("says that this row is bad. Remove such rows".into())
    } else if could_mask_ids(name, value, trained) {
        Some(not_followed(trained))
    } else if name.locates_media() && is_a_chat {
        Some("names a file that the model would not be shown. Remove such rows".into())
    } else if name.is_descriptive() && !is_source_text(name, value, trained) {
        None
    } else if name.is_half_of_a_pair() {
        let is_trained = chosen.is_some_and(|chosen| is_the_trained_answer(chosen, trained));
        let advice = if chosen.is_some() {
            advice_for_pairs()
        } else {
            "Only good answers are trained".into()
        };
        (!is_trained).then(|| format!("is part of a preference pair. {advice}"))
    } else if name.is_setting() {
        (!is_neutral(name, value, trained)).then(|| not_followed(trained))
    } else {
        check_text(name.spelled, value, trained)
    }
}

/// Like [`check`], for a field that can only matter by its text.
pub fn check_text(name: &str, value: &Value, trained: TrainedContent) -> Option<String> {
    let field = &FieldName::new(name);
    if is_empty(value) || !is_second_text(field, value, trained) {
        return None;
    }
    let name = format!("{name:.60}");
    let advice = match (trained, field.field_of_its_kind()) {
        (TrainedContent::Document { field: own, .. }, _) if field.is_answer() => {
            format!("Read it with {COLUMNS} prompt={own},completion={name}")
        }
        (TrainedContent::Document { field: own, .. }, _) => {
            format!("Read it with {COLUMNS}, as in {COLUMNS} prompt={name},completion={own}")
        }
        (TrainedContent::Pair { .. } | TrainedContent::Chat { .. }, Some(kind))
            if !field.is(&[kind]) =>
        {
            format!("Read it with {COLUMNS} {kind}={name}")
        }
        (TrainedContent::Pair { fields: [question, _], .. }, None) if field.is_answer() => {
            format!("Train on it with {COLUMNS} prompt={question},completion={name}")
        }
        (TrainedContent::Pair { fields: [question, answer], .. }, None) if value.is_string() => {
            format!("Read it with {COLUMNS} instruction={question},input={name},output={answer}")
        }
        _ => "Put it into a message".into(),
    };
    Some(format!("holds text that would not be trained or shown to the model. {advice}"))
}

/// Whether this value of `reasoning` only says whether there is any, as in Nemotron's data.
pub fn is_reasoning_switch(text: &str) -> bool {
    REASONING_SWITCHES.contains(&text.trim().to_lowercase().as_str())
}

fn not_followed(trained: TrainedContent) -> String {
    let other_way = match trained {
        TrainedContent::Ids { .. } => "Mask tokens with -100 in `labels`",
        _ => "Remove the rows that should not be trained",
    };
    format!("could change what is trained, and Motley does not follow it. {other_way}")
}

/// Whether the field marks its row as bad, itself or by a field within it, as `metadata` may.
fn calls_row_bad(name: &FieldName, value: &Value) -> bool {
    let says_so = |name: &FieldName, value: &Value| {
        // A `tag` of 0 is usually the first of many classes, and no verdict.
        let is_class = name.ends_in(&["tag"]) && !name.has_word(&["kto"]) && !value.is_boolean();
        let in_words = value.as_str().filter(|_| name.is_verdict());
        (name.is_approval() && !is_class && truth(value) == Some(false))
            || (name.is_objection() && truth(value) == Some(true))
            || in_words.is_some_and(|verdict| FieldName::new(verdict).is(BAD_VERDICTS))
    };
    let inner_says_so = |(name, value): (&String, &Value)| {
        let name = &FieldName::new(name);
        says_so(name, value) || (name.is(&["weight"]) && truth(value) == Some(false))
    };
    says_so(name, value) || value.as_object().is_some_and(|all| all.iter().any(inner_says_so))
}

/// Whether a field beside unmasked ids looks like their mask: targets under another name, further
/// ids, or the position where the prompt ends.
fn could_mask_ids(name: &FieldName, value: &Value, trained: TrainedContent) -> bool {
    let TrainedContent::Ids { sequence, is_masked: false } = trained else { return false };
    let Some(items) = value.as_array() else {
        return name.is_extent_of_a_part() && value.as_f64().is_some_and(|extent| extent > 0.0);
    };
    let Some(numbers) = items.iter().map(Value::as_f64).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let says_nothing = numbers.iter().all(|&number| number == 0.0)
        || numbers.iter().copied().eq(sequence.ids.iter().map(|&id| f64::from(id)));
    let is_by_token = numbers.len() == sequence.ids.len() || name.ends_in(&["ids", "tokens"]);
    is_by_token && !says_nothing && !name.is_setting() && !name.is(&["word_ids"])
}

/// Whether this is the text to translate. `source` usually says where a row comes from, but in
/// translation data it is the question.
fn is_source_text(name: &FieldName, value: &Value, trained: TrainedContent) -> bool {
    matches!(trained, TrainedContent::Pair { .. }) && name.is(&["source"]) && has_prose(value)
}

fn is_the_trained_answer(chosen: &Value, trained: TrainedContent) -> bool {
    let last = chosen.as_array().and_then(|messages| messages.last()).unwrap_or(chosen);
    let said = [last, &last["content"], &last["value"]].into_iter().find_map(Value::as_str);
    match (trained, said) {
        (
            TrainedContent::Pair { answer, .. } | TrainedContent::Chat { answer: Some(answer), .. },
            Some(said),
        ) => said.trim() == answer.trim(),
        (TrainedContent::Document { text, .. }, Some(said)) => holds(text, said),
        _ => false,
    }
}

/// Whether a setting changes nothing: a weight of 1, or a mask that keeps every trained token.
fn is_neutral(name: &FieldName, value: &Value, trained: TrainedContent) -> bool {
    match (value, trained) {
        (Value::Array(_), TrainedContent::Ids { .. }) if name.is(&["special_tokens_mask"]) => true,
        (Value::Array(mask), TrainedContent::Ids { sequence: Sequence { ids, labels }, .. }) => {
            let is_trained = |at: usize| labels.as_ref().is_none_or(|labels| labels[at].is_some());
            let agrees = |at: usize| !is_trained(at) || truth(&mask[at]) == Some(true);
            mask.len() == ids.len() && (1..ids.len()).all(agrees)
        }
        _ => {
            let is_switch = name.is(&TRAINING_SWITCHES) || name.is(&["sample_weight"]);
            is_switch && truth(value) == Some(true)
        }
    }
}

fn is_second_text(name: &FieldName, value: &Value, trained: TrainedContent) -> bool {
    let given = value.as_str().unwrap_or_default();
    let is_count = value.is_number() && name.has_word(&["num", "n", "max", "min", "total"]);
    let is_switch = name.field_of_its_kind() == Some("reasoning") && is_reasoning_switch(given);
    let is_context = name.is_context();
    match trained {
        _ if value.is_boolean() || is_count || is_switch => false,
        // Tokenized data sets keep the columns that they were made from.
        TrainedContent::Ids { .. } => false,
        // Chat data sets keep their original columns too, and add reference answers and reviews.
        TrainedContent::Chat { answer: Some(_), .. } if !is_context && !name.is_response() => false,
        // The field holds the same row, rendered for some other model.
        TrainedContent::Pair { question, answer, .. }
            if (name.is_question() && holds(given, question))
                || (!is_context && holds(given, question) && holds(given, answer)) =>
        {
            false
        }
        // An answer must stand at the end of the document, because the letter of a choice also
        // stands in its question.
        TrainedContent::Document { text, .. } if name.is_answer() => {
            let start = text.len().saturating_sub(value.to_string().len() + LONGEST_ENDING);
            let ending = &text[text.floor_char_boundary(start)..];
            !(ending.contains(given.trim()) && holds_value(ending, value, false))
        }
        TrainedContent::Document { text, .. }
        | TrainedContent::Pair { text, .. }
        | TrainedContent::Chat { text, .. }
        | TrainedContent::Message { text } => {
            // Objects within a message are logs of how it was sent, with a browser's name or the like.
            let is_log = matches!(trained, TrainedContent::Message { .. }) && value.is_object();
            let is_named_text = is_context || name.is_answer() || name.is_question();
            (is_named_text || (has_prose(value) && !is_log)) && !reaches(text, value)
        }
    }
}

/// Whether the value occurs in the trained text. A single word must occur as a whole word: "no" is
/// not in "know".
fn reaches(text: &str, value: &Value) -> bool {
    match value.as_str().filter(|word| word.bytes().all(|byte| byte.is_ascii_alphabetic())) {
        Some(word) => {
            text.split(|c: char| !c.is_ascii_alphabetic()).any(|own| own.eq_ignore_ascii_case(word))
        }
        None => holds_value(text, value, false),
    }
}

fn has_prose(value: &Value) -> bool {
    match value {
        Value::String(text) => is_prose(text),
        Value::Array(items) => items.iter().any(has_prose),
        Value::Object(fields) => fields
            .iter()
            .any(|(name, value)| !FieldName::new(name).is_descriptive() && has_prose(value)),
        _ => false,
    }
}

fn is_prose(text: &str) -> bool {
    // A table's cell may hold an object of further fields.
    let is_object = text.starts_with('{') && text.ends_with('}');
    let mut letters_beyond_ascii = text.chars().filter(|c| !c.is_ascii() && c.is_alphabetic());
    !is_object
        && (text.split_whitespace().nth(PROSE_WORDS - 1).is_some()
            || letters_beyond_ascii.nth(PROSE_CHARACTERS - 1).is_some())
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => ["", "[]", "{}"].contains(&text.trim()),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Reads a value as yes or no, in the spellings of JSON and of spreadsheets.
pub fn truth(value: &Value) -> Option<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    match text.trim() {
        "true" | "yes" | "1" | "1.0" => Some(true),
        "false" | "no" | "0" | "0.0" => Some(false),
        _ => None,
    }
}
