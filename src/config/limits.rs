//! The ranges that numeric settings must lie in.

use std::fmt::Display;

use crate::error::{Error, Result};
use crate::setting::Setting;

/// The values that a setting may take.
pub struct Allowed<T> {
    /// Completes the sentence "it must be ...".
    description: &'static str,
    contains: fn(T) -> bool,
}

const fn allowed<T>(description: &'static str, contains: fn(T) -> bool) -> Allowed<T> {
    Allowed { description, contains }
}

pub const COUNT: Allowed<u64> =
    allowed("from 1 to 10^12", |n| (1..=1_000_000_000_000).contains(&n));
pub const COUNT_OR_ZERO: Allowed<u64> = allowed("at most 10^12", |n| n <= 1_000_000_000_000);
pub const SIZE: Allowed<usize> = allowed("from 1 to 16777216", |n| (1..=1 << 24).contains(&n));
pub const LENGTH: Allowed<usize> = allowed("from 2 to 16777216", |n| (2..=1 << 24).contains(&n));
pub const AMOUNT: Allowed<f64> = allowed("a number from 0 to 1e30", |x| (0.0..=1e30).contains(&x));
pub const POSITIVE: Allowed<f64> = allowed("above 0, and at most 1e30", |x| x > 0.0 && x <= 1e30);
pub const BETA: Allowed<f64> = allowed("at least 0 and below 1", |x| (0.0..1.0).contains(&x));
pub const FRACTION: Allowed<f64> = allowed("between 0 and 1", |x| x > 0.0 && x < 1.0);
pub const WEIGHT: Allowed<f64> = allowed("above 0, and at most 1e30", |x| x > 0.0 && x <= 1e30);
pub const SCALE: Allowed<f32> =
    allowed("a number from 1e-30 to 1e30", |x| (1e-30..=1e30).contains(&x));
pub const GROWTH: Allowed<f32> = allowed("from 1 to 65536", |x| (1.0..=65536.0).contains(&x));
pub const BACKOFF: Allowed<f32> = allowed("between 0 and 1", |x| x > 0.0 && x < 1.0);
pub const BUCKET_BYTES: Allowed<u64> =
    allowed("at least 1KiB, and at most 1EiB", |bytes| (1024..=1 << 60).contains(&bytes));
/// TOML, in which a run stores its settings, has no integer from 2^63 on.
pub const MEMORY_BYTES: Allowed<u64> = allowed("at most 1EiB", |bytes| bytes <= 1 << 60);
pub const HOSTS: Allowed<usize> = allowed("from 1 to 1024", |n| (1..=1024).contains(&n));
/// A healthy host is heard twice a second, so a shorter timeout would give up on it.
pub const HOST_TIMEOUT: Allowed<f64> =
    allowed("from 1 to 1000000 seconds", |seconds| (1.0..=1e6).contains(&seconds));

/// Refuses a value that is given and not allowed.
pub fn require<T: Display + Copy>(
    setting: Setting,
    value: impl Into<Option<T>>,
    allowed: Allowed<T>,
) -> Result<()> {
    match value.into() {
        Some(value) if !(allowed.contains)(value) => {
            Err(Error::input(format!("{setting} must be {}, not {value}", allowed.description)))
        }
        _ => Ok(()),
    }
}
