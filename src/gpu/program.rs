//! All that a driver is given to compile one shader, as plain data that another process can read.

use serde::{Deserialize, Serialize};

/// A shader in the form in which Motley hands it on.
#[derive(Serialize, Deserialize)]
pub enum ShaderCode {
    /// A Vulkan driver gets exactly these words.
    SpirV(Vec<u32>),
    /// wgpu translates this text for Metal and DX12.
    Wgsl(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct ShaderProgram {
    /// The shader's name, with the constants of its template.
    pub name: String,
    pub code: ShaderCode,
    /// For each binding in order, whether the shader may write it.
    pub writable: Vec<bool>,
    pub argument_bytes: u32,
    /// Whether WGSL gets checks of its indices and loops.
    pub is_checked: bool,
}
