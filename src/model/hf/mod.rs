//! The files of Hugging Face model folders: finding a folder, reading its files, and writing one.
//! What the keys of `config.json` mean is left to `families`.
//!
//! transformers is the specification. A folder means here what it means there, or is refused.

mod adapter;
mod base_record;
mod carried;
mod companions;
mod converted_base;
mod dtype;
mod end_tokens;
mod expert_adapter;
mod export;
mod files;
mod folder;
mod gguf_names;
mod hub;
mod json_file;
mod lfs;
pub mod names;
mod nf4;
mod numbers;
mod shard;
mod stored_tensor;
#[cfg(test)]
pub mod testing;
mod weight_file;
mod weights;

pub use adapter::{AdapterConfig, HEAD, dtype_in, export_adapter, is_adapter};
pub use base_record::BaseIdentity;
pub use carried::{CarriedTensor, LAYER_SCALAR, plain_name};
pub use companions::Companions;
pub use converted_base::{WeightSample, WeightSamples};
pub use dtype::rounded;
pub use end_tokens::{end_token_ids, stops_in};
pub use expert_adapter::{EXPERTS, ExpertMatrix, ExpertSizes, ExpertTensor, ROUTER, ends_in};
pub use export::{ValueSink, export};
pub use files::{holds_tokenizer, is_named_template};
pub use folder::{ConvertedFiles, ModelFolder};
pub use gguf_names::{GGUF_MAGIC, has_gguf_extension, split_parts};
#[cfg(test)]
pub use hub::mock as mock_hub;
pub use hub::{DataSetName, EarlyChecks, HubDataSet, HubSettings, locate, locate_without_weights};
pub use json_file::JsonFile;
pub use numbers::{Positive, UpTo};
pub use stored_tensor::{StoredTensor, interleaved_row};
pub use weight_file::WeightFile;
pub use weights::StoredWeights;
