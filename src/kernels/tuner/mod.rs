//! Ranking the variants of a device by timing them.

mod comparison;
mod fingerprint;
#[cfg(test)]
mod tests;
mod timed_work;
mod tune;

pub use timed_work::{SAMPLES, TimedWork, best_seconds};
pub use tune::Tuner;
