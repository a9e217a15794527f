//! Llama 2 and 3, and SmolLM2.

use serde::Deserialize;

use super::checks;
use super::decoder_config::{self, DecoderDefaults};
use super::decoder_layers::{self, DecoderOptions};
use super::family::Family;
use crate::error::Result;
use crate::model::config::{Biases, Config};
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    default_end_token: Some(2),
    read_config,
    keys_for_export: decoder_config::keys_for_export,
    add_layers: |model, config| {
        decoder_layers::add_layers(model, config, DecoderOptions::default())
    },
};

const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 32_000,
    hidden_size: 4096,
    intermediate_size: 11_008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    max_positions: 2048,
};

#[derive(Deserialize)]
struct LlamaKeys {
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    // transformers demands this even when head_dim is given, and has to be able to load the result.
    checks::require_heads_divide_width(file, config.hidden_size, config.heads)?;
    checks::refuse_sliding_window(file, config.max_positions)?;
    let keys: LlamaKeys = file.parse()?;
    let attention_bias = keys.attention_bias.unwrap_or(false);
    let mlp = keys.mlp_bias.unwrap_or(false);
    let biases = Biases { qkv: attention_bias, attention_output: attention_bias, mlp };
    Ok(Config { biases, ..config })
}
