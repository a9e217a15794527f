//! Who takes part in a job, and the coordinator that leads them through it.
//!
//! `trainer` is the coordinator's side of a step, and `judge` its decision. `crew` starts and
//! watches the workers. `layout` gets a plan from `devices`, `problem` and `profile`. `job` is what a
//! run is made of, and `run` takes it from files to a model folder.

mod batches;
pub mod bench;
mod crew;
mod described;
mod devices;
mod export;
mod gradients;
mod job;
mod judge;
mod layout;
mod plan_file;
mod problem;
mod profile;
mod resolve;
mod run;
mod run_folder;
mod saver;
mod settings;
mod signals;
#[cfg(test)]
mod tests;
mod trainer;

pub use devices::{inference_kernels, open_device};
pub use export::export;
pub use gradients::Gradients;
pub use job::{Job, JobSettings};
pub use resolve::default_seq_len;
pub use run_folder::{run_of, weights_in};
pub use settings::{LossScale, Number, Optimizer, Precision, Settings, Switch, Transport};
pub use trainer::Trainer;
