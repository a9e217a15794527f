//! The stock model families. Each has one file with its config keys, its refusals and its layers,
//! whose tensors have the names that transformers gives them.
//!
//! To add a family, write a file that defines a [`Family`], and list it in [`FAMILIES`]. A variant of
//! Llama reads its sizes with `decoder_config`, and puts its blocks together with `decoder` from
//! `self_attention`, `mlp` or parts of its own. `usual_blocks` does that for the first two.

mod checks;
mod decoder;
mod decoder_config;
mod delta_net;
mod family;
mod gemma3;
mod gemma4;
mod gpt2;
mod granite;
mod layer_types;
mod llama;
mod ministral3;
mod mistral;
mod mlp;
mod olmo2;
mod olmo3;
mod phi3;
mod quantization;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod rotary;
mod self_attention;
mod shared_keys;
mod smollm3;
#[cfg(test)]
mod tests;
mod usual_blocks;
mod wrapper;

use serde_json::{Value, json};

use self::family::Family;
pub use self::rotary::RotaryBase;
use self::wrapper::Wrapper;
use super::Model;
use super::config::Config;
use super::hf::names::{CONFIG, TIED};
use super::hf::{JsonFile, ModelFolder};
use crate::error::{Error, Result};

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_moe::FAMILY,
    mistral::FAMILY,
    mistral::MINISTRAL,
    ministral3::FAMILY,
    phi3::FAMILY,
    smollm3::FAMILY,
    granite::FAMILY,
    olmo2::FAMILY,
    olmo3::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    gpt2::FAMILY,
];

const WRAPPERS: &[Wrapper] = &[
    gemma3::WRAPPER,
    gemma4::WRAPPER,
    gemma4::UNIFIED_WRAPPER,
    ministral3::WRAPPER,
    qwen3_5::WRAPPER,
];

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
        let model_type = file.get::<String>("model_type")?.unwrap_or_default();
        if let Some(wrapper) = find_wrapper(&model_type) {
            require_class(&file, wrapper.architecture, None)?;
            let (family, text) = wrapper.text_model(&file, FAMILIES)?;
            let config = shared_keys::read_config(folder, &text, family)?;
            return wrapper.around(config, &file);
        }
        let family = find(&model_type).ok_or_else(|| unknown_model_type(&file))?;
        require_class(&file, family.architecture, family.older_architecture)?;
        shared_keys::read_config(folder, &file, family)
    }
}

/// Adds the layers to a model that has none yet.
pub fn add_layers(model: &mut Model, config: &Config) {
    (family_of(config).add_layers)(model, config);
}

/// The keys that an exported `config.json` must spell out, each with the value that it gets if the
/// source left it to transformers' default.
pub fn keys_for_export(config: &Config) -> Vec<(&'static str, Value)> {
    if let Some(wrapper) = config.wrapper.as_deref().and_then(find_wrapper) {
        return vec![("architectures", json!([wrapper.architecture])), (TIED, config.tied.into())];
    }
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

fn find_wrapper(model_type: &str) -> Option<&'static Wrapper> {
    WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type)
}

fn unknown_model_type(file: &JsonFile) -> Error {
    let wrappers = WRAPPERS.iter().map(|wrapper| wrapper.model_type);
    let mut known: Vec<_> =
        FAMILIES.iter().map(|family| family.model_type).chain(wrappers).collect();
    known.sort_unstable();
    let (last, others) = known.split_last().expect("there are families");
    file.invalid("model_type", format!("Motley supports only {} and {last}", others.join(", ")))
}

/// Refuses a config whose `architectures` name only other classes, such as a classifier.
fn require_class(file: &JsonFile, class: &str, older: Option<&str>) -> Result<()> {
    let given: Vec<String> = file.get("architectures")?.unwrap_or_default();
    // Case is ignored, because the first conversions of Llama spelt it LLaMA.
    let is_given = |class: &str| given.iter().any(|given| given.eq_ignore_ascii_case(class));
    if given.is_empty() || is_given(class) || older.is_some_and(is_given) {
        return Ok(());
    }
    Err(file.invalid("architectures", format!("Motley supports only {class}")))
}
