//! Motley trains transformer language models on whatever GPUs people have: NVIDIA, AMD, Intel and
//! Apple, with a graphics driver as the only prerequisite.
//!
//! ```no_run
//! use motley::{Example, Model, Settings, Trainer};
//!
//! let mut settings = Settings::default();
//! settings.steps = Some(10);
//! settings.seq_len = Some(16);
//! let mut trainer = Trainer::new(Model::open("HuggingFaceTB/SmolLM2-135M")?, &settings)?;
//! for _ in 0..10 {
//!     let record = trainer.step(&[Example::new(&[504, 2644, 2643, 335, 260, 1171])])?;
//!     println!("loss {:?}", record.loss);
//! }
//! trainer.export("tuned".as_ref(), None)?;
//! # Ok::<(), motley::Error>(())
//! ```
//!
//! A [`Model`] of your own is written forward only, on a [`Tape`], and then runs under every layout
//! and schedule.

mod autograd;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod data;
mod durable;
mod error;
mod faults;
mod folders;
mod gpu;
mod ids;
mod kernels;
mod model;
mod optim;
mod pipeline;
mod report;
mod schedule;
mod text_file;
mod threads;
mod wire;

pub use autograd::{Parameter, Place, Tape, Value};
pub use cluster::{
    Gradients, LossScale, Number, Optimizer, Precision, Settings, Switch, Trainer, Transport,
};
pub use data::Example;
pub use error::{Error, ErrorKind, Result};
pub use ids::{Microbatch, Replica, Step};
pub use kernels::{Axis, Function, Heads, Rotary};
pub use model::{Lora, Model};
pub use optim::{Decay, LossScaler};
pub use pipeline::GradSync;
pub use report::StepRecord;
