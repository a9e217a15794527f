//! From stored bytes to numbers, on the host. Each function gives one number of one block, and
//! `shaders/decode.wgsl` follows it. All scales are little-endian.

use half::f16;

use super::format::{Format, NF4_CODE_BOOK};

impl Format {
    /// The numbers in some whole blocks.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        assert!(bytes.len().is_multiple_of(self.block_bytes()), "a block is cut short");
        match self {
            Self::Float(dtype) => dtype.decode(bytes),
            Self::Nf4 => self.decode_blocks(bytes, nf4),
            Self::Q4_0 => self.decode_blocks(bytes, q4_0),
            Self::Q5_0 => self.decode_blocks(bytes, q5_0),
            Self::Q8_0 => self.decode_blocks(bytes, q8_0),
            Self::Q4K => self.decode_blocks(bytes, q4_k),
            Self::Q5K => self.decode_blocks(bytes, q5_k),
            Self::Q6K => self.decode_blocks(bytes, q6_k),
        }
    }

    #[inline(always)]
    fn decode_blocks(self, bytes: &[u8], number: impl Fn(&[u8], usize) -> f32) -> Vec<f32> {
        let mut values = Vec::with_capacity(bytes.len() / self.block_bytes() * self.block_len());
        for block in bytes.chunks_exact(self.block_bytes()) {
            values.extend((0..self.block_len()).map(|index| number(block, index)));
        }
        values
    }
}

fn f16_at(block: &[u8], offset: usize) -> f32 {
    // The constant form is inlined, so a block's scale is converted once and not for each number.
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32_const()
}

/// The low half of `byte` if `half` is even, or else the high one.
fn nibble(byte: u8, half: usize) -> u8 {
    (byte >> (4 * (half % 2))) & 15
}

/// An f32 scale, and 32 bytes of two codes each, the first in the high half.
fn nf4(block: &[u8], index: usize) -> f32 {
    let scale = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
    NF4_CODE_BOOK[usize::from(nibble(block[4 + index / 2], index + 1))] * scale
}

/// An f16 scale, and 16 bytes whose low halves hold the first 16 codes.
fn q4_0(block: &[u8], index: usize) -> f32 {
    f16_at(block, 0) * (f32::from(nibble(block[2 + index % 16], index / 16)) - 8.0)
}

/// As Q4_0, with 4 bytes after the scale that hold each code's fifth bit.
fn q5_0(block: &[u8], index: usize) -> f32 {
    let fifth = (block[2 + index / 8] >> (index % 8)) & 1;
    let code = nibble(block[6 + index % 16], index / 16) | fifth << 4;
    f16_at(block, 0) * (f32::from(code) - 16.0)
}

/// An f16 scale, and 32 signed bytes.
fn q8_0(block: &[u8], index: usize) -> f32 {
    f16_at(block, 0) * f32::from(block[2 + index].cast_signed())
}

/// The value of a `code` in one of the eight groups of 32 of a Q4_K or Q5_K block.
///
/// Such a block starts with two f16 factors. Twelve bytes follow, with a 6-bit scale and a 6-bit
/// minimum for each group. Those of the first four groups lie in the first eight bytes, whose spare
/// bits hold the top of the other four's.
fn in_group(block: &[u8], group: usize, code: u8) -> f32 {
    let six_bits = |which: usize| {
        let own = block[4 + 4 * which + group % 4];
        if group < 4 { own & 63 } else { nibble(block[8 + group], which) | (own >> 6) << 4 }
    };
    let scale = f16_at(block, 0) * f32::from(six_bits(0));
    scale * f32::from(code) - f16_at(block, 2) * f32::from(six_bits(1))
}

/// After the scales come four runs of 32 bytes, each with the codes of two groups.
fn q4_k(block: &[u8], index: usize) -> f32 {
    let group = index / 32;
    in_group(block, group, nibble(block[16 + group / 2 * 32 + index % 32], group))
}

/// As Q4_K, with 32 bytes after the scales. Bit g of each is the fifth bit of a code of group g.
fn q5_k(block: &[u8], index: usize) -> f32 {
    let group = index / 32;
    let fifth = (block[16 + index % 32] >> group) & 1;
    in_group(block, group, nibble(block[48 + group / 2 * 32 + index % 32], group) | fifth << 4)
}

/// 128 bytes with the codes' low four bits, 64 with their high two, a signed byte that scales each
/// 16 numbers, and an f16 scale. The two halves of the block are laid out alike.
fn q6_k(block: &[u8], index: usize) -> f32 {
    let half = index / 128;
    let low = nibble(block[64 * half + index % 64], index / 64);
    let high = (block[128 + 32 * half + index % 32] >> (2 * (index / 32 % 4))) & 3;
    let scale = f16_at(block, 208) * f32::from(block[192 + index / 16].cast_signed());
    scale * (f32::from(low | high << 4) - 32.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sums are those of the `gguf` package's `dequantize`, on the same bytes.
    #[test]
    fn gguf_blocks_decode_as_the_reference_does() {
        for (format, expected) in [
            (Format::Q4_0, -103.0),
            (Format::Q5_0, 572.0),
            (Format::Q8_0, -783.0),
            (Format::Q4K, 1_052_210.0),
            (Format::Q5K, 4_733_246.0),
            (Format::Q6K, 2_527_111.5),
        ] {
            let byte = |at: usize| ((at * at + 37 * at + 11) % 251) as u8;
            let mut block: Vec<_> = (0..format.block_bytes()).map(byte).collect();
            let scales = if format == Format::Q6K { 208 } else { 0 };
            block[scales..][..2].copy_from_slice(&f16::from_f32(0.5).to_le_bytes());
            if matches!(format, Format::Q4K | Format::Q5K) {
                block[2..4].copy_from_slice(&f16::from_f32(2.0).to_le_bytes());
            }
            let weighted =
                (1..).zip(format.decode(&block)).map(|(n, x)| f64::from(n) * f64::from(x));
            assert_eq!(weighted.sum::<f64>(), expected, "{format:?}");
        }
    }
}
