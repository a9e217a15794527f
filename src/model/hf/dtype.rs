//! What weight files need to know about a floating-point format.

use half::{bf16, f16};

use crate::gpu::Dtype;

pub(super) fn from_safetensors(stored: safetensors::Dtype) -> Option<Dtype> {
    Dtype::ALL.into_iter().find(|&dtype| to_safetensors(dtype) == stored)
}

pub(super) fn to_safetensors(dtype: Dtype) -> safetensors::Dtype {
    match dtype {
        Dtype::F32 => safetensors::Dtype::F32,
        Dtype::F16 => safetensors::Dtype::F16,
        Dtype::Bf16 => safetensors::Dtype::BF16,
    }
}

/// The name that `config.json` has for the format.
pub(super) fn torch_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::F32 => "float32",
        Dtype::F16 => "float16",
        Dtype::Bf16 => "bfloat16",
    }
}

/// What `value` becomes when it is stored as `dtype`.
pub fn rounded(dtype: Dtype, value: f32) -> f32 {
    match dtype {
        Dtype::F32 => value,
        Dtype::F16 => f16::from_f32(value).to_f32(),
        Dtype::Bf16 => bf16::from_f32(value).to_f32(),
    }
}

/// Encodes `values` as `dtype`, or returns the first of them that would not be finite.
pub(super) fn encode_finite(dtype: Dtype, values: &[f32]) -> Result<Vec<u8>, f32> {
    let bytes = dtype.encode(values);
    match dtype.decode(&bytes).iter().position(|stored| !stored.is_finite()) {
        Some(index) => Err(values[index]),
        None => Ok(bytes),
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
            assert_eq!(encode_finite(dtype, &[-1.5]).unwrap(), bytes);
            assert_eq!(dtype.decode(bytes), [-1.5]);
        }
    }

    #[test]
    fn narrowing_rounds_to_nearest_even_and_never_to_infinity() {
        let ties = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0];
        assert_eq!(encode_finite(Dtype::Bf16, &ties), Ok(vec![0x80, 0x3f, 0x82, 0x3f]));
        assert_eq!(encode_finite(Dtype::F16, &[65_519.0, -65_520.0]), Err(-65_520.0));
        assert_eq!(encode_finite(Dtype::Bf16, &[f32::MAX]), Err(f32::MAX));
        assert_eq!(encode_finite(Dtype::F32, &[f32::INFINITY]), Err(f32::INFINITY));
    }
}
