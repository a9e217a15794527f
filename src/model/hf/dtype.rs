//! The number formats that weights are stored in.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// How a tensor's elements are stored in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

impl Dtype {
    pub(super) const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    pub(super) fn from_safetensors(stored: safetensors::Dtype) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.safetensors() == stored)
    }

    pub(super) fn safetensors(self) -> safetensors::Dtype {
        match self {
            Self::F32 => safetensors::Dtype::F32,
            Self::F16 => safetensors::Dtype::F16,
            Self::Bf16 => safetensors::Dtype::BF16,
        }
    }

    pub(super) fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
        }
    }

    pub(super) fn bytes(self) -> usize {
        self.safetensors().bitsize() / 8
    }

    /// What a value becomes when it is stored.
    pub fn rounded(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    /// Appends the values of little-endian elements.
    pub(super) fn decode(self, bytes: &[u8], values: &mut Vec<f32>) {
        let (words, halves) = (bytes.as_chunks().0.iter(), bytes.as_chunks().0.iter());
        match self {
            Self::F32 => values.extend(words.map(|&word| f32::from_le_bytes(word))),
            Self::F16 => values.extend(halves.map(|&half| f16::from_le_bytes(half).to_f32())),
            Self::Bf16 => values.extend(halves.map(|&half| bf16::from_le_bytes(half).to_f32())),
        }
    }

    /// Little-endian elements, rounded to nearest even, or the first value that has no finite one.
    pub(super) fn encode(self, values: &[f32]) -> Result<Vec<u8>, f32> {
        fn each<const N: usize>(
            values: &[f32],
            narrow: impl Fn(f32) -> (bool, [u8; N]),
        ) -> Result<Vec<u8>, f32> {
            let mut bytes = Vec::with_capacity(values.len() * N);
            for &value in values {
                let (true, element) = narrow(value) else { return Err(value) };
                bytes.extend(element);
            }
            Ok(bytes)
        }
        match self {
            Self::F32 => each(values, |value| (value.is_finite(), value.to_le_bytes())),
            Self::F16 => each(values, |value| {
                let narrow = f16::from_f32(value);
                (narrow.is_finite(), narrow.to_le_bytes())
            }),
            Self::Bf16 => each(values, |value| {
                let narrow = bf16::from_f32(value);
                (narrow.is_finite(), narrow.to_le_bytes())
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_has_its_known_bytes() {
        for (dtype, bytes) in [
            (Dtype::F32, &[0, 0, 0xc0, 0xbf][..]),
            (Dtype::F16, &[0, 0xbe]),
            (Dtype::Bf16, &[0xc0, 0xbf]),
        ] {
            assert_eq!(dtype.encode(&[-1.5]).unwrap(), bytes);
            let mut values = Vec::new();
            dtype.decode(bytes, &mut values);
            assert_eq!(values, [-1.5]);
        }
    }

    #[test]
    fn narrowing_rounds_to_nearest_even_and_never_to_infinity() {
        let ties = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0];
        assert_eq!(Dtype::Bf16.encode(&ties), Ok(vec![0x80, 0x3f, 0x82, 0x3f]));
        assert_eq!(Dtype::F16.encode(&[65_519.0, -65_520.0]), Err(-65_520.0));
        assert_eq!(Dtype::Bf16.encode(&[f32::MAX]), Err(f32::MAX));
        assert_eq!(Dtype::F32.encode(&[f32::INFINITY]), Err(f32::INFINITY));
    }
}
