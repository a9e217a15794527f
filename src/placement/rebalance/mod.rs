//! Corrects a running plan by the times that its steps really take.
//!
//! `timing` compares each device's passes with its profile, `samples` gathers steps into stretches of
//! some seconds, and `evidence` tells a lasting difference from noise. `speeds` holds what is believed of
//! each device. The `controller` decides, and asks the `problem` what other plans there are. Nothing
//! here does I/O or reads a clock.

mod controller;
mod evidence;
mod problem;
mod samples;
mod speeds;
#[cfg(test)]
mod tests;
mod timing;

pub use controller::{Controller, Decision};
pub use problem::Problem;
