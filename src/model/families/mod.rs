//! The stock model families. Each has one file with its config keys, its refusals and its layers,
//! whose tensors have the names that transformers gives them.
//!
//! To add a family, write a file that defines a [`Family`], and list it in [`FAMILIES`]. A variant of
//! Llama reads its sizes with `decoder_config`, and puts its blocks together with `decoder` from
//! `self_attention`, `mlp` or parts of its own.

mod checks;
mod decoder;
mod decoder_config;
mod family;
mod gpt2;
mod layer_types;
mod llama;
mod mlp;
mod quantization;
mod qwen2;
mod qwen3;
mod rotary;
mod self_attention;
mod shared_keys;
#[cfg(test)]
mod tests;

use serde::Deserialize;
use serde_json::{Value, json};

use self::family::Family;
use super::Model;
use super::config::Config;
use super::hf::names::CONFIG;
use super::hf::{JsonFile, ModelFolder};
use crate::error::{Error, Result};

const FAMILIES: &[Family] = &[llama::FAMILY, qwen2::FAMILY, qwen3::FAMILY, gpt2::FAMILY];

impl Config {
    /// Reads the folder's config, in the older spelling or that of transformers 5.
    pub fn read(folder: impl Into<ModelFolder>) -> Result<Self> {
        let folder = &folder.into();
        if let Ok(false) = folder.path(CONFIG).try_exists() {
            return Err(Error::input(format!(
                "{} has no {CONFIG}; name a folder that holds a Hugging Face model, or a GGUF file",
                folder.place().display()
            )));
        }
        let file = folder.json(CONFIG)?;
        shared_keys::read_config(folder, &file, choose_family(&file)?)
    }
}

/// Adds the layers to a model that has none yet.
pub fn add_layers(model: &mut Model, config: &Config) {
    (family_of(config).add_layers)(model, config);
}

/// The keys that an exported `config.json` must spell out, each with the value that it gets if the
/// source left it to transformers' default.
pub fn keys_for_export(config: &Config) -> Vec<(&'static str, Value)> {
    let family = family_of(config);
    let mut keys = vec![("architectures", json!([family.architecture]))];
    keys.extend((family.keys_for_export)(config));
    keys
}

fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

fn family_of(config: &Config) -> &'static Family {
    find(&config.model_type).expect("only the config of a known family can be read")
}

fn choose_family(file: &JsonFile) -> Result<&'static Family> {
    #[derive(Deserialize)]
    struct FamilyKeys {
        model_type: Option<String>,
        architectures: Option<Vec<String>>,
    }
    let keys: FamilyKeys = file.parse()?;
    let Some(family) = keys.model_type.as_deref().and_then(find) else {
        let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
        let (last, others) = known.split_last().expect("there are families");
        let problem = format!("Motley supports only {} and {last}", others.join(", "));
        return Err(file.invalid("model_type", problem));
    };
    let class = family.architecture;
    let classes = keys.architectures.unwrap_or_default();
    // Case is ignored, because the first conversions of Llama spelt it LLaMA.
    if !classes.is_empty() && !classes.iter().any(|given| given.eq_ignore_ascii_case(class)) {
        return Err(file.invalid("architectures", format!("Motley supports only {class}")));
    }
    Ok(family)
}
