//! A model's name on the hub.

use std::fmt;

/// `owner/name`, or a bare name from before models had owners, at a branch, tag or commit.
///
/// Both parts are safe to use in paths.
#[derive(Debug, PartialEq, Eq)]
pub struct HubName {
    pub id: String,
    pub revision: String,
}

const DEFAULT_REVISION: &str = "main";

impl HubName {
    /// Parses `id` or `id@revision`, or gives `None` for what can only be a path.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let is_word = |word: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
            !word.is_empty() && !word.starts_with(['.', '-']) && word.chars().all(allowed)
        };
        // In the cache "--" stands for the slash, so the hub allows it in no id.
        let id_is_valid = id.split('/').count() <= 2 && !id.contains("--");
        let words_are_valid = id.split('/').chain(revision.split('/')).all(is_word);
        (id_is_valid && words_are_valid).then(|| Self { id: id.into(), revision: revision.into() })
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => f.write_str(&self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}

/// Whether `text` is a hash of `digits` hexadecimal digits, and so safe to use as a file name.
pub fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn is_commit(text: &str) -> bool {
    is_hash(text, 40)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_revisions_are_told_apart() {
        for (text, id, revision) in [
            ("gpt2", "gpt2", "main"),
            ("meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-1B", "main"),
            ("a/b@refs/pr/1", "a/b", "refs/pr/1"),
        ] {
            let name = HubName::parse(text).unwrap();
            assert_eq!((name.id.as_str(), name.revision.as_str()), (id, revision));
            assert_eq!(name.to_string(), text);
        }
    }

    #[test]
    fn paths_are_not_names() {
        for text in ["", "./a", "/a", "~/a", "a/", "a/b/c", r"C:\a", "a b", "a/b@", "a/b@../c"] {
            assert_eq!(HubName::parse(text), None, "{text}");
        }
    }
}
