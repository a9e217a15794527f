//! Rewords serde's complaints about a value's type, which are in Rust's terms, for those who write
//! TOML or JSON.

/// Turns `invalid type: string "x", expected usize` into `expected a whole number from 0, not the
/// text "x"`. Other messages stay as they are.
pub fn in_plain_words(message: &str) -> String {
    match found_and_expected(message) {
        Some((found, _)) => format!("{}, not {}", expectation_in(message), found_value(found)),
        None => message.into(),
    }
}

/// The same without the value, for a message that has quoted it already.
pub fn expectation_in(message: &str) -> String {
    match found_and_expected(message) {
        Some((_, expected)) => format!("expected {}", expected_value(expected)),
        None => message.into(),
    }
}

fn found_and_expected(message: &str) -> Option<(&str, &str)> {
    let faults = ["invalid type: ", "invalid value: ", "unknown variant "];
    faults.into_iter().find_map(|fault| message.strip_prefix(fault))?.rsplit_once(", expected ")
}

const KEYS: &str = "a section of keys and values";

fn expected_value(rust_type: &str) -> &str {
    match rust_type {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number from 0",
        "a nonzero u32" | "a nonzero u64" | "a nonzero usize" => "a whole number from 1",
        "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a string" => "text in quotes",
        "path string" => "a path in quotes",
        "a sequence" => "a list",
        "a map" => KEYS,
        other if other.starts_with("struct ") => KEYS,
        other => other,
    }
}

fn found_value(description: &str) -> String {
    match (description, description.strip_prefix("string ")) {
        (_, Some(quoted)) => format!("the text {quoted}"),
        ("sequence", _) => "a list".into(),
        ("map", _) => KEYS.into(),
        // Any other value stands in backticks, as in "integer `3`".
        _ => description.split('`').nth(1).unwrap_or(description).into(),
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    #[derive(Deserialize)]
    struct Network {}

    fn refusal<T: DeserializeOwned>(value: Value) -> String {
        in_plain_words(&T::deserialize(value).err().unwrap().to_string())
    }

    #[test]
    fn the_message_names_no_type_of_rust() {
        for (message, expected) in [
            (refusal::<usize>(json!(-1)), "a whole number from 0, not -1"),
            (refusal::<i64>(json!(1.5)), "a whole number, not 1.5"),
            (refusal::<f64>(json!("`x`")), "a number, not the text \"`x`\""),
            (refusal::<bool>(json!([])), "true or false, not a list"),
            (refusal::<String>(json!(null)), "text in quotes, not null"),
            (refusal::<Vec<u8>>(json!({})), "a list, not a section of keys and values"),
            (refusal::<Network>(json!(true)), "a section of keys and values, not true"),
        ] {
            assert_eq!(message, format!("expected {expected}"));
        }
        assert_eq!(in_plain_words("missing field `name`"), "missing field `name`");
    }
}
