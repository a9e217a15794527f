//! The formats of stored numbers, and the user's choice among them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::gpu::Dtype;

/// What the sixteen codes of NF4 stand for: quantiles of the normal distribution, from the QLoRA
/// paper (Dettmers et al., 2023).
pub const NF4_CODE_BOOK: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// How a matrix's numbers are stored, in row-major order. A quantised format stores them in blocks,
/// each of which holds its own scales, and may run on from one row into the next. `decode.rs` gives
/// the layout of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Format {
    Float(Dtype),
    /// bitsandbytes' 4-bit codes, with each block's scale moved in front of them.
    Nf4,
    // The rest are GGUF's, byte for byte.
    Q4_0,
    Q5_0,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
}

impl Format {
    pub const QUANTIZED: [Self; 7] =
        [Self::Nf4, Self::Q4_0, Self::Q5_0, Self::Q8_0, Self::Q4K, Self::Q5K, Self::Q6K];

    pub fn name(self) -> &'static str {
        match self {
            Self::Float(dtype) => dtype.name(),
            Self::Nf4 => "nf4",
            Self::Q4_0 => "q4_0",
            Self::Q5_0 => "q5_0",
            Self::Q8_0 => "q8_0",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
        }
    }

    /// None for a quantised format.
    pub fn dtype(self) -> Option<Dtype> {
        if let Self::Float(dtype) = self { Some(dtype) } else { None }
    }

    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::Float(_))
    }

    /// How many numbers a block holds.
    pub fn block_len(self) -> usize {
        match self {
            Self::Float(_) => 1,
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => 32,
            Self::Nf4 => 64,
            Self::Q4K | Self::Q5K | Self::Q6K => 256,
        }
    }

    pub fn block_bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::Nf4 => 36,
            Self::Q4_0 => 18,
            Self::Q5_0 => 22,
            Self::Q8_0 => 34,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// The bytes of `count` numbers. A last block that is not full takes as many as the others.
    pub fn bytes(self, count: usize) -> usize {
        count.div_ceil(self.block_len()) * self.block_bytes()
    }

    /// The bytes of the blocks that hold `numbers`, which must start at a block.
    pub fn byte_range(self, numbers: &Range<usize>) -> Range<usize> {
        assert!(numbers.start.is_multiple_of(self.block_len()), "{numbers:?} start in a block");
        self.bytes(numbers.start)..self.bytes(numbers.end)
    }
}

/// Whether a frozen base is stored in fewer bits. That changes what is computed, so Motley never
/// chooses it by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantize {
    /// As a stored adapter was trained on it, or else as the model's files have it.
    #[default]
    Auto,
    /// Not quantised. Quantised files are decoded as they load.
    Off,
    /// The layers' matrices take 4.5 bits a number, in bitsandbytes' NF4.
    Nf4,
    /// The layers' matrices take 8.5 bits a number, in GGUF's Q8_0.
    Q8,
}

impl Quantize {
    /// The format that the layers' matrices are converted to, if any.
    pub(crate) fn format(self) -> Option<Format> {
        match self {
            Self::Auto | Self::Off => None,
            Self::Nf4 => Some(Format::Nf4),
            Self::Q8 => Some(Format::Q8_0),
        }
    }
}
