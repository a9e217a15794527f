//! Granite 3: Llama with constant factors on its embeddings, scores, branches and logits.

use serde::{Deserialize, Serialize};

use super::checks;
use super::decoder::{Block, DecoderStyle};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::mlp::MlpOptions;
use super::self_attention::AttentionOptions;
use super::usual_blocks;
use crate::error::Result;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::{JsonFile, Positive};

pub const FAMILY: Family = Family {
    default_end_token: Some(2),
    add_layers,
    ..Family::decoder("granite", "GraniteForCausalLM", read_config)
};

#[derive(Serialize, Deserialize)]
struct Multipliers {
    embedding: f32,
    attention: f32,
    residual: f32,
    logits: f32,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DecoderDefaults::LLAMA)?;
    checks::refuse_sliding_window(file, config.max_positions)?;
    let factor = |key| file.get(key).map(|given| given.map_or(1.0, Positive::get) as f32);
    let multipliers = Multipliers {
        embedding: factor("embedding_multiplier")?,
        attention: factor("attention_multiplier")?,
        residual: factor("residual_multiplier")?,
        logits: factor("logits_scaling")?.recip(),
    };
    Ok(Config { biases: decoder_config::biases(file)?, ..config }.with_own(&multipliers))
}

fn add_layers(model: &mut Model, config: &Config) {
    let multipliers: Multipliers = config.own();
    let style = DecoderStyle {
        embedding_scale: multipliers.embedding,
        residual_scale: multipliers.residual,
        logit_scale: multipliers.logits,
        ..DecoderStyle::default()
    };
    let attention = |block: &Block| AttentionOptions {
        scale: Some(multipliers.attention),
        ..AttentionOptions::of(block)
    };
    usual_blocks::add_layers(model, config, style, attention, MlpOptions::of(config));
}
