//! The config keys that Llama and its variants share.

use serde::Deserialize;
use serde_json::Value;

use super::checks::{self, ConfigNotices, LargeSize, PositionCount, SmallSize};
use super::rotary::{self, RotaryDefaults};
use crate::error::Result;
use crate::kernels::Activation;
use crate::model::config::{Biases, Config};
use crate::model::hf::{JsonFile, Positive, UpTo};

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
    pub norm_eps: f64,
    pub tied: bool,
    pub pad_token: Option<i64>,
    pub activation: Activation,
    /// None for a family that reads its rotary positions itself.
    pub rotary: Option<RotaryDefaults>,
}

impl DecoderDefaults {
    pub const LLAMA: Self = Self {
        vocab_size: 32_000,
        hidden_size: 4096,
        intermediate_size: 11_008,
        layers: 32,
        heads: 32,
        kv_heads: None,
        head_dim: None,
        max_positions: 2048,
        norm_eps: 1e-6,
        tied: false,
        pad_token: None,
        activation: Activation::Silu,
        rotary: Some(RotaryDefaults::with_theta(10_000.0)),
    };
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
    hidden_activation: Option<String>,
    resid_pdrop: Option<f64>,
    embd_pdrop: Option<f64>,
    attention_dropout: Option<f64>,
}

/// Reads a config whose layers have no biases. The family sets those afterwards.
pub fn read(file: &JsonFile, defaults: &DecoderDefaults) -> Result<Config> {
    let keys: DecoderKeys = file.parse()?;
    // Each family has one activation, and its own key for it.
    let (key, given, spellings) = match defaults.activation {
        Activation::Silu => ("hidden_act", &keys.hidden_act, ["silu", "swish"]),
        Activation::Gelu => {
            ("hidden_activation", &keys.hidden_activation, ["gelu_pytorch_tanh", "gelu_new"])
        }
    };
    checks::require_activation(file, key, given.as_deref(), &spellings)?;

    let mut notices = ConfigNotices::default();
    let vocab_size = notices.size_or("vocab_size", keys.vocab_size, defaults.vocab_size);
    let hidden_size = notices.size_or("hidden_size", keys.hidden_size, defaults.hidden_size);
    let intermediate_size =
        notices.size_or("intermediate_size", keys.intermediate_size, defaults.intermediate_size);
    let layers = notices.size_or("num_hidden_layers", keys.num_hidden_layers, defaults.layers);
    let heads = notices.size_or("num_attention_heads", keys.num_attention_heads, defaults.heads);
    notices.note_dropout(&[
        ("attention_dropout", keys.attention_dropout.unwrap_or(0.0)),
        ("resid_pdrop", keys.resid_pdrop.unwrap_or(0.0)),
        ("embd_pdrop", keys.embd_pdrop.unwrap_or(0.0)),
    ]);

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
    let pad_id = if file.fields.contains_key("pad_token_id") {
        keys.pad_token_id
    } else {
        defaults.pad_token
    };
    let rotary = defaults.rotary.map(|own| rotary::read(file, head_dim, max_positions, own));

    Ok(Config {
        vocab_size,
        hidden_size,
        intermediate_size,
        layers,
        heads,
        kv_heads,
        head_dim,
        max_positions,
        norm_eps: keys.rms_norm_eps.map_or(defaults.norm_eps, Positive::get) as f32,
        tied: keys.tie_word_embeddings.unwrap_or(defaults.tied),
        pad_token: pad_id.map(|id| pad_token(file, id, vocab_size)).transpose()?,
        rotary: rotary.transpose()?.unwrap_or_default(),
        notices: notices.0,
        ..Config::default()
    })
}

/// The biases that `attention_bias` and `mlp_bias` ask for.
pub fn biases(file: &JsonFile) -> Result<Biases> {
    #[derive(Deserialize)]
    struct BiasKeys {
        attention_bias: Option<bool>,
        mlp_bias: Option<bool>,
    }
    let keys: BiasKeys = file.parse()?;
    let attention = keys.attention_bias.unwrap_or(false);
    Ok(Biases { qkv: attention, attention_output: attention, mlp: keys.mlp_bias.unwrap_or(false) })
}

/// The biases of a family whose MLP never has any.
pub fn attention_biases(file: &JsonFile) -> Result<Biases> {
    Ok(Biases { mlp: false, ..biases(file)? })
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
        ("rms_norm_eps", checks::shortest_decimal(config.norm_eps).into()),
        ("intermediate_size", config.intermediate_size.into()),
        ("num_key_value_heads", config.kv_heads.into()),
        ("head_dim", config.head_dim.into()),
    ]
}
