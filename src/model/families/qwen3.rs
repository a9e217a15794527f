//! Qwen3 without experts: Llama with a norm on each head's queries and keys.

use super::decoder::DecoderStyle;
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{FULL, SLIDING};
use super::mlp::MlpOptions;
use super::qwen2;
use super::self_attention::AttentionOptions;
use super::usual_blocks;
use crate::error::Result;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    layer_types: &[FULL, SLIDING],
    add_layers,
    ..Family::decoder("qwen3", "Qwen3ForCausalLM", read_config)
};

const DEFAULTS: DecoderDefaults = DecoderDefaults { head_dim: Some(128), ..qwen2::DEFAULTS };

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let biases = decoder_config::attention_biases(file)?;
    Ok(Config { biases, windows: qwen2::windows(file, config.layers)?, ..config })
}

fn add_layers(model: &mut Model, config: &Config) {
    let attention = AttentionOptions::with_head_norms;
    usual_blocks::add_layers(
        model,
        config,
        DecoderStyle::default(),
        attention,
        MlpOptions::of(config),
    );
}
