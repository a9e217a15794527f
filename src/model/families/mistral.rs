//! Mistral and Ministral: Llama with a sliding window, on all layers or on some.

use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{self, FULL, SLIDING};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

/// transformers takes a Mistral with `layer_types` for a Ministral, so the two are read alike.
pub const FAMILY: Family = Family {
    default_end_token: Some(2),
    layer_types: &[FULL, SLIDING],
    ..Family::decoder("mistral", "MistralForCausalLM", read_config)
};

pub const MINISTRAL: Family = Family {
    model_type: "ministral",
    architecture: "MinistralForCausalLM",
    older_architecture: Some(FAMILY.architecture),
    ..FAMILY
};

pub const DEFAULTS: DecoderDefaults = DecoderDefaults {
    intermediate_size: 14_336,
    kv_heads: Some(8),
    max_positions: 131_072,
    ..DecoderDefaults::LLAMA
};

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let window = layer_types::sliding_window(file, Some(4096))?;
    let windows = layer_types::windows(file, config.layers, window, |_| window.is_some())?;
    Ok(Config { windows, ..config })
}
