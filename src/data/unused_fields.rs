//! Whether a field that nothing has read could change what is trained.
//!
//! Data sets carry ids, sources and scores, which must not need a flag. But training without a
//! mask, a weight, a verdict or a second text would silently teach something else.

use serde_json::Value;

use super::columns::{CHAT_FIELDS, REASONING, is_one_of};
use super::store::Sequence;
use super::words::{holds, holds_value};
use crate::error::{Error, Result};

/// A name that ends in one of these words describes a row.
#[rustfmt::skip]
const DESCRIPTIVE: &[&str] = &[
    "id", "uid", "uuid", "idx", "index", "hash", "url", "link", "path", "file", "filename", "name",
    "title", "source", "origin", "dataset", "subset", "split", "score", "scores", "rating",
    "reward", "quality", "difficulty", "count", "length", "category", "categories", "topic",
    "subject", "domain", "task", "type", "tag", "tags", "keywords", "language", "lang", "author",
    "license", "model", "date", "time", "timestamp", "note", "notes", "comment", "meta",
    "metadata",
];
/// A name that ends in one of these says how much of a row is trained, or how good it is.
const WEIGHTING: &[&str] =
    &["mask", "masks", "masked", "weight", "weights", "loss", "label", "labels"];
#[rustfmt::skip]
const OTHER_SETTINGS: &[&str] = &[
    "loss_scale", "train", "training", "trainable", "train_detail", "train_on_input",
    "train_on_inputs", "enable_thinking", "chat_template_kwargs", "cu_seqlens", "seq_lens",
    "segment_ids", "document_ids", "pixel_values", "image", "images", "audio", "audios", "video",
    "videos", "attachments",
];
/// A name that ends in one of these calls its row bad when it is false.
#[rustfmt::skip]
const APPROVALS: &[&str] = &[
    "correct", "accepted", "approved", "desirable", "good", "valid", "verified", "keep", "passed",
    "success", "resolved",
];
/// The same when it is true.
const OBJECTIONS: &[&str] = &["bad", "wrong", "incorrect", "skip", "ignore", "exclude", "deleted"];
const QUESTIONS: &[&str] =
    &["prompt", "instruction", "question", "query", "problem", "user", "text", "content", "body"];
#[rustfmt::skip]
const ANSWERS: &[&str] = &[
    "response", "responses", "answer", "answers", "completion", "output", "outputs", "target",
    "targets", "solution", "reply", "assistant", "summary", "translation", "continuation",
    "refusal",
];
/// What a model must have read, or thought, to give an answer.
#[rustfmt::skip]
const CONTEXT: &[&str] = &[
    "context", "contexts", "input", "inputs", "passage", "document", "documents", "choices",
    "options", "history", "system", "system_prompt", "system_message", "rationale", "thought",
    "cot", "tools", "functions", "function_calls", "tool_responses",
];
/// A string with this many words is no longer a category or a name.
const PROSE_WORDS: usize = 6;
/// The same for scripts without spaces.
const PROSE_CHARACTERS: usize = 24;
/// What may follow an answer at the end of a text, such as an end token.
const LONGEST_ENDING: usize = 40;

