//! Numbers with their nouns, for the planner's messages.

/// Writes "1 device" or "2 devices".
pub fn count(number: usize, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}
