//! What a file among many is, going by its name alone.

use crate::data::files::{content_extension, is_unsupported_extension};

const ROW_EXTENSIONS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "bin"];
const ABOUT_STEMS: [&str; 7] =
    ["license", "licence", "copying", "notice", "citation", "changelog", "contributing"];
/// What Hugging Face's `datasets`, Spark and Windows leave beside data.
const ABOUT_NAMES: [&str; 7] = [
    "config.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "_success",
    "desktop.ini",
    "thumbs.db",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// Rows or tokens.
    Rows,
    Text,
    /// It is data only in a folder of texts.
    Markdown,
    /// Data in a format that is refused.
    Unsupported,
    /// It describes the data, as a README does.
    About,
    Unknown,
}

impl FileKind {
    /// `path` has slashes between its parts.
    pub fn of(path: &str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
        let stem = name.split('.').next().unwrap_or(&name);
        match content_extension(&name).as_str() {
            _ if ABOUT_NAMES.contains(&name.as_str()) => Self::About,
            extension if ROW_EXTENSIONS.contains(&extension) => Self::Rows,
            _ if stem.starts_with("readme") || ABOUT_STEMS.contains(&stem) => Self::About,
            "txt" | "text" => Self::Text,
            "md" => Self::Markdown,
            extension if is_unsupported_extension(extension) => Self::Unsupported,
            _ => Self::Unknown,
        }
    }

    pub fn holds_data(self) -> bool {
        matches!(self, Self::Rows | Self::Text | Self::Unsupported)
    }
}

/// Whether a file or a folder of this name is one that people do not see, or that tools leave behind.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || ["__MACOSX", "__pycache__"].contains(&name)
}
