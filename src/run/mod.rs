//! A whole run, from its settings to its result.
//!
//! `builder` has the public [`Run`]. It prepares a `job`, from a `model_source` and a `data_source`,
//! and hands that to the `coordinator`, whose loop is the place to start reading. Under each layout a
//! `session` takes the steps, while its `checkpointer` saves them in the run's `folder`, as often as its
//! `cadence` says. Between steps come `plan_changes`.
//! The loss on its `held_out` data decides its `best` step.
//! A resumed run must keep its `identity`, an `extension` must not jolt its rate, and a complete one writes its `result`
//! and notes that it has `finished`.
//!
//! `forecast`, `evaluation`, `status` and `export` do the work of `motley plan`, `eval`, `status` and `export`.
//! An evaluation scores pairs against a result's `starting_model`.

mod best;
mod builder;
mod cadence;
mod checkpointer;
mod coordinator;
mod data_source;
mod disk_space;
mod evaluation;
mod export;
mod extension;
mod finished;
mod folder;
mod forecast;
mod held_out;
mod identity;
mod job;
mod model_source;
mod plan_changes;
mod reference;
mod result;
mod session;
mod starting_model;
mod status;
#[cfg(test)]
mod tests;

pub use builder::{Run, RunOutcome};
pub use evaluation::{FileLoss, evaluate};
pub use export::{ExportOptions, WantedStep, export};
pub use folder::weights_in;
pub use forecast::forecast;
pub use status::status_of;
