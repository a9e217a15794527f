//! Gemma 3: norms of one plus a weight before and after each sublayer, gated GELU, and sliding
//! layers with a rotary base of their own. Also its wrapper with a vision tower.

use serde::{Deserialize, Serialize};

use super::checks::{self, CAUSAL_ATTENTION, SmallSize};
use super::decoder::{Block, DecoderStyle, NormPlaces};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{self, FULL, SLIDING};
use super::mlp::MlpOptions;
use super::rotary;
use super::self_attention::AttentionOptions;
use super::usual_blocks;
use super::wrapper::Wrapper;
use crate::error::Result;
use crate::kernels::Activation;
use crate::model::Model;
use crate::model::config::{Config, RotaryConfig};
use crate::model::hf::{JsonFile, Positive};

pub const FAMILY: Family = Family {
    default_end_token: Some(1),
    layer_types: &[FULL, SLIDING],
    add_layers,
    ..Family::decoder("gemma3_text", "Gemma3ForCausalLM", read_config)
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "gemma3",
    architecture: "Gemma3ForConditionalGeneration",
    text_types: &[FAMILY.model_type],
    is_tied_by_default: true,
    unused_text_keys: &["final_logit_softcapping"],
    padded_placeholders: &[],
};

pub const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 262_208,
    hidden_size: 2304,
    intermediate_size: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    max_positions: 131_072,
    tied: true,
    pad_token: Some(0),
    activation: Activation::Gelu,
    rotary: None,
    ..DecoderDefaults::LLAMA
};

#[derive(Deserialize)]
struct Gemma3Keys {
    query_pre_attn_scalar: Option<Positive>,
    sliding_window_pattern: Option<SmallSize>,
    final_logit_softcapping: Option<Positive>,
    attn_logit_softcapping: Option<f64>,
    use_bidirectional_attention: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct Gemma3Settings {
    score_scale: f32,
    logit_cap: Option<f32>,
    full_rotary: RotaryConfig,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    checks::require_heads_divide_width(file, config.hidden_size, config.heads)?;
    let keys: Gemma3Keys = file.parse()?;
    if keys.use_bidirectional_attention == Some(true) {
        return Err(file.invalid("use_bidirectional_attention", CAUSAL_ATTENTION));
    }
    if keys.attn_logit_softcapping.is_some() {
        return Err(file.invalid("attn_logit_softcapping", "Gemma 3 has no cap on its scores"));
    }
    let period = keys.sliding_window_pattern.map_or(6, SmallSize::get);
    let window = layer_types::sliding_window(file, Some(4096))?;
    let slides = |index: usize| !(index + 1).is_multiple_of(period);
    let windows = layer_types::windows(file, config.layers, window, slides)?;

    let Config { head_dim, max_positions, .. } = config;
    let read_rotary = |kind, theta_key, theta| {
        rotary::read_for_layer_type(file, kind, head_dim, max_positions, Some(theta_key), theta)
    };
    let rotary = read_rotary(SLIDING, "rope_local_base_freq", 1e4)?;
    let settings = Gemma3Settings {
        score_scale: keys.query_pre_attn_scalar.map_or(256.0, Positive::get).sqrt().recip() as f32,
        logit_cap: keys.final_logit_softcapping.map(|cap| cap.get() as f32),
        full_rotary: read_rotary(FULL, "rope_theta", 1e6)?,
    };
    let biases = decoder_config::attention_biases(file)?;
    Ok(Config { biases, windows, rotary, ..config }.with_own(&settings))
}

fn add_layers(model: &mut Model, config: &Config) {
    let Gemma3Settings { score_scale, logit_cap, full_rotary } = config.own();
    let full_rotary = full_rotary.build(config.head_dim);
    let attention = |block: &Block| AttentionOptions {
        scale: Some(score_scale),
        ..AttentionOptions::with_head_norms(block).rotated_if_full(&full_rotary)
    };
    usual_blocks::add_layers(model, config, style(config, logit_cap), attention, mlp(config));
}

pub fn style(config: &Config, logit_cap: Option<f32>) -> DecoderStyle {
    DecoderStyle {
        norm_places: NormPlaces::Both,
        gains_plus_one: true,
        embedding_scale: (config.hidden_size as f32).sqrt(),
        logit_cap,
        ..DecoderStyle::default()
    }
}

pub fn mlp(config: &Config) -> MlpOptions {
    MlpOptions { activation: Activation::Gelu, ..MlpOptions::of(config) }
}
