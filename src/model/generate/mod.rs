//! Sampling tokens from a model on the devices of one host.
//!
//! Everything is computed in f32, so nothing can overflow. Only the weights take fewer bits, and
//! kernels read them as they are stored. `storage` decides their formats, a `stage` holds some
//! layers on one device, and the `generator` takes a text through all stages.

mod draw;
mod generator;
mod memory;
mod stage;
mod storage;

pub use draw::Sampling;
pub use generator::Generator;
pub use memory::MemoryNeeds;
pub use storage::{WeightStorage, WeightWidth};
