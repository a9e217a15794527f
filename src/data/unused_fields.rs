//! Whether a field that nothing has read could change what is trained.
//!
//! Data sets carry ids, sources and scores, which must not need a flag. But training without a
//! mask, a weight, a verdict or a second text would silently teach something else.

use serde_json::Value;

use super::field_names::FieldName;
use super::store::Sequence;
use super::words::{holds, holds_value};
use crate::error::Error;

/// A string with this many words is no longer a category or a name.
const PROSE_WORDS: usize = 6;
/// The same for scripts without spaces.
const PROSE_CHARACTERS: usize = 24;
/// What may follow an answer at the end of a text, such as an end token.
const LONGEST_ENDING: usize = 40;
#[rustfmt::skip]
const BAD_VERDICTS: &[&str] = &[
    "bad", "wrong", "incorrect", "rejected", "thumbs_down", "down", "downvote", "dislike",
    "negative", "fail", "failed",
];
/// What data sets put under `reasoning` to say whether the answer has any.
const REASONING_SWITCHES: &[&str] =
    &["on", "off", "true", "false", "none", "low", "medium", "high"];
pub const ADVICE_FOR_PAIRS: &str = "Train on the better answer with --columns completion=chosen, or \
                                    messages=chosen if that is the whole chat";

/// What a row has become without the field.
#[derive(Clone, Copy)]
pub enum Trained<'a> {
    Ids {
        sequence: &'a Sequence,
        /// Whether its own `labels` leave tokens out.
        is_masked: bool,
    },
    Document {
        text: &'a str,
        /// The file's name for its field.
        field: &'a str,
    },
    /// A question and its answer, from two fields.
    Pair {
        question: &'a str,
        answer: &'a str,
        text: &'a str,
        /// The file's names for those two.
        fields: [&'a str; 2],
    },
    /// Given as messages.
    Chat {
        text: &'a str,
        /// The last message, if it is an answer.
        answer: Option<&'a str>,
    },
    /// The field is one of a message's own, or a variable for the template.
    Message { text: &'a str },
}

/// A field that cannot be passed over.
pub struct Objection {
    pub field: String,
    /// What it is, and any way on but to ignore it.
    pub reason: String,
}

/// One error for all of a row's, so that one change of flags settles them.
pub fn refusal(objections: &[Objection]) -> Option<Error> {
    let first = objections.first()?;
    let mut names = Vec::new();
    for name in objections.iter().map(|objection| format!("{:.60}", objection.field)).take(12) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let others = match names.len() {
        1 => String::new(),
        _ => format!(" Also not read: `{}`.", names[1..].join("`, `")),
    };
    Some(Error::input(format!(
        "`{}` {}.{others} Leave out knowingly what is not to be read: --ignore-columns {}",
        names[0],
        first.reason,
        names.join(",")
    )))
}

/// Why the field could change what is trained, if it could. `chosen` is that field of the same row.
pub fn check(
    name: &str,
    value: &Value,
    chosen: Option<&Value>,
    trained: Trained,
) -> Option<String> {
    let name = &FieldName::new(name);
    let is_a_chat = matches!(trained, Trained::Pair { .. } | Trained::Chat { .. });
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
        let advice =
            if chosen.is_some() { ADVICE_FOR_PAIRS } else { "Only good answers are trained" };
        (!is_trained).then(|| format!("is part of a preference pair. {advice}"))
    } else if name.is_setting() {
        (!is_neutral(name, value, trained)).then(|| not_followed(trained))
    } else {
        check_text(name.spelled, value, trained)
    }
}

/// Like [`check`], for a field that can only matter by its text.
pub fn check_text(name: &str, value: &Value, trained: Trained) -> Option<String> {
    let field = &FieldName::new(name);
    if is_empty(value) || !is_second_text(field, value, trained) {
        return None;
    }
    let name = format!("{name:.60}");
    let advice = match (trained, field.field_of_its_kind()) {
        (Trained::Document { field: own, .. }, _) if field.is_answer() => {
            format!("Read it with --columns prompt={own},completion={name}")
        }
        (Trained::Document { field: own, .. }, _) => {
            format!("Read it with --columns, as in --columns prompt={name},completion={own}")
        }
        (Trained::Pair { .. } | Trained::Chat { .. }, Some(kind)) if !field.is(&[kind]) => {
            format!("Read it with --columns {kind}={name}")
        }
        (Trained::Pair { fields: [question, _], .. }, None) if field.is_answer() => {
            format!("Train on it with --columns prompt={question},completion={name}")
        }
        (Trained::Pair { fields: [question, answer], .. }, None) if value.is_string() => {
            format!("Read it with --columns instruction={question},input={name},output={answer}")
        }
        _ => "Put it into a message".into(),
    };
    Some(format!("holds text that would not be trained or shown to the model. {advice}"))
}

