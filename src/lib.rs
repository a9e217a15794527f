//! Motley trains transformer language models on whatever GPUs people have: NVIDIA, AMD, Intel and
//! Apple, with a graphics driver as the only prerequisite.
//!
//! A [`Run`] does all that `motley train` does, and an [`Agent`] what `motley join` does. A [`Trainer`]
//! lets a program take its own steps, on one host:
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
//! | Loss on preference pairs | [`Objective`] |
//! | WGSL operation | [`Function`] |
//! | Loss scaler | [`LossScaler`] |
//! | Learning rate | [`Trainer::set_learning_rate`] |
//! | Pipeline schedule | [`Schedule`] |
//!
//! The library prints nothing. Progress and warnings are [`Event`]s, which go to a run's
//! [own sink](Run::on_event) or else to that of the [process](set_event_sink).
//!
//! Some types implement serde's traits for Motley's own files and messages. Those
//! are not part of the API, except that a [`StepRecord`] is written as a line of `metrics.jsonl`.

mod autograd;
mod bench;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod config;
mod data;
mod delimited;
mod durable;
mod error;
mod events;
mod faults;
mod file_content;
mod folders;
mod gpu;
mod held_folder;
mod ids;
mod kernels;
mod model;
mod optim;
mod placement;
mod planner;
mod printable;
mod profile;
mod quant;
mod ranges;
mod report;
mod run;
mod run_layout;
mod sampling;
mod schedule;
mod setting;
mod statistics;
mod status;
mod stop;
mod text_file;
mod threads;
mod timeline_svg;
mod train;
mod type_errors;
mod wire;
mod worker;

pub use autograd::{Parameter, PassInfo, Tape, Value};
pub use cluster::Agent;
pub use config::{
    CutDtype, HostSettings, Interval, JoinSettings, LossScale, ObjectiveKind, Optimizer, Precision,
    RowSettings, RunSettings, ScheduleSource, Settings, Switch, Transport,
};
pub use data::Example;
pub use error::{Error, ErrorKind, Result};
pub use events::{
    BestPlace, BestStep, ChangeCause, DeviceSpeed, Event, LongTask, PlanChange, Rewards, Score,
    StepRecord, Subject, Warning, set_event_sink,
};
pub use gpu::isolate_shader_compiler;
pub use ids::{Microbatch, Replica, Stage, Step};
pub use kernels::{Attention, Axis, Function, Heads, KernelMode, Rotary};
pub use model::{Completion, Lora, Model, Objective, PairLoss};
pub use motley_transport::Dtype as Float;
pub use optim::{Decay, LossScaler};
pub use quant::Quantize;
pub use run::{Run, RunOutcome};
pub use schedule::{Action, Schedule, Work};
pub use stop::StopToken;
pub use train::{Data, Gradients, Trainer};
pub use worker::GradSync;
