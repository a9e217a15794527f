//! How reports name a kernel.

use std::fmt;

use serde::Serialize;

use crate::gpu::Dtype;

#[derive(Clone, Debug, Serialize)]
pub struct KernelLabel {
    pub kernel: String,
    /// The precision of matrix operands.
    pub precision: Dtype,
    /// The variant's name, which is empty for a kernel that has only one.
    pub variant: String,
}

impl KernelLabel {
    pub fn new(kernel: impl ToString, precision: Dtype, variant: impl ToString) -> Self {
        Self { kernel: kernel.to_string(), precision, variant: variant.to_string() }
    }

    /// Whether its text contains every one of `words`.
    pub fn holds_all(&self, words: &[String]) -> bool {
        let text = self.to_string();
        words.iter().all(|word| text.contains(word))
    }
}

impl fmt::Display for KernelLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}  {:25} {:47} ", self.precision.name(), self.kernel, self.variant)
    }
}
