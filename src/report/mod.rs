//! What a run tells people and their tools.

mod history;
mod metrics;
mod outputs;
mod page;
mod progress;
mod series;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trace;
mod usage;

pub use outputs::{About, OUTPUT_NAMES, Outputs};
