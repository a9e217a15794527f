//! Settings as plain data with defaults: what a user asks for, before any file or device is opened.
//!
//! [`Settings`] says how to train. [`RunSettings`] adds the model, the data, the run's folder and the
//! hosts. `file` reads and writes them as TOML, and `resume` compares them with those of a stored run.

mod choices;
mod file;
mod hosts;
mod limits;
pub mod other_trainers;
mod paths;
mod resolve;
mod resume;
mod run;
mod schedule_source;
pub mod spelling;
mod take_over;
#[cfg(test)]
mod tests;
mod training;

pub use choices::{
    CutDtype, Interval, LossScale, ObjectiveKind, Optimizer, Precision, Switch, Transport,
};
pub use file::ConfigFile;
pub use hosts::{HostSettings, JoinSettings};
pub use paths::{CONFIG, METRICS, PLAN, run_of};
pub use resume::{quoted_path, resume_arguments};
pub use run::{RowSettings, RunSettings};
pub use schedule_source::ScheduleSource;
pub use training::Settings;
