//! What each family's file has to provide.

use serde_json::Value;

use super::{decoder_config, layer_types, usual_blocks};
use crate::error::Result;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

pub struct Family {
    /// The `model_type` in `config.json` that selects this family.
    pub model_type: &'static str,
    /// transformers' class for the causal language model, as `architectures` lists it.
    pub architecture: &'static str,
    /// The class that its first releases name instead.
    pub older_architecture: Option<&'static str>,
    /// The end token that transformers assumes if the config does not have the key.
    pub default_end_token: Option<i64>,
    /// The entries that `layer_types` may have.
    pub layer_types: &'static [&'static str],
    /// Reads the family's keys, and refuses settings that its layers do not follow. It leaves
    /// `model_type`, `init_std` and `end_tokens` to `shared_keys`.
    pub read_config: fn(&JsonFile) -> Result<Config>,
    /// The keys without which llama.cpp's converter refuses the model or guesses differently, each
    /// with the value to write if the source config lacks it.
    pub keys_for_export: fn(&Config) -> Vec<(&'static str, Value)>,
    /// Declares the parameters and adds the layers to a model that has none yet.
    pub add_layers: fn(&mut Model, &Config),
}

impl Family {
    /// A family with Llama's layers. Any of the other fields can be replaced with `..`.
    pub const fn decoder(
        model_type: &'static str,
        architecture: &'static str,
        read_config: fn(&JsonFile) -> Result<Config>,
    ) -> Self {
        Self {
            model_type,
            architecture,
            older_architecture: None,
            default_end_token: None,
            layer_types: &[layer_types::FULL],
            read_config,
            keys_for_export: decoder_config::keys_for_export,
            add_layers: usual_blocks::add_usual_layers,
        }
    }
}
