//! What was left unused while rows were read, for the summary.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The most unused fields that are listed. Each row may have keys of its own, which would fill the
/// memory and the screen.
const MAX_NAMES: usize = 40;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowNotes {
    /// The fields that were not read, because they are harmless or the user left them out.
    pub unused_fields: BTreeSet<String>,
    /// The file's names for the fields that the user has renamed.
    pub renamed_fields: BTreeSet<String>,
    /// How many answers had their reasoning dropped by the template.
    pub dropped_reasoning: u64,
    /// How many answers were empty. They are not trained, since they would teach the model to say
    /// nothing.
    pub empty_answers: u64,
}

impl RowNotes {
    pub fn note_unused(&mut self, name: &str) {
        if self.unused_fields.len() < MAX_NAMES {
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
