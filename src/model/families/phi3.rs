//! Phi-3, 3.5 and 4: Llama with fused projections, partial rotary positions and longrope.

use super::decoder::{Block, DecoderStyle};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types;
use super::mlp::MlpOptions;
use super::rotary::{self, ORIGINAL_POSITIONS, RotaryDefaults};
use super::self_attention::{AttentionOptions, Projections};
use super::usual_blocks;
use crate::error::Result;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    default_end_token: Some(32_000),
    add_layers,
    ..Family::decoder("phi3", "Phi3ForCausalLM", read_config)
};

const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 32_064,
    hidden_size: 3072,
    intermediate_size: 8192,
    max_positions: 4096,
    norm_eps: 1e-5,
    pad_token: Some(32_000),
    rotary: Some(RotaryDefaults { theta: 10_000.0, share: Some(1.0) }),
    ..DecoderDefaults::LLAMA
};

fn read_config(file: &JsonFile) -> Result<Config> {
    let mut file = file.clone();
    file.fill_in([(ORIGINAL_POSITIONS, 4096.into())]);
    let key = rotary::section_key(&file);
    let section = file.section(key)?;
    let type_key = if section.fields.contains_key("rope_type") { "rope_type" } else { "type" };
    match section.get::<String>(type_key)?.as_deref() {
        None | Some("default" | "longrope") => {}
        // The first releases gave longrope these names.
        Some("su" | "yarn") => file.fields[key]["rope_type"] = "longrope".into(),
        Some(_) => return Err(section.invalid(type_key, "phi3 has only default and longrope")),
    }
    let config = decoder_config::read(&file, &DEFAULTS)?;
    Ok(Config { windows: layer_types::one_window_for_all(&file, config.layers)?, ..config })
}

fn add_layers(model: &mut Model, config: &Config) {
    let attention = |block: &Block| AttentionOptions {
        projections: Projections::Fused,
        ..AttentionOptions::of(block)
    };
    let mlp = MlpOptions { is_fused: true, ..MlpOptions::of(config) };
    usual_blocks::add_layers(model, config, DecoderStyle::default(), attention, mlp);
}
