//! Finding infinities and NaNs in stored bytes, without decoding them.

use super::format::Format;
use crate::gpu::Dtype;

impl Format {
    /// The index of the first of some whole blocks that holds a number which is not finite.
    pub fn first_damaged_block(self, bytes: &[u8]) -> Option<usize> {
        // Codes are small integers, so only a block's floats matter. A float is not finite if all
        // bits of its exponent are set, and those lie in its top 16.
        const F16: u16 = 0x7c00;
        const WIDE: u16 = 0x7f80;
        match self {
            Self::Float(Dtype::F16) => first_with(bytes, 2, [0], F16),
            Self::Float(Dtype::Bf16) => first_with(bytes, 2, [0], WIDE),
            Self::Float(Dtype::F32) => first_with(bytes, 4, [2], WIDE),
            Self::Nf4 => first_with(bytes, self.block_bytes(), [2], WIDE),
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => first_with(bytes, self.block_bytes(), [0], F16),
            Self::Q4K | Self::Q5K => first_with(bytes, self.block_bytes(), [0, 2], F16),
            Self::Q6K => first_with(bytes, self.block_bytes(), [208], F16),
        }
    }
}

/// The first block that has all of `bits` set in the u16 at one of `offsets`.
#[inline(always)]
fn first_with<const N: usize>(
    bytes: &[u8],
    block_bytes: usize,
    offsets: [usize; N],
    bits: u16,
) -> Option<usize> {
    let is_damaged = |block: &[u8]| {
        offsets.iter().any(|&at| u16::from_le_bytes([block[at], block[at + 1]]) & bits == bits)
    };
    let blocks = || bytes.chunks_exact(block_bytes);
    // A pass that never stops early runs in vectors, and nearly all files need no second one.
    let has_any = blocks().fold(false, |found, block| found | is_damaged(block));
    if has_any { blocks().position(is_damaged) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_damaged_exactly_if_it_decodes_to_a_number_that_is_not_finite() {
        for format in Format::QUANTIZED.into_iter().chain(Dtype::ALL.map(Format::Float)) {
            let sound = format.random_blocks(2 * format.block_len(), 0);
            for at in (format.block_bytes()..sound.len()).step_by(2) {
                for top in [0x7c00_u16, 0xff80, 0x7bff] {
                    let mut bytes = sound.clone();
                    bytes[at..at + 2].copy_from_slice(&top.to_le_bytes());
                    let is_finite = format.decode(&bytes).iter().all(|value| value.is_finite());
                    let expected = (!is_finite).then_some(1);
                    assert_eq!(format.first_damaged_block(&bytes), expected, "{format:?} {at}");
                }
            }
        }
    }
}
