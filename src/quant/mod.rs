//! The formats in which a matrix's numbers are stored, from f32 down to blocks of 4-bit codes.
//!
//! `format` names them, and gives their sizes. `decode` and `encode` convert on the host, and
//! `shaders/decode.wgsl` decodes on a device.

mod decode;
mod encode;
mod finite;
mod format;
mod samples;
mod values;

pub use format::{Format, NF4_CODE_BOOK, Quantize};
pub use values::{EncodedValues, largest_magnitude};
