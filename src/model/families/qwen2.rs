//! Qwen2 and 2.5: Llama with biases on the queries, keys and values.

use serde::Deserialize;

use super::checks::FULL_ATTENTION;
use super::decoder_config::{self, DecoderDefaults};
use super::decoder_layers::{self, DecoderOptions};
use super::family::Family;
use crate::error::Result;
use crate::model::config::{Biases, Config};
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    default_end_token: None,
    read_config,
    keys_for_export: decoder_config::keys_for_export,
    add_layers: |model, config| {
        decoder_layers::add_layers(model, config, DecoderOptions::default())
    },
};

pub const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 151_936,
    hidden_size: 4096,
    intermediate_size: 22_016,
    layers: 32,
    heads: 32,
    kv_heads: Some(32),
    head_dim: None,
    max_positions: 32_768,
};

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    refuse_sliding_window(file, &config)?;
    Ok(Config { biases: Biases { qkv: true, attention_output: false, mlp: false }, ..config })
}

/// Refuses a sliding window that some layer would use. Qwen's is off unless it is switched on, and
/// then applies only to the layers from `max_window_layers` on.
pub fn refuse_sliding_window(file: &JsonFile, config: &Config) -> Result<()> {
    #[derive(Deserialize)]
    struct QwenWindowKeys {
        sliding_window: Option<i64>,
        use_sliding_window: Option<bool>,
        max_window_layers: Option<i64>,
    }
    let keys: QwenWindowKeys = file.parse()?;
    let is_used = keys.use_sliding_window == Some(true)
        && keys.max_window_layers.unwrap_or(28) < config.layers as i64;
    if is_used && keys.sliding_window.unwrap_or(4096) < config.max_positions as i64 {
        return Err(file.invalid("sliding_window", FULL_ATTENTION));
    }
    Ok(())
}
