//! The files through which people and their tools follow a run.

mod changes;
mod description;
mod history;
mod metrics;
mod outputs;
mod page;
mod recorder;
mod replace;
mod series;
mod standing;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trace;
mod usage;

pub use description::RunDescription;
pub use metrics::{Evaluation, LatestMetrics, last_applied_rate, latest_metrics};
pub use outputs::{OUTPUT_NAMES, Outputs};
pub use page::page_says_running;
pub use recorder::{Recorder, STATUS, STATUS_INTERVAL, StoredStatus};
pub use standing::{Standing, export_command};
