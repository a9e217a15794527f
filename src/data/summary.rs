//! The counts of a data set, and the line that reports them.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::notes::RowNotes;
use crate::setting::OBJECTIVE;

/// The counts of a data set as it will be trained, shown as one line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct DataSummary {
    /// The forms of the files in words, without repeats, in the order of the files.
    pub(super) forms: Vec<String>,
    pub(super) seq_len: usize,
    #[serde(flatten)]
    pub(super) counts: ExampleCounts,
    #[serde(flatten)]
    pub(super) notes: RowNotes,
    pub(super) skipped_rows: u64,
    /// Where the first skipped row is, and what is wrong with it.
    pub(super) first_skipped: Option<String>,
    /// In words: the files of each folder, glob or data set, and the share of each weighted source.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) sources: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ExampleCounts {
    pub examples: u64,
    /// How many of them are preference pairs, of two sequences each.
    pub pairs: u64,
    /// The number of tokens after truncation, start and end tokens included.
    pub tokens: u64,
    pub trained_tokens: u64,
    pub truncated_rows: u64,
    /// How many trained tokens were lost to truncation.
    pub lost_tokens: u64,
    pub untrained_rows: u64,
    /// The number of tokens in the longest sequence.
    pub longest: u64,
}

impl ExampleCounts {
    /// In an example, or in one side of a pair.
    pub fn mean_tokens(&self) -> f64 {
        self.tokens as f64 / (self.examples + self.pairs) as f64
    }
}

impl std::ops::AddAssign for ExampleCounts {
    fn add_assign(&mut self, other: Self) {
        self.examples += other.examples;
        self.pairs += other.pairs;
        self.tokens += other.tokens;
        self.trained_tokens += other.trained_tokens;
        self.truncated_rows += other.truncated_rows;
        self.lost_tokens += other.lost_tokens;
        self.untrained_rows += other.untrained_rows;
        self.longest = self.longest.max(other.longest);
    }
}

impl DataSummary {
    pub fn mean_tokens(&self) -> f64 {
        self.counts.mean_tokens()
    }

    pub fn has_pairs(&self) -> bool {
        self.counts.pairs > 0
    }

    /// The length that examples were cut to.
    pub fn seq_len(&self) -> usize {
        self.seq_len
    }

    pub fn renamed_fields(&self) -> impl Iterator<Item = &str> {
        self.notes.renamed_fields.iter().map(String::as_str)
    }

    pub fn most_tokens(&self) -> usize {
        self.counts.longest as usize
    }
}

impl fmt::Display for DataSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ExampleCounts {
            examples, tokens, trained_tokens, truncated_rows, untrained_rows, ..
        } = self.counts;
        write!(
            f,
            "{}: {}, {}, {} trained",
            self.forms.join(" and "),
            counted(examples, if self.has_pairs() { "pair" } else { "example" }),
            counted(tokens, "token"),
            HumanCount(trained_tokens)
        )?;
        if truncated_rows > 0 {
            write!(f, "; {} truncated to {} tokens", counted(truncated_rows, "row"), self.seq_len)?;
            write!(f, ", which loses {}", counted(self.counts.lost_tokens, "trained token"))?;
        }
        if untrained_rows > 0 {
            write!(f, "; {} with nothing to train", counted(untrained_rows, "row"))?;
        }
        let RowNotes { unused_fields, dropped_reasoning, empty_answers, .. } = &self.notes;
        if *empty_answers > 0 {
            write!(f, "; {} not trained", counted(*empty_answers, "empty answer"))?;
        }
        if *dropped_reasoning > 0 {
            let answers = counted(*dropped_reasoning, "answer");
            write!(f, "; the template drops the reasoning of {answers}")?;
        }
        if !unused_fields.is_empty() {
            let names: Vec<_> = unused_fields.iter().map(|name| format!("{name:?}")).collect();
            write!(f, "; fields not used: {}", names.join(", "))?;
        }
        // Rows with a chat and a pair, as UltraFeedback's, are published for either use.
        if unused_fields.iter().any(|name| name.eq_ignore_ascii_case("rejected")) {
            write!(f, "; only the chosen answers count, and {OBJECTIVE} dpo would take the pairs")?;
        }
        if let Some(first) = &self.first_skipped {
            write!(
                f,
                "; {} skipped, starting with {first}",
                counted(self.skipped_rows, "bad row")
            )?;
        }
        self.sources.iter().try_for_each(|source| write!(f, "; {source}"))
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}
