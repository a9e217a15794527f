//! All that a driver is given to compile one shader, as plain data that another process can read.

use serde::{Deserialize, Serialize};

use super::ShaderCode;

#[derive(Serialize, Deserialize)]
pub(super) struct Program {
    /// The shader's, with the constants of its template.
    pub name: String,
    pub code: ShaderCode,
    /// For each binding in order, whether the shader may write it.
    pub writable: Vec<bool>,
    pub argument_bytes: u32,
    /// Whether WGSL gets checks of its indices and loops.
    pub is_checked: bool,
}
