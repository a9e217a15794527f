//! Hugging Face model folders: finding one, reading its config and weights, and writing one.
//!
//! transformers is the specification. A folder means here what it means there, or is refused.

mod adapter;
mod companions;
mod config;
mod dtype;
mod export;
mod family;
mod files;
mod hub;
mod json;
mod rotary;
mod shard;
#[cfg(test)]
mod testing;
mod weights;

pub use adapter::{AdapterConfig, BaseIdentity, HEAD, dtype_in, export_adapter, is_adapter};
pub use companions::Companions;
pub use config::{Config, stops_in};
pub use dtype::rounded;
pub use export::export;
pub use family::Family;
pub use files::holds_tokenizer;
pub use hub::{locate, locate_without_weights};
pub use weights::Weights;
