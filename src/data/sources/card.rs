//! The subsets that a data set's card declares: `configs`, in the YAML at the top of its README.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::listing::{matches, pattern};
use super::splits::{Splits, TRAIN, published_splits};
use crate::error::{Error, Result};

pub const CARD: &str = "README.md";
const DEFAULT: &str = "default";
/// The keys of a subset that say nothing about its examples, or what Motley finds out by itself.
const HARMLESS_KEYS: [&str; 5] = ["description", "version", "features", "sep", "delimiter"];

#[derive(Deserialize)]
struct Header<T> {
    configs: Option<Vec<T>>,
}

#[derive(Deserialize)]
pub struct Subset {
    #[serde(rename = "config_name")]
    pub name: String,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    data_files: Option<DataFiles>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`data_files` must be paths, or a list of `split` and `path`")]
enum DataFiles {
    OfTrain(Patterns),
    BySplit(Vec<SplitFiles>),
}

#[derive(Deserialize)]
struct SplitFiles {
    split: String,
    path: Patterns,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Patterns {
    One(String),
    Several(Vec<String>),
}

/// The subsets in the text of a card, which may declare none.
pub fn subsets_in(card: &str) -> Result<Vec<Subset>> {
    let mut lines = card.trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Vec::new());
    }
    let header = lines.take_while(|line| line.trim_end() != "---").join("\n");
    // Any other README is no card, and old cards list only the subsets' names.
    let declares_files = header.lines().any(|line| line.starts_with("configs:"))
        && serde_norway::from_str::<Header<String>>(&header).is_err();
    if !declares_files {
        return Ok(Vec::new());
    }
    let header: Header<Subset> = serde_norway::from_str(&header).map_err(|cause| {
        Error::input(format!("the `configs` of its {CARD} cannot be read: {cause:.200}"))
    })?;
    Ok(header.configs.unwrap_or_default())
}

/// The subset that is meant when none is named.
pub fn default_among(subsets: &[Subset]) -> Option<&Subset> {
    let is_default =
        |subset: &&Subset| subsets.len() == 1 || subset.default || subset.name == DEFAULT;
    subsets.iter().filter(is_default).exactly_one().ok()
}

impl Subset {
    /// Divides those of the sorted `files` that belong to it into its splits.
    pub fn splits(&self, files: &[String]) -> Result<Splits> {
        let folder = self.data_dir.as_deref().unwrap_or_default().trim_start_matches("./");
        let prefix = match folder.trim_end_matches('/') {
            "" | "." => String::new(),
            folder => format!("{folder}/"),
        };
        let within: Vec<_> =
            files.iter().filter_map(|file| file.strip_prefix(&prefix)).map(String::from).collect();
        let mut splits = match &self.data_files {
            None => published_splits(&within),
            Some(DataFiles::OfTrain(patterns)) => {
                [(TRAIN.into(), patterns.select(&within)?)].into()
            }
            Some(DataFiles::BySplit(splits)) => splits
                .iter()
                .map(|SplitFiles { split, path }| Ok((split.clone(), path.select(&within)?)))
                .collect::<Result<_>>()?,
        };
        splits.values_mut().flatten().for_each(|file| file.insert_str(0, &prefix));
        Ok(splits)
    }

    /// The options that it gives to the loader of Hugging Face's `datasets`, and Motley does not have.
    pub fn unknown_keys(&self) -> impl Iterator<Item = &String> {
        self.others.keys().filter(|key| !HARMLESS_KEYS.contains(&key.as_str()))
    }
}

impl Patterns {
    /// The matches of one pattern after another. A path without wildcards is kept even if it is not
    /// among `files`, so that its absence is an error once its split is chosen.
    fn select(&self, files: &[String]) -> Result<Vec<String>> {
        let patterns = match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Several(patterns) => patterns,
        };
        let mut selected = Vec::new();
        for text in patterns {
            let pattern = pattern(text).map_err(|error| error.within(format!("{CARD}: {text}")))?;
            if text.contains(['*', '?', '[']) {
                selected.extend(files.iter().filter(|file| matches(&pattern, file)).cloned());
            } else {
                selected.push(pattern.as_str().into());
            }
        }
        Ok(selected.into_iter().unique().collect())
    }
}
