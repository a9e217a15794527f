//! Qwen2 and 2.5: Llama with biases on the queries, keys and values.

use serde::Deserialize;

use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{self, FULL, SLIDING};
use crate::error::Result;
use crate::model::config::{Biases, Config};
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    layer_types: &[FULL, SLIDING],
    ..Family::decoder("qwen2", "Qwen2ForCausalLM", read_config)
};

pub const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 151_936,
    intermediate_size: 22_016,
    kv_heads: Some(32),
    max_positions: 32_768,
    ..DecoderDefaults::LLAMA
};

#[derive(Deserialize)]
struct QwenWindowKeys {
    use_sliding_window: Option<bool>,
    max_window_layers: Option<i64>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let biases = Biases { qkv: true, attention_output: false, mlp: false };
    Ok(Config { biases, windows: windows(file, config.layers)?, ..config })
}

/// Qwen's sliding window, which is off unless it is switched on.
pub fn window(file: &JsonFile) -> Result<Option<usize>> {
    match file.parse::<QwenWindowKeys>()?.use_sliding_window {
        Some(true) => layer_types::sliding_window(file, Some(4096)),
        _ => Ok(None),
    }
}

/// Each layer's window. It applies to the layers from `max_window_layers` on.
pub fn windows(file: &JsonFile, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = window(file)?;
    let first = file.parse::<QwenWindowKeys>()?.max_window_layers.unwrap_or(28);
    layer_types::windows(file, layers, window, |index| window.is_some() && index as i64 >= first)
}
