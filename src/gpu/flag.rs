//! How shaders tell the host that a tensor overflowed, how large it was, or that they cannot run.
//!
//! A flag has a word for each [`Magnitude`], which a shader sets and only the host clears. Plain
//! stores of the same value then do what would otherwise need an atomic maximum.

use serde::{Deserialize, Serialize};

/// The number of a flag on a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flag(pub(super) u32);

impl Flag {
    /// The flag of every tensor that has none of its own.
    pub const SHARED: Self = Self(0);
    /// Raised by a shader that finds itself in subgroups of another size than it was written for.
    pub(super) const WRONG_SUBGROUP_SIZE: Self = Self(1);
    const RESERVED: u32 = 2;

    /// One of the flags that callers may give to tensors, counted from 0.
    pub fn numbered(number: usize) -> Self {
        assert!(number < 1 << 22, "a flag's number must fit beside its scale");
        Self(Self::RESERVED + number as u32)
    }

    /// The number that [`numbered`](Self::numbered) was given, or None for a reserved flag.
    pub fn number(self) -> Option<usize> {
        self.0.checked_sub(Self::RESERVED).map(|number| number as usize)
    }
}

/// The size of the largest number that was stored in a tensor, before any clamping, to within a
/// factor of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Magnitude(pub(super) u8);

impl Magnitude {
    /// The smallest magnitude that does not fit f16.
    pub const OVERFLOW: Self = Self(10);
    /// Infinity or NaN.
    pub const NOT_FINITE: Self = Self(15);

    /// What a shader would report for `value`, though it reports nothing for zero.
    pub fn of(value: f32) -> Self {
        if !value.is_finite() {
            return Self::NOT_FINITE;
        }
        let biased_exponent = value.abs().to_bits() >> 23;
        let magnitude = Self((((biased_exponent + 1) / 4).clamp(26, 40) - 26) as u8);
        if value.abs() > half::f16::MAX.to_f32() {
            magnitude.max(Self::OVERFLOW)
        } else {
            magnitude
        }
    }

    /// The largest number was at least 2 to this power, and less than 16 times that. The lowest
    /// exponent, -24, also stands for all smaller numbers, and the highest finite one, 32, for all
    /// larger ones.
    pub fn exponent(self) -> i32 {
        4 * i32::from(self.0) - 24
    }

    pub fn overflows(self) -> bool {
        self >= Self::OVERFLOW
    }
}
