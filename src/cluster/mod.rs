//! Who takes part in a job, and the coordinator that leads them through it.
//!
//! `job` is what a run is made of, and `run` takes it from files to a model folder. `muster` chooses
//! each `layout` for the `hosts` that are there, from the `problem` and their `profile`. A `course`
//! is the run under one layout. `trainer` is the coordinator's side of a step, `judge` its decision,
//! and `crew` starts and watches the `workers`.

mod alarm;
mod batches;
pub mod bench;
mod course;
mod crew;
mod data;
mod deal;
mod described;
mod device;
mod disk_space;
mod export;
mod gradients;
mod host_memory;
mod hosts;
mod identity;
mod job;
mod job_settings;
mod judge;
mod layout;
mod muster;
mod plan_file;
mod policy;
mod precision;
mod problem;
mod profile;
mod rack;
mod relax;
mod resolve;
mod run;
mod run_folder;
mod saver;
mod schedule_source;
mod settings;
mod signals;
pub mod stored_settings;
#[cfg(test)]
mod tests;
mod throughput;
mod trainer;
mod trial;

pub use data::{Data, read_options};
pub use export::export;
pub use gradients::Gradients;
pub use hosts::{JoinSettings, default_device, join, refuse_misplaced as refuse_misplaced_ticket};
pub use job::Job;
pub use job_settings::{JobSettings, RowSettings};
pub use motley_transport::Dtype as Float;
pub use rack::{inference_kernels, open_device};
pub use run::train;
pub use run_folder::{CONFIG, run_of, weights_in};
pub use schedule_source::ScheduleSource;
pub(crate) use settings::float_parser;
pub use settings::{LossScale, Optimizer, Precision, Settings, Switch, Transport};
pub use trainer::Trainer;