/// Whether this value of `reasoning` only says whether there is any, as in Nemotron's data.
pub fn is_reasoning_switch(text: &str) -> bool {
    REASONING_SWITCHES.contains(&text.trim().to_lowercase().as_str())
}

fn not_followed(trained: Trained) -> String {
    let other_way = match trained {
        Trained::Ids { .. } => "Mask tokens with -100 in `labels`",
        _ => "Remove the rows that should not be trained",
    };
    format!("could change what is trained, and Motley does not follow it. {other_way}")
}

/// Also by one of its own fields, as `metadata` may.
fn calls_row_bad(name: &FieldName, value: &Value) -> bool {
    let says_so = |name: &FieldName, value: &Value| {
        // Under this name, 0 is the first of many classes.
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

/// Targets under another name, further ids, or the place where the prompt ends.
fn could_mask_ids(name: &FieldName, value: &Value, trained: Trained) -> bool {
    let Trained::Ids { sequence, is_masked: false } = trained else { return false };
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

/// `source` is where most rows come from, but what a row on translation asks about.
fn is_source_text(name: &FieldName, value: &Value, trained: Trained) -> bool {
    matches!(trained, Trained::Pair { .. }) && name.is(&["source"]) && has_prose(value)
}

fn is_the_trained_answer(chosen: &Value, trained: Trained) -> bool {
    let last = chosen.as_array().and_then(|messages| messages.last()).unwrap_or(chosen);
    let said = [last, &last["content"], &last["value"]].into_iter().find_map(Value::as_str);
    match (trained, said) {
        (Trained::Pair { answer, .. } | Trained::Chat { answer: Some(answer), .. }, Some(said)) => {
            said.trim() == answer.trim()
        }
        (Trained::Document { text, .. }, Some(said)) => holds(text, said),
        _ => false,
    }
}

/// A weight of 1, or a mask that leaves every trained token as it is.
fn is_neutral(name: &FieldName, value: &Value, trained: Trained) -> bool {
    match (value, trained) {
        (Value::Array(_), Trained::Ids { .. }) if name.is(&["special_tokens_mask"]) => true,
        (Value::Array(mask), Trained::Ids { sequence: Sequence { ids, labels }, .. }) => {
            let is_trained = |at: usize| labels.as_ref().is_none_or(|labels| labels[at].is_some());
            let agrees = |at: usize| !is_trained(at) || truth(&mask[at]) == Some(true);
            mask.len() == ids.len() && (1..ids.len()).all(agrees)
        }
        _ => {
            let switches = ["weight", "sample_weight", "train", "training", "trainable", "loss"];
            name.is(&switches) && truth(value) == Some(true)
        }
    }
}

fn is_second_text(name: &FieldName, value: &Value, trained: Trained) -> bool {
    let given = value.as_str().unwrap_or_default();
    let is_count = value.is_number() && name.has_word(&["num", "n", "max", "min", "total"]);
    let is_switch = name.field_of_its_kind() == Some("reasoning") && is_reasoning_switch(given);
    let is_context = name.is_context();
    match trained {
        _ if value.is_boolean() || is_count || is_switch => false,
        // Tokenized data sets keep the columns that they were made from.
        Trained::Ids { .. } => false,
        // So do those that were turned into chats, and they add reference answers and reviews.
        Trained::Chat { answer: Some(_), .. } if !is_context && !name.is_response() => false,
        // The same row, rendered for some other model.
        Trained::Pair { question, answer, .. }
            if (name.is_question() && holds(given, question))
                || (!is_context && holds(given, question) && holds(given, answer)) =>
        {
            false
        }
        // The letter of a choice stands in its question too, but not at the end.
        Trained::Document { text, .. } if name.is_answer() => {
            let start = text.len().saturating_sub(value.to_string().len() + LONGEST_ENDING);
            let ending = &text[text.floor_char_boundary(start)..];
            !(ending.contains(given.trim()) && holds_value(ending, value, false))
        }
        Trained::Document { text, .. }
        | Trained::Pair { text, .. }
        | Trained::Chat { text, .. }
        | Trained::Message { text } => {
            // Objects within a message are logs of how it was sent, with a browser's name or the like.
            let is_log = matches!(trained, Trained::Message { .. }) && value.is_object();
            let is_named_text = is_context || name.is_answer() || name.is_question();
            (is_named_text || (has_prose(value) && !is_log)) && !reaches(text, value)
        }
    }
}

/// A lone word must stand there as one: "no" is not in "know".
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

/// Yes or no, in the spellings of JSON and of spreadsheets.
pub fn truth(value: &Value) -> Option<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    match text.trim() {
        "true" | "yes" | "1" | "1.0" => Some(true),
        "false" | "no" | "0" | "0.0" => Some(false),
        _ => None,
    }
}
