//! Which split a file belongs to, going by its name as Hugging Face's `datasets` does.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::error::{Error, Result};

pub const TRAIN: &str = "train";
pub const VALIDATION: &str = "validation";
pub const TEST: &str = "test";

/// The words that name each split. A name that has words of several counts for the first.
const KEYWORDS: [(&str, &[&str]); 3] = [
    (VALIDATION, &["validation", "valid", "dev", "val"]),
    (TEST, &["test", "testing", "eval", "evaluation"]),
    (TRAIN, &["train", "training"]),
];

/// The files of each split.
pub type Splits = BTreeMap<String, Vec<String>>;

/// What the data is for, which decides the split that is taken if none is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Training,
    HeldOut,
}

/// The words after the name of a folder or a data set.
#[derive(Clone, Debug, Default)]
pub enum Choice {
    /// There are none.
    #[default]
    Usual,
    /// A subset if there is one of this name, or else a split.
    Either(String),
    Both {
        subset: String,
        split: String,
    },
}

/// The split that a word of `path` names.
pub fn split_named_in(path: &str) -> Option<&'static str> {
    let path = path.to_lowercase();
    let words: Vec<_> = path.split(|c: char| c.is_ascii_digit() || "-._ /".contains(c)).collect();
    let is_named = |keywords: &[&str]| keywords.iter().any(|keyword| words.contains(keyword));
    KEYWORDS.into_iter().find(|(_, keywords)| is_named(keywords)).map(|(split, _)| split)
}

/// The split of a file such as `data/train_sft-00000-of-00003.parquet`.
fn split_of_shard(path: &str) -> Option<&str> {
    let (split, rest) = path.strip_prefix("data/")?.split_once('-')?;
    let (number, count) = rest.split_once("-of-")?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (!split.contains('/') && is_number(number) && is_number(count.get(..5)?)).then_some(split)
}

/// The splits of a data set whose card does not list them. The first rule that matches any file is the
/// only one: the names of shards, then those of folders, then those of files. Without any, all files
/// are for training.
pub fn published_splits(files: &[String]) -> Splits {
    let rules: [fn(&str) -> Option<&str>; 4] = [
        split_of_shard,
        |path| split_named_in(path.rsplit_once('/')?.0),
        |path| split_named_in(path.rsplit('/').next()?),
        |_| Some(TRAIN),
    ];
    let mut by_rule = rules.into_iter().map(|rule| group(files, rule));
    by_rule.find(|splits| !splits.is_empty()).unwrap_or_default()
}

/// The splits of the user's own folder. A word anywhere in a path counts, so that no file that may be
/// held out is taken for training.
pub fn own_splits(files: &[String]) -> Splits {
    group(files, |path| split_of_shard(path).or_else(|| split_named_in(path)))
}

fn group(files: &[String], split_of: fn(&str) -> Option<&str>) -> Splits {
    let mut splits = Splits::new();
    for file in files {
        if let Some(split) = split_of(file) {
            splits.entry(split.into()).or_default().push(file.clone());
        }
    }
    splits
}

/// Takes the split that is `asked` for, or else the usual one. `name` is what a split's name would be
/// written after.
pub fn take_split(
    mut splits: Splits,
    asked: Option<&str>,
    purpose: Purpose,
    name: &str,
) -> Result<(String, Vec<String>)> {
    let wanted = match (asked, purpose) {
        (Some(split), _) => vec![split],
        (None, Purpose::Training) => vec![TRAIN],
        (None, Purpose::HeldOut) => vec![VALIDATION, TEST],
    };
    if let Some(found) = wanted.iter().find_map(|&split| splits.remove_entry(split)) {
        return Ok(found);
    }
    // `train_sft` is a better example than `test_gen` for someone who wants to train.
    let is_akin = |split: &&String| wanted.iter().any(|word| split.contains(word));
    let example = splits.keys().find(is_akin).or(splits.keys().next());
    let wanted = wanted.iter().map(|split| format!("`{split}`")).join(" or ");
    Err(Error::input(match example {
        None => format!("{name} has no split {wanted}: the names of its files show no splits"),
        Some(example) => format!(
            "{name} has no split {wanted}. It has {}; name one as in {name}:{example}",
            splits.keys().join(", ")
        ),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wording_of_a_missing_split_offers_one_that_serves_the_purpose() {
        for (purpose, example) in
            [(Purpose::Training, "d:train_sft"), (Purpose::HeldOut, "d:test_sft")]
        {
            let splits = ["extra", "test_sft", "train_sft"].map(|split| (split.into(), Vec::new()));
            let refusal = take_split(splits.into(), None, purpose, "d").unwrap_err();
            assert!(refusal.to_string().ends_with(example), "{refusal}");
        }
    }
}
