//! OLMo 2: norms after each sublayer instead of before, and across all heads' queries and keys.

use super::checks;
use super::decoder::{Block, DecoderStyle, NormPlaces};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::mlp::MlpOptions;
use super::self_attention::{AttentionOptions, NormSpan};
use super::usual_blocks;
use crate::error::Result;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    default_end_token: Some(50_279),
    add_layers,
    ..Family::decoder("olmo2", "Olmo2ForCausalLM", read_config)
};

pub const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 50_304,
    norm_eps: 1e-5,
    pad_token: Some(1),
    ..DecoderDefaults::LLAMA
};

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    checks::refuse_sliding_window(file, config.max_positions)?;
    Ok(Config { biases: decoder_config::attention_biases(file)?, ..config })
}

fn add_layers(model: &mut Model, config: &Config) {
    usual_blocks::add_layers(model, config, style(), attention, MlpOptions::of(config));
}

pub fn style() -> DecoderStyle {
    DecoderStyle { norm_places: NormPlaces::After, ..DecoderStyle::default() }
}

pub fn attention(block: &Block) -> AttentionOptions {
    AttentionOptions { qk_norms: Some(NormSpan::AllHeads), ..AttentionOptions::of(block) }
}
