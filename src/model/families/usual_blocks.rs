//! Decoders whose every block has attention and a gated MLP, as those of most families do.

use super::decoder::{Block, Decoder, DecoderStyle};
use super::mlp::{GatedMlp, MlpOptions};
use super::self_attention::{AttentionOptions, SelfAttention};
use crate::model::Model;
use crate::model::config::Config;

/// Adds all layers of a model whose blocks have attention and a gated MLP, as `attention` and `mlp`
/// describe them.
pub fn add_layers(
    model: &mut Model,
    config: &Config,
    style: DecoderStyle,
    attention: impl Fn(&Block) -> AttentionOptions,
    mlp: MlpOptions,
) {
    let mut decoder = Decoder::begin(model, config, style);
    for index in 0..config.layers {
        decoder.add_block(
            index,
            |block| SelfAttention::new(block, attention(block)),
            |block| GatedMlp::new(block, mlp),
        );
    }
    decoder.finish();
}

/// Adds all layers of a model that differs from Llama only in what [`Config`] holds.
pub fn add_usual_layers(model: &mut Model, config: &Config) {
    add_layers(
        model,
        config,
        DecoderStyle::default(),
        AttentionOptions::of,
        MlpOptions::of(config),
    );
}
