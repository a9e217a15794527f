//! Motley trains transformer language models on whatever GPUs people have: NVIDIA, AMD, Intel and
//! Apple, with a graphics driver as the only prerequisite.
//!
//! ```no_run
//! use motley::{Data, Lora, Model, Settings, Trainer};
//!
//! motley::isolate_shader_compiler();
//! let mut settings = Settings::default();
//! settings.steps = Some(100);
//! let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct")?.with_lora(&Lora::new(16))?;
//! let data = Data::open(&["chats.jsonl"], &model, &settings)?;
//! let mut trainer = Trainer::new(model, &settings)?;
//! trainer.train(data.batches(), |record| {
//!     println!("step {}: loss {:?}", record.step, record.loss);
//!     Ok(())
//! })?;
//! trainer.export("adapter", None)?;
//! # Ok::<(), motley::Error>(())
//! ```
//!
//! | Your own | Start from |
//! |---|---|
//! | Model | [`Model::new`]. It is written forward only, on a [`Tape`], and runs under every layout |
//! | Loss | [`Tape::add_loss`], [`Tape::targets`] |
//! | WGSL operation | [`Function`] |
//! | Loss scaler | [`LossScaler`] |
//! | Learning rate | [`Trainer::set_learning_rate`] |
//! | Pipeline schedule | [`Schedule`] |
//!
//! Some types implement traits of clap and serde for Motley's own command line and messages. Those
//! are not part of the API, except that a [`StepRecord`] is written as a line of `metrics.jsonl`.
//! Downloads and tuning report their progress on standard error.

mod autograd;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod console;
mod data;
mod delimited;
mod durable;
mod error;
mod events;
mod faults;
mod folders;
mod gpu;
mod held_folder;
mod ids;
mod kernels;
mod model;
mod optim;
mod planner;
mod report;
mod schedule;
mod setting;
mod text_file;
mod threads;
mod timeline_svg;
mod wire;
mod worker;

pub use autograd::{Parameter, Place, Tape, Value};
pub use cluster::{
    Data, Float, Gradients, LossScale, Optimizer, Precision, ScheduleSource, Settings, Switch,
    Trainer, Transport,
};
pub use data::Example;
pub use error::{Error, ErrorKind, Result};
pub use events::{Event, LongTask, StepRecord, Warning, set_event_sink};
pub use gpu::isolate_shader_compiler;
pub use ids::{Microbatch, Replica, Stage, Step};
pub use kernels::{Axis, Function, Heads, KernelMode, Rotary};
pub use model::{Lora, Model};
pub use optim::{Decay, LossScaler};
pub use schedule::{Action, Schedule, Work};
pub use worker::GradSync;