/// What a row has become without the field.
#[derive(Clone, Copy)]
pub enum Trained<'a> {
    Ids(&'a Sequence),
    Document(&'a str),
    /// A question and its answer, from two fields.
    Pair {
        question: &'a str,
        text: &'a str,
    },
    /// Given as messages.
    Chat {
        text: &'a str,
        ends_with_answer: bool,
    },
    /// The field is one of a message's own.
    Message {
        text: &'a str,
    },
}

/// Whether a field of this name is harmless whatever it holds.
pub fn is_descriptive(name: &str) -> bool {
    let words = words_of(name);
    words.last().is_some_and(|last| DESCRIPTIVE.contains(&last.as_str()))
        || words.first().is_some_and(|first| first == "score")
}

/// Refuses the field if it could change what is trained. `chosen` is that field of the same row.
pub fn check(name: &str, value: &Value, chosen: Option<&Value>, trained: Trained) -> Result<()> {
    if is_descriptive(name) || is_empty(value) {
        return Ok(());
    }
    let words = words_of(name);
    let ends_in = |list: &[&str]| words.last().is_some_and(|last| list.contains(&last.as_str()));
    let leave_out = format!("leave it out knowingly with --ignore-columns {name:.60}");
    let fault = if words.iter().any(|word| word == "chosen" || word == "rejected") {
        if chosen.is_some_and(|chosen| !chosen.is_boolean() && reaches(chosen, trained)) {
            return Ok(());
        }
        "is part of a preference pair. Train on the better answer with --columns completion=chosen, \
         or messages=chosen if that is the whole chat, and --ignore-columns rejected"
            .into()
    } else if ends_in(WEIGHTING) || is_one_of(name, OTHER_SETTINGS) {
        if is_neutral(name, value, trained) {
            return Ok(());
        }
        let other_way = match trained {
            Trained::Ids(_) => "Mask tokens with -100 in `labels`",
            _ => "Remove the rows that should not be trained",
        };
        format!(
            "could change what is trained, and Motley does not follow it. {other_way}, and {leave_out}"
        )
    } else if (ends_in(APPROVALS) && truth(value) == Some(false))
        || (ends_in(OBJECTIONS) && truth(value) == Some(true))
    {
        format!("says that this row is bad. Remove such rows, or {leave_out}")
    } else if is_second_text(name, value, trained) {
        format!(
            "holds text that would not be trained or shown to the model. Read it with --columns, as \
             in --columns prompt=question,completion=answer or input=context, or {leave_out}"
        )
    } else {
        return Ok(());
    };
    Err(Error::input(format!("`{name:.60}` {fault}")))
}

/// A weight of 1, or a mask that leaves every trained token as it is.
fn is_neutral(name: &str, value: &Value, trained: Trained) -> bool {
    match (value, trained) {
        (Value::Array(_), Trained::Ids(_)) if is_one_of(name, &["special_tokens_mask"]) => true,
        (Value::Array(mask), Trained::Ids(Sequence { ids, labels })) => {
            let is_trained = |at: usize| labels.as_ref().is_none_or(|labels| labels[at].is_some());
            let agrees = |at: usize| !is_trained(at) || truth(&mask[at]) == Some(true);
            mask.len() == ids.len() && (1..ids.len()).all(agrees)
        }
        _ => is_one_of(name, &["weight", "sample_weight", "train"]) && truth(value) == Some(true),
    }
}

fn is_second_text(name: &str, value: &Value, trained: Trained) -> bool {
    let is_context = [CONTEXT, &REASONING, &CHAT_FIELDS].iter().any(|list| is_one_of(name, list));
    let is_answer = is_one_of(name, ANSWERS);
    let is_named_text = is_context || is_answer || is_one_of(name, QUESTIONS);
    let given = value.as_str().unwrap_or_default();
    match trained {
        _ if value.is_boolean() => false,
        // Tokenized data sets keep the columns that they were made from.
        Trained::Ids(_) => false,
        // So do those that were turned into chats.
        Trained::Chat { ends_with_answer: true, .. } if !is_context => false,
        // The same row, rendered for some other model.
        Trained::Pair { question, .. } if !is_context && holds(given, question) => false,
        // The letter of a choice stands in its question too, but not at the end.
        Trained::Document(text) if is_answer => {
            let start = text.len().saturating_sub(value.to_string().len() + LONGEST_ENDING);
            let ending = &text[text.floor_char_boundary(start)..];
            !(ending.contains(given.trim()) && holds_value(ending, value, false))
        }
        _ => (is_named_text || is_prose(given)) && !reaches(value, trained),
    }
}

fn reaches(value: &Value, trained: Trained) -> bool {
    match trained {
        Trained::Ids(_) => false,
        Trained::Document(text)
        | Trained::Pair { text, .. }
        | Trained::Chat { text, .. }
        | Trained::Message { text } => holds_value(text, value, false),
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

/// `lossMask`, `Loss Mask` and `loss_mask` have the same two.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lowercase = false;
    for c in name.chars() {
        if c.is_uppercase() && follows_lowercase {
            spaced.push(' ');
        }
        spaced.extend(c.to_lowercase());
        follows_lowercase = c.is_lowercase();
    }
    let words = spaced.split(|c: char| !c.is_alphabetic());
    words.filter(|word| !word.is_empty()).map(String::from).collect()
}
