//! Whether one text says what another does, though it may be trimmed, escaped or retagged.

use serde_json::Value;

use super::python;

/// The longest tag, such as `<think>`, that is disregarded. A template may take tags out of a
/// message and write them in its own way.
const LONGEST_TAG: usize = 24;

/// Whether all words of `phrase` stand in `text`, in their order.
pub fn holds(text: &str, phrase: &str) -> bool {
    if text.contains(phrase.trim()) {
        return true;
    }
    let text = text.to_lowercase();
    let phrase = without_markup(phrase);
    let holds_words = |phrase: &str| {
        let phrase = phrase.to_lowercase();
        let mut words = phrase.split(|c: char| !c.is_alphanumeric());
        words.try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
    };
    holds_words(&phrase) || holds_words(&python::ascii_escaped(&phrase))
}

/// Whether `text` [holds] every string and number in `value`. With `keys`, its keys too.
pub fn holds_value(text: &str, value: &Value, keys: bool) -> bool {
    match value {
        Value::Null | Value::Bool(_) => true,
        Value::Number(_) => holds(text, &python::dumps(value)),
        Value::String(phrase) => holds(text, phrase),
        Value::Array(items) => items.iter().all(|item| holds_value(text, item, keys)),
        Value::Object(fields) => fields.iter().all(|(key, value)| {
            if keys {
                holds(text, key) && holds_value(text, value, keys)
            } else {
                // Templates have their own words for who speaks.
                ["role", "from", "type"].contains(&&**key) || holds_value(text, value, keys)
            }
        }),
    }
}

/// Removes tags, and the switches that some templates read, such as `/no_think`.
fn without_markup(phrase: &str) -> String {
    let mut kept = String::with_capacity(phrase.len());
    for run in phrase.split_inclusive('>') {
        let tag = run.rfind('<').filter(|&start| {
            run.ends_with('>') && run.len() - start <= LONGEST_TAG && !run[start..].contains(' ')
        });
        kept += &run[..tag.unwrap_or(run.len())];
        kept.push(' ');
    }
    kept.replace("/no_think", " ").replace("/think", " ")
}
