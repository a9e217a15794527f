//! What `config.json` says about a model, in terms that all families share.

use serde::{Deserialize, Serialize};

/// The sizes and constants of a model, checked to be ones that Motley computes faithfully.
/// [`Config::read`] makes one. The default is no model: it only fills the fields that a family
/// does not use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// The name of the model's family, such as `llama`.
    pub model_type: String,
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
    /// The tokens that end generation.
    pub end_tokens: Vec<u32>,
    /// The `head_dim / 2` inverse frequencies, scaling included. It is empty for a model without
    /// rotary positions.
    pub rotary_frequencies: Vec<f32>,
    /// What the user should be told once, such as dropout that is not applied.
    pub notices: Vec<String>,
}

/// Which linear layers have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}
