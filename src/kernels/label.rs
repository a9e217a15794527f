//! How reports name a kernel.

use std::fmt;

use serde::Serialize;

use crate::gpu::Dtype;

#[derive(Clone, Debug, Serialize)]
pub struct Label {
    pub kernel: String,
    /// Of matrix operands.
    pub precision: Dtype,
    /// Empty for a kernel that has only one.
    pub variant: String,
}

impl Label {
    pub fn new(kernel: impl ToString, precision: Dtype, variant: impl ToString) -> Self {
        Self { kernel: kernel.to_string(), precision, variant: variant.to_string() }
    }

    pub fn holds_all(&self, words: &[String]) -> bool {
        let text = self.to_string();
        words.iter().all(|word| text.contains(word))
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}  {:25} {:47} ", self.precision.name(), self.kernel, self.variant)
    }
}
