//! What the reading of rows has left aside, for the report.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Rows may have keys of their own, such as ids, which would fill the memory and the screen.
const MOST_NAMES: usize = 40;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notes {
    /// Those that are harmless, and those that the user left out.
    pub unused_fields: BTreeSet<String>,
    /// Those that the user has renamed, by the file's names.
    pub renamed_fields: BTreeSet<String>,
    /// Answers whose reasoning the template drops.
    pub dropped_reasoning: u64,
    /// They are context only, as they would teach the model to say nothing.
    pub empty_answers: u64,
}

impl Notes {
    pub fn note_unused(&mut self, name: &str) {
        if self.unused_fields.len() < MOST_NAMES {
            self.unused_fields.insert(format!("{name:.60}"));
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.unused_fields.iter().for_each(|name| self.note_unused(name));
        self.renamed_fields.extend(other.renamed_fields.iter().cloned());
        self.dropped_reasoning += other.dropped_reasoning;
        self.empty_answers += other.empty_answers;
    }
}
