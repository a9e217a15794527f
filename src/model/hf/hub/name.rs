//! The name of a model or a data set on the hub.

use std::fmt;

use super::super::gguf_names::has_gguf_extension;

/// `owner/name`, or a bare name from before models had owners, at a branch, tag or commit.
///
/// All parts are safe to use in paths.
#[derive(Debug, PartialEq, Eq)]
pub struct HubName {
    pub id: String,
    pub revision: String,
    pub gguf: Option<GgufChoice>,
    pub kind: RepositoryKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepositoryKind {
    Model,
    DataSet,
}

impl RepositoryKind {
    /// Its name in the hub's interface and in the cache.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::DataSet => "datasets",
        }
    }

    /// What precedes the id in the address of a page or a file.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Model => "",
            Self::DataSet => "datasets/",
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::DataSet => "data set",
        }
    }
}

/// Which of a repository's GGUF models is meant.
#[derive(Debug, PartialEq, Eq)]
pub enum GgufChoice {
    /// A path within the repository.
    File(String),
    /// A word of the path, such as `Q4_K_M`.
    Quantization(String),
}

const DEFAULT_REVISION: &str = "main";

impl HubName {
    /// Parses `id`, `id/FILE.gguf` or `id:QUANTISATION`, each with an optional `@revision`. Gives
    /// `None` for what can only be a path.
    pub fn parse(text: &str) -> Option<Self> {
        let (model, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let second_slash = model.match_indices('/').nth(1).map(|(at, _)| at);
        let (id, gguf) = match (model.split_once(':'), second_slash) {
            (None, None) => (model, None),
            (Some((id, label)), None) if is_plain_path(label) && !label.contains('/') => {
                (id, Some(GgufChoice::Quantization(label.into())))
            }
            (None, Some(at)) if is_plain_path(model) && has_gguf_extension(model) => {
                (&model[..at], Some(GgufChoice::File(model[at + 1..].into())))
            }
            _ => return None,
        };
        // In the cache "--" stands for the slash, so the hub allows it in no id.
        let is_valid = is_plain_path(id) && !id.contains("--") && is_plain_path(revision);
        let kind = RepositoryKind::Model;
        is_valid.then(|| Self { id: id.into(), revision: revision.into(), gguf, kind })
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)?;
        match &self.gguf {
            Some(GgufChoice::File(file)) => write!(f, "/{file}")?,
            Some(GgufChoice::Quantization(label)) => write!(f, ":{label}")?,
            None => {}
        }
        match self.revision.as_str() {
            DEFAULT_REVISION => Ok(()),
            revision => write!(f, "@{revision}"),
        }
    }
}

/// Whether `path` is words between slashes, which cannot lead out of a folder.
pub fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|word| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
        !word.is_empty() && !word.starts_with(['.', '-']) && word.chars().all(allowed)
    })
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
            ("a/b/c/d.gguf@v1", "a/b", "v1"),
            ("a/b:Q4_K_M", "a/b", "main"),
        ] {
            let name = HubName::parse(text).unwrap();
            assert_eq!((name.id.as_str(), name.revision.as_str()), (id, revision));
            assert_eq!(name.to_string(), text);
        }
    }

    #[test]
    fn paths_are_not_names() {
        for text in [
            "",
            "./a",
            "/a",
            "~/a",
            "a/",
            "a/b/c",
            r"C:\a",
            "a b",
            "a/b@",
            "a/b@../c",
            "a/b/../c.gguf",
            "C:/a.gguf",
            "a/b:",
        ] {
            assert_eq!(HubName::parse(text), None, "{text}");
        }
    }
}
