//! Some numbers on the host, in the format that they are stored or sent in.

use bytes::Bytes;

use super::format::Format;
use crate::gpu::Dtype;

pub struct EncodedValues {
    pub format: Format,
    pub bytes: Bytes,
}

impl EncodedValues {
    pub fn new(format: Format, values: &[f32]) -> Self {
        Self { format, bytes: format.encode(values).into() }
    }

    /// Its `count` numbers, without those that only fill its last block.
    pub fn decode(&self, count: usize) -> Vec<f32> {
        let mut values = self.format.decode(&self.bytes);
        values.truncate(count);
        values
    }

    /// Numbers in f32 take half the bytes if that loses no bit of any.
    pub fn narrowed(self) -> Self {
        if self.format != Format::Float(Dtype::F32) {
            return self;
        }
        let is_lossless = |dtype: &Dtype| {
            self.bytes.chunks(1 << 16).all(|part| {
                Dtype::F32.encode(&dtype.decode(&dtype.encode(&Dtype::F32.decode(part)))) == part
            })
        };
        match [Dtype::Bf16, Dtype::F16].into_iter().find(is_lossless) {
            Some(dtype) => Self::new(Format::Float(dtype), &Dtype::F32.decode(&self.bytes)),
            None => self,
        }
    }
}

/// The largest absolute value, which is NaN if any is.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    // The bits of non-negative floats are ordered as the numbers are.
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_take_half_the_bytes_only_if_no_bit_is_lost() {
        let narrowest = |values: &[f32]| {
            EncodedValues::new(Format::Float(Dtype::F32), values).narrowed().format
        };
        assert_eq!(narrowest(&[1.0, -0.0, 2f32.powi(100)]), Format::Float(Dtype::Bf16));
        assert_eq!(narrowest(&[1.0, 1.0 + 2f32.powi(-10)]), Format::Float(Dtype::F16));
        let mut values = vec![1.0; 50_000];
        values.extend([2f32.powi(100), 1.0 + 2f32.powi(-10)]);
        assert_eq!(narrowest(&values), Format::Float(Dtype::F32));
    }
}
