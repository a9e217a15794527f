//! What `config.json` says about a model, in terms that all families share.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::kernels::Rotary;

/// The sizes and constants of a model, checked to be ones that Motley computes faithfully.
/// [`Config::read`] makes one. The default is no model: it only fills the fields that a family
/// does not use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// The name of the model's family, such as `llama`.
    pub model_type: String,
    /// The `model_type` of the checkpoint around it, if that also has towers for images or sound.
    pub wrapper: Option<String>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    /// The number of key-value heads, which divides `heads`.
    pub kv_heads: usize,
    /// The width of a head, which is even. `heads * head_dim` need not be `hidden_size`.
    pub head_dim: usize,
    pub max_positions: usize,
    /// Whether each position has a row of weights, so that no example can exceed `max_positions`.
    pub has_learned_positions: bool,
    pub norm_eps: f32,
    /// Whether the output head is the embedding.
    pub tied: bool,
    pub biases: Biases,
    /// The standard deviation of random initial weights.
    pub init_std: f32,
    /// The embedding row that starts at zero and gets no gradient from lookups.
    pub pad_token: Option<u32>,
    /// The placeholders for images and sound that the wrapper embeds as the pad token.
    pub read_as_padding: Vec<u32>,
    /// The tokens that end generation.
    pub end_tokens: Vec<u32>,
    /// It has no frequencies in a model without rotary positions.
    pub rotary: RotaryConfig,
    /// Each layer's sliding window. It may be empty if no layer has one.
    pub windows: Vec<Option<usize>>,
    /// The constant factor on each layer's output, in a family that stores one among its weights.
    pub layer_scalars: Vec<f32>,
    /// The weight of the routers' balance loss, if training adds one.
    pub balance_weight: Option<f64>,
    /// The settings that only the model's family knows. See [`own`](Self::own).
    pub(crate) own: serde_json::Value,
    /// What the user should be told once, such as dropout that is not applied.
    pub notices: Vec<String>,
}

impl Config {
    /// Keeps the settings that only the model's family knows. Checkpoints hold a hash of them, so
    /// their fields must keep their order.
    pub(crate) fn with_own(self, settings: &impl Serialize) -> Self {
        Self { own: serde_json::to_value(settings).expect("settings are plain data"), ..self }
    }

    /// What the family gave to [`with_own`](Self::with_own).
    pub(crate) fn own<T: DeserializeOwned>(&self) -> T {
        T::deserialize(&self.own).expect("a family reads the settings that it wrote")
    }

    pub(crate) fn window(&self, layer: usize) -> Option<usize> {
        self.windows.get(layer).copied().flatten()
    }

    /// The module that holds a decoder's embedding, blocks and last norm.
    pub(crate) fn body(&self) -> &str {
        if self.wrapper.is_some() { "model.language_model" } else { "model" }
    }
}

/// Rotary positions, scaling included.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RotaryConfig {
    /// One for each pair of numbers that is rotated, in radians a position.
    pub frequencies: Vec<f32>,
    /// The factor on cosines and sines.
    pub attention_factor: Option<f32>,
    pub long: Option<LongFrequencies>,
    pub query_scale: Option<QueryScale>,
}

/// The frequencies of an example with more than `beyond` tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongFrequencies {
    pub beyond: usize,
    pub frequencies: Vec<f32>,
}

/// Queries are multiplied by `1 + beta ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueryScale {
    pub beta: f32,
    pub period: usize,
}

impl RotaryConfig {
    pub(crate) fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, ..Self::default() }
    }

    pub(crate) fn build(&self, head_dim: usize) -> Rotary {
        let mut rotary = Rotary::partial(self.frequencies.clone(), head_dim);
        if let Some(factor) = self.attention_factor {
            rotary = rotary.with_attention_factor(factor);
        }
        if let Some(long) = &self.long {
            rotary = rotary.with_long_frequencies(long.beyond, long.frequencies.clone());
        }
        if let Some(QueryScale { beta, period }) = self.query_scale {
            rotary = rotary.with_query_scale(beta, period);
        }
        rotary
    }
}

/// Which linear layers have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}
