//! SmolLM3: Llama with some layers that have no rotary positions.

use serde::{Deserialize, Serialize};

use super::checks::SmallSize;
use super::decoder::{Block, DecoderStyle};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{self, FULL, SLIDING};
use super::mlp::MlpOptions;
use super::rotary::RotaryDefaults;
use super::self_attention::AttentionOptions;
use super::usual_blocks;
use crate::error::Result;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    default_end_token: Some(128_001),
    layer_types: &[FULL, SLIDING],
    add_layers,
    ..Family::decoder("smollm3", "SmolLM3ForCausalLM", read_config)
};

const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 128_256,
    hidden_size: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    max_positions: 32_768,
    tied: true,
    pad_token: Some(128_004),
    rotary: Some(RotaryDefaults::with_theta(2e6)),
    ..DecoderDefaults::LLAMA
};

#[derive(Deserialize)]
struct SmolKeys {
    /// Despite its name, 1 marks a layer with rotary positions.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<SmallSize>,
    use_sliding_window: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct SmolSettings {
    is_rotated: Vec<bool>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let layers = config.layers;
    let keys: SmolKeys = file.parse()?;
    let interval = keys.no_rope_layer_interval.map_or(4, SmallSize::get);
    let is_rotated: Vec<_> = match keys.no_rope_layers {
        None => (1..=layers).map(|number| !number.is_multiple_of(interval)).collect(),
        Some(marks) if marks.len() >= layers => marks.iter().map(|&mark| mark != 0).collect(),
        Some(_) => return Err(file.invalid("no_rope_layers", format!("there are {layers} layers"))),
    };
    let window = match keys.use_sliding_window {
        Some(true) => layer_types::sliding_window(file, None)?,
        _ => None,
    };
    let slides = |index: usize| window.is_some() && !is_rotated[index];
    let windows = layer_types::windows(file, layers, window, slides)?;
    let config = Config { biases: decoder_config::biases(file)?, windows, ..config };
    Ok(config.with_own(&SmolSettings { is_rotated }))
}

fn add_layers(model: &mut Model, config: &Config) {
    let SmolSettings { is_rotated } = config.own();
    let attention = |block: &Block| AttentionOptions {
        rotary: is_rotated[block.index].then(|| block.rotary.clone()),
        ..AttentionOptions::of(block)
    };
    usual_blocks::add_layers(
        model,
        config,
        DecoderStyle::default(),
        attention,
        MlpOptions::of(config),
    );
}
