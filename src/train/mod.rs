//! The coordinator's side of a step: deal a batch, collect the workers' reports, commit.
//!
//! The `trainer` is the way in. `deal` cuts a batch into each replica's microbatches, the
//! `step_runner` has the `worker_group` run them, and `commit` decides what becomes of the step. The
//! `loader` reads a model's data, and `batches` says which `examples` each step takes.

mod batches;
mod commit;
mod data;
mod deal;
mod examples;
mod gradients;
mod loader;
mod loss_sums;
mod step_runner;
#[cfg(test)]
mod tests;
mod trainer;
mod worker_group;

pub use batches::Batches;
pub use data::Data;
pub use examples::Examples;
pub use gradients::Gradients;
pub use loader::{
    Loader, add_stop_tokens, check_seq_len, read_options, warn_of_notices, with_needed_rows,
};
pub use loss_sums::LossSums;
pub use trainer::{StartOptions, Trainer};
