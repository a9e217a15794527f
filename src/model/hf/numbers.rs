//! Numbers in JSON files that are checked against their range while they are deserialised.

use serde::Deserialize;
use serde_json::Value;

/// An integer from 1 to `MAX`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct UpTo<const MAX: usize>(usize);

impl<const MAX: usize> UpTo<MAX> {
    pub fn get(self) -> usize {
        self.0
    }
}

impl<const MAX: usize> TryFrom<Value> for UpTo<MAX> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_u64() {
            Some(number) if (1..=MAX as u64).contains(&number) => Ok(Self(number as usize)),
            _ => Err(format!(
                "{:.80} is not an integer from 1 to {MAX}, in plain digits",
                value.to_string()
            )),
        }
    }
}

/// A number that is above zero and finite, also as an f32.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Positive(f64);

impl Positive {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Positive {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        if number > 0.0 && (number as f32).is_normal() {
            Ok(Self(number))
        } else {
            Err(format!("{number:?} is not a positive number in the range of f32"))
        }
    }
}
