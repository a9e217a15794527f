//! OLMo 3: OLMo 2 with a sliding window on three layers of four, and rotary scaling on the fourth.

use super::decoder::Block;
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{self, FULL, SLIDING};
use super::mlp::MlpOptions;
use super::usual_blocks;
use super::{olmo2, rotary};
use crate::error::Result;
use crate::model::Model;
use crate::model::config::{Config, RotaryConfig};
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    default_end_token: olmo2::FAMILY.default_end_token,
    layer_types: &[FULL, SLIDING],
    add_layers,
    ..Family::decoder("olmo3", "Olmo3ForCausalLM", read_config)
};

const DEFAULTS: DecoderDefaults = DecoderDefaults { rotary: None, ..olmo2::DEFAULTS };
const DEFAULT_THETA: f64 = 500_000.0;

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let window = layer_types::sliding_window(file, Some(4096))?;
    let windows = layer_types::windows(file, config.layers, window, |index| index % 4 != 3)?;
    let Config { head_dim, max_positions, .. } = config;
    let read_rotary = |kind, theta_key| {
        rotary::read_for_layer_type(file, kind, head_dim, max_positions, theta_key, DEFAULT_THETA)
    };
    // transformers gives `rope_theta` only to the layers with full attention.
    let rotary = read_rotary(SLIDING, None)?;
    let full_rotary = read_rotary(FULL, Some("rope_theta"))?;
    let biases = decoder_config::attention_biases(file)?;
    Ok(Config { biases, windows, rotary, ..config }.with_own(&full_rotary))
}

fn add_layers(model: &mut Model, config: &Config) {
    let full_rotary = config.own::<RotaryConfig>().build(config.head_dim);
    let attention = |block: &Block| olmo2::attention(block).rotated_if_full(&full_rotary);
    usual_blocks::add_layers(model, config, olmo2::style(), attention, MlpOptions::of(config));
}
