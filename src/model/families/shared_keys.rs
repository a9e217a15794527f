//! The keys of `config.json` that mean the same in every family.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::checks::CAUSAL_ATTENTION;
use super::family::Family;
use super::quantization;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::hf::names::{CONFIG, END_TOKENS, GENERATION_CONFIG};
use crate::model::hf::{self, JsonFile, ModelFolder};

/// Far above any real model, and low enough that no count of bytes overflows later.
const MAX_PARAMETERS: u128 = 1 << 44;

#[derive(Deserialize)]
struct SharedKeys {
    is_causal: Option<bool>,
    add_cross_attention: Option<bool>,
    layer_types: Option<Vec<String>>,
    initializer_range: Option<f64>,
    auto_map: Option<IgnoredAny>,
}

/// Reads `file`, the config in `folder`: the family reads its own keys, and this adds the others.
pub fn read_config(folder: &ModelFolder, file: &JsonFile, family: &Family) -> Result<Config> {
    let keys: SharedKeys = file.parse()?;
    refuse_unsupported(file, &keys, family)?;
    let init_std = keys.initializer_range.unwrap_or(0.02);
    if !(0.0..=1.0).contains(&init_std) {
        return Err(file.invalid("initializer_range", "must be a number from 0 to 1"));
    }

    let mut config = (family.read_config)(file)?;
    config.model_type = family.model_type.into();
    config.init_std = init_std as f32;
    if keys.auto_map.is_some() {
        let notice = format!("{CONFIG} names custom code in auto_map; Motley runs the plain model");
        config.notices.push(notice);
    }
    if let Some(fault) = folder.tokenizer_fault() {
        config.notices.push(format!(
            "{fault}. Only token ids can be trained on, and a result gets no tokenizer"
        ));
    }
    for id in end_tokens(folder, file, family)? {
        if (0..config.vocab_size as i64).contains(&id) {
            config.end_tokens.push(id as u32);
        } else {
            let notice =
                format!("{END_TOKENS} {id} is outside the vocabulary, so it never ends a text");
            config.notices.push(notice);
        }
    }

    let parameters = matrix_elements(&config);
    if parameters > MAX_PARAMETERS {
        return Err(file.refusal(format!(
            "the sizes multiply to {parameters:.1e} parameters, which is too large; check \
             vocab_size, hidden_size, intermediate_size and num_hidden_layers"
        )));
    }
    Ok(config)
}

/// Refuses the settings that change the maths in ways that the family does not follow.
fn refuse_unsupported(file: &JsonFile, keys: &SharedKeys, family: &Family) -> Result<()> {
    quantization::is_nf4(file)?;
    if keys.is_causal == Some(false) {
        return Err(file.invalid("is_causal", CAUSAL_ATTENTION));
    }
    if keys.add_cross_attention == Some(true) {
        return Err(file.invalid("add_cross_attention", CAUSAL_ATTENTION));
    }
    if keys.layer_types.iter().flatten().any(|kind| !family.layer_types.contains(&kind.as_str())) {
        let Family { model_type, layer_types, .. } = family;
        let problem = format!("{model_type} has only layers of {}", layer_types.join(" and "));
        return Err(file.invalid("layer_types", problem));
    }
    Ok(())
}

/// The generation config wins if it lists any end tokens. In the model's config, a missing key
/// means the family's default, and null means none.
fn end_tokens(folder: &ModelFolder, file: &JsonFile, family: &Family) -> Result<Vec<i64>> {
    let of_model = if file.fields.contains_key(END_TOKENS) {
        hf::end_token_ids(file)?.unwrap_or_default()
    } else {
        Vec::from_iter(family.default_end_token)
    };
    let generation = folder.json_or_empty(GENERATION_CONFIG)?;
    Ok(hf::end_token_ids(&generation)?.unwrap_or(of_model))
}

/// Estimates the number of parameters, as if the model were a Llama.
fn matrix_elements(config: &Config) -> u128 {
    let attention_rows = 2 * (config.heads + config.kv_heads) * config.head_dim;
    let layer_rows = (attention_rows + 3 * config.intermediate_size) as u128;
    let vocabulary_rows = (config.vocab_size * if config.tied { 1 } else { 2 }) as u128;
    (config.layers as u128 * layer_rows + vocabulary_rows) * config.hidden_size as u128
}
