//! Hugging Face model folders: finding one, reading its config and weights, and writing one.
//!
//! transformers is the specification. A folder means here what it means there, or is refused.

mod config;
mod dtype;
mod export;
mod files;
mod hub;
mod json;
mod rotary;
mod shard;
#[cfg(test)]
mod testing;
mod weights;

pub use config::LlamaConfig;
pub use dtype::Dtype;
pub use export::export;
pub use hub::locate;
pub use weights::Weights;
