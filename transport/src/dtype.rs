//! The floating-point formats of tensors, and the host's arithmetic on them.

use std::fmt;

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_collect_to_vec};
use bytes::Buf;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

const _: () = assert!(cfg!(target_endian = "little"), "values travel as little-endian bytes");

/// A floating-point format, on a device, on the wire or in a file. Values are stored little-endian
/// at any alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision, whose largest value is 65504.
    F16,
    /// The upper half of an f32, which has the range of f32 and is coarser than f16.
    Bf16,
}

impl Dtype {
    /// Every format.
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    /// The lowercase name, such as `bf16`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    /// The size of one value in bytes.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Rounds `values` to this format, to nearest with ties to even, and returns their bytes. A value
    /// beyond the format's range becomes infinite.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => cast_slice(values).to_vec(),
            Self::F16 => cast_slice(&Vec::<f16>::from_f32_slice(values)).to_vec(),
            Self::Bf16 => cast_slice(&Vec::<bf16>::from_f32_slice(values)).to_vec(),
        }
    }

    /// The values that `bytes` hold in this format.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => pod_collect_to_vec(bytes),
            Self::F16 => pod_collect_to_vec::<u8, f16>(bytes).to_f32_vec(),
            Self::Bf16 => pod_collect_to_vec::<u8, bf16>(bytes).to_f32_vec(),
        }
    }

    /// Adds `addend` to `sum` in f32, clamps to the finite range and rounds to nearest. Returns
    /// whether any value was clamped, as infinities and NaNs are.
    ///
    /// The addend is read where it lies, and its chunks may end in the middle of a value.
    #[must_use]
    pub(crate) fn accumulate(self, sum: &mut [u8], addend: impl Buf) -> bool {
        assert_eq!(addend.remaining(), sum.len(), "unequal addends");
        match self {
            Self::F32 => accumulate_wide(sum, addend) && self.clamp(sum),
            Self::F16 => accumulate::<f16>(sum, addend),
            Self::Bf16 => accumulate::<bf16>(sum, addend),
        }
    }

    /// Replaces infinities and NaNs by the largest value of their sign. Returns whether there were any.
    #[must_use]
    pub(crate) fn clamp(self, values: &mut [u8]) -> bool {
        match self {
            Self::F32 => clamp_stored(values, f32::MAX.to_le_bytes()),
            Self::F16 => clamp_stored(values, f16::MAX.to_le_bytes()),
            Self::Bf16 => clamp_stored(values, bf16::MAX.to_le_bytes()),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Values are staged in blocks that fit the L1 cache. That aligns them, and lets `half` convert
/// whole slices with the CPU's vector instructions.
const BLOCK: usize = 1024;

/// A 16-bit format, which is widened to f32 for arithmetic.
trait HalfFloat: Pod {
    /// The largest finite value.
    const LIMIT: f32;
    fn widen(narrow: &[Self], wide: &mut [f32]);
    fn narrow(wide: &[f32], narrow: &mut [Self]);
}

impl HalfFloat for f16 {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    fn widen(narrow: &[Self], wide: &mut [f32]) {
        narrow.convert_to_f32_slice(wide);
    }
    fn narrow(wide: &[f32], narrow: &mut [Self]) {
        narrow.convert_from_f32_slice(wide);
    }
}

impl HalfFloat for bf16 {
    const LIMIT: f32 = bf16::MAX.to_f32_const();
    // `half` branches on NaN here, which stops vectorisation. Clamping has removed any NaN.
    fn widen(narrow: &[Self], wide: &mut [f32]) {
        for (wide, narrow) in wide.iter_mut().zip(narrow) {
            *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
        }
    }
    fn narrow(wide: &[f32], narrow: &mut [Self]) {
        for (narrow, wide) in narrow.iter_mut().zip(wide) {
            let bits = wide.to_bits();
            let odd = (bits >> 16) & 1;
            *narrow = bf16::from_bits(((bits + 0x7fff + odd) >> 16) as u16);
        }
    }
}

fn accumulate<T: HalfFloat>(sum: &mut [u8], mut addend: impl Buf) -> bool {
    let mut staged = [T::zeroed(); BLOCK];
    let mut totals = [0.0; BLOCK];
    let mut terms = [0.0; BLOCK];
    let mut overflow = false;

    for block in sum.chunks_mut(BLOCK * size_of::<T>()) {
        let count = block.len() / size_of::<T>();
        let staged = &mut staged[..count];
        let totals = &mut totals[..count];
        cast_slice_mut(staged).copy_from_slice(block);
        T::widen(staged, totals);
        addend.copy_to_slice(cast_slice_mut(staged));
        T::widen(staged, &mut terms[..count]);
        totals.iter_mut().zip(&terms).for_each(|(total, term)| *total += term);
        overflow |= clamp(totals, T::LIMIT);
        T::narrow(totals, staged);
        block.copy_from_slice(cast_slice(staged));
    }
    overflow
}

/// Adds f32, which takes one pass since nothing has to be converted. Returns whether any sum is not
/// finite.
fn accumulate_wide(sum: &mut [u8], mut addend: impl Buf) -> bool {
    let mut left = sum.as_chunks_mut().0;
    let mut overflow = false;
    while !left.is_empty() {
        let added = match addend.chunk().as_chunks().0 {
            // This value lies in two chunks, or more.
            [] => {
                overflow |= add_wide(left, &[addend.get_f32_le().to_le_bytes()]);
                1
            }
            terms => {
                overflow |= add_wide(left, terms);
                let count = terms.len();
                addend.advance(count * size_of::<f32>());
                count
            }
        };
        left = &mut left[added..];
    }
    overflow
}

/// Adds `terms` to as many of the first `totals`.
fn add_wide(totals: &mut [[u8; 4]], terms: &[[u8; 4]]) -> bool {
    let mut overflow = false;
    for (total, term) in totals.iter_mut().zip(terms) {
        let value = f32::from_le_bytes(*total) + f32::from_le_bytes(*term);
        overflow |= exceeds(value, f32::MAX);
        *total = value.to_le_bytes();
    }
    overflow
}

/// Clamps values of `N` bytes to `limit` without converting them. In every format the last two bytes
/// hold the sign and the exponent, and so tell whether a value is finite.
fn clamp_stored<const N: usize>(values: &mut [u8], limit: [u8; N]) -> bool {
    const SIGN: u8 = 0x80;
    let size = |value: &[u8; N]| i16::from_le_bytes([value[N - 2], value[N - 1]]) & i16::MAX;
    let is_beyond = |value: &[u8; N]| size(value) > size(&limit);
    let values = values.as_chunks_mut::<N>().0;
    // Without an early exit, the scan vectorises.
    let overflow = values.iter().fold(false, |any, value| any | is_beyond(value));
    if overflow {
        for value in values.iter_mut().filter(|value| is_beyond(value)) {
            let sign = value[N - 1] & SIGN;
            *value = limit;
            value[N - 1] |= sign;
        }
    }
    overflow
}

/// Compared as integers, infinity and NaN lie above every finite magnitude.
fn exceeds(value: f32, limit: f32) -> bool {
    value.abs().to_bits().cast_signed() > limit.to_bits().cast_signed()
}

fn clamp(values: &mut [f32], limit: f32) -> bool {
    // Without an early exit, the scan vectorises.
    let overflow = values.iter().fold(false, |any, &value| any | exceeds(value, limit));
    if overflow {
        for value in values.iter_mut().filter(|value| exceeds(**value, limit)) {
            *value = limit.copysign(*value);
        }
    }
    overflow
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::ChunkedMessage;

    fn add<T: Pod>(dtype: Dtype, mut sum: T, addend: T) -> (T, bool) {
        let overflow =
            dtype.accumulate(bytemuck::bytes_of_mut(&mut sum), bytemuck::bytes_of(&addend));
        (sum, overflow)
    }

    #[test]
    fn ties_round_to_even() {
        let half = f16::from_f32;
        let brain = bf16::from_f32;
        assert_eq!(add(Dtype::F16, half(2048.0), half(1.0)), (half(2048.0), false));
        assert_eq!(add(Dtype::F16, half(2048.0), half(3.0)), (half(2052.0), false));
        assert_eq!(add(Dtype::Bf16, brain(256.0), brain(1.0)), (brain(256.0), false));
        assert_eq!(add(Dtype::Bf16, brain(256.0), brain(3.0)), (brain(260.0), false));
    }

    #[test]
    fn overflow_is_found_before_rounding_could_hide_it() {
        assert_eq!(add(Dtype::F16, f16::MAX, f16::ZERO), (f16::MAX, false));
        assert_eq!(add(Dtype::F16, f16::MAX, f16::ONE), (f16::MAX, true));
        assert_eq!(add(Dtype::F16, f16::MIN, f16::MIN), (f16::MIN, true));
        assert_eq!(add(Dtype::Bf16, bf16::MAX, bf16::from_f32(1e33)), (bf16::MAX, true));
        assert_eq!(add(Dtype::F32, f32::MAX, f32::MAX), (f32::MAX, true));
    }

    #[test]
    fn an_addend_adds_the_same_however_it_is_cut_into_chunks() {
        let values: Vec<_> = (0..1500).map(|index| index as f32 / 7.0).collect();
        for dtype in Dtype::ALL {
            let addend = bytes::Bytes::from(dtype.encode(&[&values[1..], &[f32::NAN]].concat()));
            let mut expected = dtype.encode(&values);
            assert!(dtype.accumulate(&mut expected, &addend[..]));
            for chunk_bytes in [1, 3, 6, 1201] {
                let mut chunked = ChunkedMessage::default();
                addend.chunks(chunk_bytes).for_each(|chunk| chunked.push(addend.slice_ref(chunk)));
                let mut sum = dtype.encode(&values);
                assert!(dtype.accumulate(&mut sum, chunked));
                assert_eq!(sum, expected, "{dtype} in chunks of {chunk_bytes}");
            }
        }
    }

    #[test]
    fn clamping_changes_only_what_is_not_finite() {
        for (dtype, limit) in Dtype::ALL.into_iter().zip([f32::MAX, f16::LIMIT, bf16::LIMIT]) {
            let finite = dtype.encode(&[limit, -limit, -0.0, 1e-7]);
            let mut values = finite.clone();
            assert!(!dtype.clamp(&mut values));
            values.extend(dtype.encode(&[f32::INFINITY, f32::NEG_INFINITY, f32::NAN]));
            assert!(dtype.clamp(&mut values));
            assert_eq!(values, [finite, dtype.encode(&[limit, -limit, limit])].concat());
        }
    }

    #[test]
    fn every_f16_adds_as_the_scalar_rule_says_at_an_odd_address() {
        let values: Vec<f16> = (0..=u16::MAX).chain(0..5).map(f16::from_bits).collect();
        let addends: Vec<f16> = values.iter().map(|v| f16::from_bits(v.to_bits() / 3)).collect();
        let shifted = |values: &[f16]| [&[0u8], cast_slice(values)].concat();
        let mut sum = shifted(&values);

        assert!(Dtype::F16.accumulate(&mut sum[1..], &shifted(&addends)[1..]));

        let sums: Vec<f16> = bytemuck::pod_collect_to_vec(&sum[1..]);
        for ((value, addend), sum) in values.iter().zip(addends).zip(sums) {
            let exact = value.to_f32() + addend.to_f32();
            if exact.is_nan() {
                assert_eq!(sum.to_f32().abs(), 65504.0);
            } else {
                assert_eq!(sum, f16::from_f32(exact.clamp(-65504.0, 65504.0)));
            }
        }
    }
}
