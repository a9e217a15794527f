//! Ministral 3: Mistral with YaRN by default, and queries that grow with their position. Also the
//! wrapper in which Mistral's models are published with a vision tower.

use serde_json::{Value, json};

use super::checks::PositionCount;
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::rotary::{self, ORIGINAL_POSITIONS};
use super::wrapper::Wrapper;
use super::{layer_types, mistral};
use crate::error::Result;
use crate::model::config::{Config, QueryScale};
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    default_end_token: Some(2),
    ..Family::decoder("ministral3", "Ministral3ForCausalLM", read_config)
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "mistral3",
    architecture: "Mistral3ForConditionalGeneration",
    text_types: &["mistral", "ministral", "ministral3"],
    is_tied_by_default: true,
    unused_text_keys: &[],
    padded_placeholders: &[],
};

const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 131_072,
    layers: 34,
    head_dim: Some(128),
    max_positions: 262_144,
    norm_eps: 1e-5,
    pad_token: Some(11),
    ..mistral::DEFAULTS
};
const BETA: &str = "llama_4_scaling_beta";

fn read_config(file: &JsonFile) -> Result<Config> {
    let mut file = file.clone();
    if file.fields.get(rotary::PARAMETERS).is_none_or(Value::is_null) {
        let yarn = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL_POSITIONS: 16_384,
            "mscale": 1.0, "mscale_all_dim": 1.0, BETA: 0.1,
        });
        file.fields.insert(rotary::PARAMETERS.into(), yarn);
    }
    let mut config = decoder_config::read(&file, &DEFAULTS)?;
    config.windows = layer_types::one_window_for_all(&file, config.layers)?;

    let section = file.section(rotary::section_key(&file))?;
    let missing = |key| section.invalid(key, "ministral3 scales its queries by it");
    let beta = section.get::<f32>(BETA)?.ok_or_else(|| missing(BETA))?;
    let period = match file.get::<PositionCount>(ORIGINAL_POSITIONS)? {
        Some(period) => period,
        None => section.get(ORIGINAL_POSITIONS)?.ok_or_else(|| missing(ORIGINAL_POSITIONS))?,
    };
    config.rotary.query_scale = Some(QueryScale { beta, period: period.get() });
    Ok(config)
}
