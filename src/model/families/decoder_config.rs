//! The config keys that Llama and its variants share.

use serde::Deserialize;
use serde_json::Value;

use super::checks::{self, ConfigNotices, LargeSize, PositionCount, SmallSize};
use super::rotary;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::hf::{JsonFile, Positive, UpTo};

const DEFAULT_NORM_EPS: f64 = 1e-6;

/// The values that transformers takes for the keys that a family's config leaves out.
pub struct DecoderDefaults {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    /// None means as many as there are query heads.
    pub kv_heads: Option<usize>,
    /// None means `hidden_size / heads`.
    pub head_dim: Option<usize>,
    pub max_positions: usize,
}

#[derive(Deserialize)]
struct DecoderKeys {
    vocab_size: Option<LargeSize>,
    hidden_size: Option<LargeSize>,
    intermediate_size: Option<LargeSize>,
    num_hidden_layers: Option<SmallSize>,
    num_attention_heads: Option<SmallSize>,
    num_key_value_heads: Option<SmallSize>,
    head_dim: Option<SmallSize>,
    max_position_embeddings: Option<PositionCount>,
    rms_norm_eps: Option<Positive>,
    tie_word_embeddings: Option<bool>,
    pad_token_id: Option<i64>,
    hidden_act: Option<String>,
    attention_dropout: Option<f64>,
}

/// Reads a config whose layers have no biases. The family sets those afterwards.
pub fn read(file: &JsonFile, defaults: &DecoderDefaults) -> Result<Config> {
    let keys: DecoderKeys = file.parse()?;
    checks::require_activation(file, "hidden_act", keys.hidden_act.as_deref(), &["silu", "swish"])?;

    let mut notices = ConfigNotices::default();
    let vocab_size = notices.size_or("vocab_size", keys.vocab_size, defaults.vocab_size);
    let hidden_size = notices.size_or("hidden_size", keys.hidden_size, defaults.hidden_size);
    let intermediate_size =
        notices.size_or("intermediate_size", keys.intermediate_size, defaults.intermediate_size);
    let layers = notices.size_or("num_hidden_layers", keys.num_hidden_layers, defaults.layers);
    let heads = notices.size_or("num_attention_heads", keys.num_attention_heads, defaults.heads);
    notices.note_dropout(&[("attention_dropout", keys.attention_dropout.unwrap_or(0.0))]);

    // A missing key means the family's default, but null always means one for each query head.
    let kv_heads = if file.fields.contains_key("num_key_value_heads") {
        keys.num_key_value_heads.map(UpTo::get)
    } else {
        defaults.kv_heads
    };
    let kv_heads = kv_heads.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("must divide num_attention_heads ({heads})");
        return Err(file.invalid("num_key_value_heads", problem));
    }
    let head_dim =
        keys.head_dim.map(UpTo::get).or(defaults.head_dim).unwrap_or(hidden_size / heads);
    checks::require_even_head_dim(file, head_dim)?;
    let max_positions = keys.max_position_embeddings.map_or(defaults.max_positions, UpTo::get);

    Ok(Config {
        vocab_size,
        hidden_size,
        intermediate_size,
        layers,
        heads,
        kv_heads,
        head_dim,
        max_positions,
        norm_eps: keys.rms_norm_eps.map_or(DEFAULT_NORM_EPS, Positive::get) as f32,
        tied: keys.tie_word_embeddings.unwrap_or(false),
        pad_token: keys.pad_token_id.map(|id| pad_token(file, id, vocab_size)).transpose()?,
        rotary_frequencies: rotary::frequencies(file, head_dim, max_positions)?,
        notices: notices.0,
        ..Config::default()
    })
}

/// Early Llama configs say -1, which PyTorch counts from the end of the vocabulary.
fn pad_token(file: &JsonFile, id: i64, vocab_size: usize) -> Result<u32> {
    let count = vocab_size as i64;
    if !(-count..count).contains(&id) {
        let problem = format!("must be a token id below vocab_size ({count})");
        return Err(file.invalid("pad_token_id", problem));
    }
    Ok(id.rem_euclid(count) as u32)
}

pub fn keys_for_export(config: &Config) -> Vec<(&'static str, Value)> {
    vec![
        ("vocab_size", config.vocab_size.into()),
        ("hidden_size", config.hidden_size.into()),
        ("num_hidden_layers", config.layers.into()),
        ("num_attention_heads", config.heads.into()),
        ("max_position_embeddings", config.max_positions.into()),
        ("rms_norm_eps", DEFAULT_NORM_EPS.into()),
        ("intermediate_size", config.intermediate_size.into()),
        ("num_key_value_heads", config.kv_heads.into()),
        ("head_dim", config.head_dim.into()),
    ]
}
