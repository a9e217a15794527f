//! Models: named parameters, and layers written forward only. A model knows nothing of devices,
//! stages or replicas.
//!
//! `definition` has [`Model`] itself. `open` makes one from a Hugging Face folder: `hf` reads the
//! files, `gguf` presents a GGUF file as such a folder, and `families` turns the config into layers.
//! Each other file adds one ability to `Model`.

mod balance_loss;
pub mod blueprint;
mod config;
mod cost;
mod definition;
mod dry_run;
mod earlier_result;
mod experts;
mod export;
mod families;
mod generate;
mod gguf;
pub mod hf;
mod identity;
mod initial_values;
mod layer_scalars;
mod likeness;
mod linear;
mod lora;
mod merge;
mod objective;
mod on_device;
mod open;
mod origin;
mod parameter;
mod quantize;
mod random_values;
mod result;
mod row_ranges;
mod segment;
mod token_table;
mod untrained_tokens;
mod vocabulary;

pub(crate) use balance_loss::BalanceLoss;
pub use config::{Config, RotaryConfig};
pub(crate) use cost::{LayerCost, Mixing};
pub(crate) use definition::Layer;
pub use definition::Model;
pub(crate) use experts::ExpertMlp;
pub use generate::{Generator, MemoryNeeds, Sampling, WeightStorage, WeightWidth};
pub(crate) use gguf::TokenizerParts;
pub use lora::Lora;
pub use objective::{Completion, Dpo, Objective, PairLoss, PairObjective};
pub(crate) use open::locate_tokenizer;
pub use open::locate_without_weights;
pub use parameter::{ParameterSpec, Role};
pub(crate) use row_ranges::RANGE_LEN;
pub use segment::Segment;
pub(crate) use vocabulary::Marker;
