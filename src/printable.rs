//! Text from files and from other hosts, made fit to show. A terminal would obey its control
//! characters, instead of showing them.

/// Keeps lines and tabs.
pub fn printable(text: &str) -> String {
    escaped(text, |c| c.is_control() && !matches!(c, '\n' | '\t'))
}

/// For a name, which must not pass for further lines.
pub fn one_line(text: &str) -> String {
    escaped(text, char::is_control)
}

fn escaped(text: &str, is_unsafe: impl Fn(char) -> bool) -> String {
    let shown = |c: char| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(shown).collect()
}
