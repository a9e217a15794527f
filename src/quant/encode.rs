//! From numbers to stored bytes, for the formats that Motley converts to.

use half::f16;
use rayon::prelude::*;

use super::format::{Format, NF4_CODE_BOOK};
use super::values::largest_magnitude;

/// The fewest blocks that are worth a task of their own.
const BLOCKS_PER_TASK: usize = 1024;

impl Format {
    /// Stores `values`, and fills a last block with zeros. Of the quantised formats it takes only
    /// NF4 and Q8_0, and gives the codes that bitsandbytes and llama.cpp give.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let encode_block = match self {
            Self::Float(dtype) => return dtype.encode(values),
            Self::Nf4 => nf4,
            Self::Q8_0 => q8_0,
            _ => unreachable!("nothing is converted to {self:?}"),
        };
        let mut bytes = vec![0; self.bytes(values.len())];
        let blocks = values.par_chunks(self.block_len()).with_min_len(BLOCKS_PER_TASK);
        blocks
            .zip(bytes.par_chunks_mut(self.block_bytes()))
            .for_each(|(values, block)| encode_block(values, block));
        bytes
    }
}

fn nf4(values: &[f32], block: &mut [u8]) {
    let scale = largest_magnitude(values);
    let factor = scale.max(1e-38).recip();
    let mut scaled = [0.0; 64];
    scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * factor);
    // The nearest code is the number of midpoints below a value, which a CPU counts in vectors.
    let mut codes = [0_u32; 64];
    for pair in NF4_CODE_BOOK.windows(2) {
        let midpoint = (pair[0] + pair[1]) / 2.0;
        codes.iter_mut().zip(scaled).for_each(|(code, value)| *code += u32::from(value > midpoint));
    }
    block[..4].copy_from_slice(&scale.to_le_bytes());
    for (byte, pair) in block[4..].iter_mut().zip(codes.chunks_exact(2)) {
        *byte = (pair[0] << 4 | pair[1]) as u8;
    }
}

fn q8_0(values: &[f32], block: &mut [u8]) {
    let scale = largest_magnitude(values) / 127.0;
    let factor = if scale > 0.0 { scale.recip() } else { 0.0 };
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (byte, value) in block[2..].iter_mut().zip(values) {
        *byte = ((value * factor).round() as i8).cast_unsigned();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nf4_takes_the_nearest_code_and_puts_the_first_in_the_high_half() {
        let bytes = Format::Nf4.encode(&[-2.0, 1.0, 0.07, 0.09, 1.8]);
        assert_eq!(bytes[..8], [0, 0, 0, 0x40, 0x0c, 0x78, 0xf7, 0x77]);
        let decoded = Format::Nf4.decode(&bytes);
        assert_eq!(decoded[..6], [0, 12, 7, 8, 15, 7].map(|code| 2.0 * NF4_CODE_BOOK[code]));
    }

    #[test]
    fn q8_rounds_to_a_127th_of_each_blocks_largest_number() {
        let mut values = vec![0.0; 34];
        values[..3].copy_from_slice(&[-127.0, 2.5, 0.4]);
        values[32..].copy_from_slice(&[254.0, -4.9]);
        let decoded = Format::Q8_0.decode(&Format::Q8_0.encode(&values));
        assert_eq!(decoded[..3], [-127.0, 3.0, 0.0]);
        assert_eq!(decoded[32..35], [254.0, -4.0, 0.0]);
    }

    #[test]
    fn a_block_of_zeros_stays_zero() {
        for format in [Format::Nf4, Format::Q8_0] {
            assert_eq!(format.decode(&format.encode(&[0.0; 64])), [0.0; 64]);
        }
    }
}
