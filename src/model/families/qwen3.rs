//! Qwen3 without experts: Llama with a norm on each head's queries and keys.

use serde::Deserialize;

use super::decoder_config::{self, DecoderDefaults};
use super::decoder_layers::{self, DecoderOptions};
use super::family::Family;
use super::qwen2;
use crate::error::Result;
use crate::model::config::{Biases, Config};
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    default_end_token: None,
    read_config,
    keys_for_export: decoder_config::keys_for_export,
    add_layers: |model, config| {
        decoder_layers::add_layers(model, config, DecoderOptions { head_norms: true })
    },
};

const DEFAULTS: DecoderDefaults = DecoderDefaults { head_dim: Some(128), ..qwen2::DEFAULTS };

#[derive(Deserialize)]
struct Qwen3Keys {
    attention_bias: Option<bool>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    qwen2::refuse_sliding_window(file, &config)?;
    let keys: Qwen3Keys = file.parse()?;
    let attention_bias = keys.attention_bias.unwrap_or(false);
    let biases = Biases { qkv: attention_bias, attention_output: attention_bias, mlp: false };
    Ok(Config { biases, ..config })
}
