//! Building the files of `shaders/` into the program.

/// A shader made of a file in `shaders/`, after the shared files that it needs. Compiled shaders
/// are told apart by name and constants, so two uses of one file with different shared files must
/// differ in their `pass`.
macro_rules! shader {
    ($name:literal $(after $($common:literal),+)?) => {
        $crate::gpu::Shader {
            name: $name,
            template: concat!(
                $($(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $common, ".wgsl")),)+)?
                include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl")),
            ),
        }
    };
}
pub(super) use shader;
