//! The files through which people and their tools follow a run.

mod description;
mod history;
mod metrics;
mod outputs;
mod page;
mod series;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trace;
mod usage;

pub use description::RunDescription;
pub use outputs::{OUTPUT_NAMES, Outputs};
