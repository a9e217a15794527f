//! Gemma 4 without experts: Gemma 3 with plain norms, a norm on values, wider heads in the layers
//! with full attention, and a stored factor on each layer's output. Also its two wrappers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::checks::{self, CAUSAL_ATTENTION, SmallSize};
use super::decoder::{Block, DecoderStyle};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::layer_types::{self, FULL, SLIDING};
use super::self_attention::{AttentionOptions, Projections};
use super::usual_blocks;
use super::wrapper::Wrapper;
use super::{gemma3, rotary};
use crate::error::Result;
use crate::kernels::Heads;
use crate::model::Model;
use crate::model::config::{Config, RotaryConfig};
use crate::model::hf::{JsonFile, Positive};

pub const UNIFIED: Family = Family {
    default_end_token: Some(1),
    layer_types: &[FULL, SLIDING],
    add_layers,
    ..Family::decoder("gemma4_unified_text", "Gemma4UnifiedForCausalLM", read_unified)
};

pub const FAMILY: Family =
    Family { model_type: "gemma4_text", architecture: "Gemma4ForCausalLM", read_config, ..UNIFIED };

pub const UNIFIED_WRAPPER: Wrapper = Wrapper {
    model_type: "gemma4_unified",
    architecture: "Gemma4UnifiedForConditionalGeneration",
    text_types: &[UNIFIED.model_type],
    is_tied_by_default: true,
    unused_text_keys: &[],
    padded_placeholders: &[
        ("image_token_id", 258_880),
        ("audio_token_id", 258_881),
        ("video_token_id", 258_884),
    ],
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "gemma4",
    architecture: "Gemma4ForConditionalGeneration",
    text_types: &[FAMILY.model_type],
    ..UNIFIED_WRAPPER
};

const DEFAULTS: DecoderDefaults =
    DecoderDefaults { vocab_size: 262_144, layers: 30, max_positions: 262_144, ..gemma3::DEFAULTS };
const PER_LAYER: &str = "per_layer_config";
const PER_LAYER_EMBEDDINGS: &str = "hidden_size_per_layer_input";

#[derive(Deserialize)]
struct Gemma4Keys {
    final_logit_softcapping: Option<Positive>,
    use_bidirectional_attention: Option<String>,
    attention_k_eq_v: Option<bool>,
    global_head_dim: Option<SmallSize>,
    num_global_key_value_heads: Option<SmallSize>,
    num_kv_shared_layers: Option<usize>,
    enable_moe_block: Option<bool>,
    hidden_size_per_layer_input: Option<usize>,
    per_layer_config: Option<BTreeMap<String, LayerKeys>>,
}

/// What one layer may have of its own.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerKeys {
    head_dim: Option<SmallSize>,
    num_key_value_heads: Option<SmallSize>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct HeadSizes {
    dim: usize,
    kv_heads: usize,
}

#[derive(Serialize, Deserialize)]
struct Gemma4Settings {
    logit_cap: Option<f32>,
    full_heads: HeadSizes,
    full_rotary: RotaryConfig,
    /// Whether the layers with full attention make their values with the keys' matrix.
    values_from_keys: bool,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    if !file.fields.contains_key(PER_LAYER_EMBEDDINGS) {
        return Err(file.invalid(PER_LAYER_EMBEDDINGS, "it must be 0, for no per-layer embeddings"));
    }
    let mut file = file.clone();
    file.fill_in([("sliding_window", 512.into()), ("max_position_embeddings", 131_072.into())]);
    read_unified(&file)
}

fn read_unified(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let keys: Gemma4Keys = file.parse()?;
    refuse_unsupported(file, &keys)?;
    let window = layer_types::sliding_window(file, Some(1024))?;
    let mut windows = layer_types::windows(file, config.layers, window, |index| index % 6 != 5)?;
    // transformers gives the last layer full attention, whatever its type.
    windows[config.layers - 1] = None;
    let config = Config { windows, ..config };
    let full_heads = full_heads(file, &keys, &config)?;

    let mut file = file.clone();
    if file.fields.get(rotary::PARAMETERS).is_none_or(Value::is_null) {
        let full = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25});
        file.fields.insert(rotary::PARAMETERS.into(), json!({FULL: full}));
    }
    let read_rotary = |kind, head_dim, theta| {
        rotary::read_for_layer_type(&file, kind, head_dim, config.max_positions, None, theta)
    };
    let rotary = read_rotary(SLIDING, config.head_dim, 1e4)?;
    let settings = Gemma4Settings {
        logit_cap: keys.final_logit_softcapping.map(|cap| cap.get() as f32),
        full_heads,
        full_rotary: read_rotary(FULL, full_heads.dim, 1e6)?,
        values_from_keys: keys.attention_k_eq_v == Some(true),
    };
    let biases = decoder_config::attention_biases(&file)?;
    let layer_scalars = vec![1.0; config.layers];
    Ok(Config { biases, rotary, layer_scalars, ..config }.with_own(&settings))
}

fn refuse_unsupported(file: &JsonFile, keys: &Gemma4Keys) -> Result<()> {
    let is_set = |key| file.fields.get(key).is_some_and(|value| !value.is_null());
    let is_bidirectional =
        keys.use_bidirectional_attention.as_ref().is_some_and(|on| on != "vision");
    let by_type = "Gemma 4 takes it only from rope_parameters";
    for (key, is_refused, problem) in [
        ("use_bidirectional_attention", is_bidirectional, CAUSAL_ATTENTION),
        (
            "num_kv_shared_layers",
            keys.num_kv_shared_layers > Some(0),
            "Motley shares no keys between layers",
        ),
        (
            PER_LAYER_EMBEDDINGS,
            keys.hidden_size_per_layer_input > Some(0),
            "Motley supports no per-layer embeddings",
        ),
        (
            "enable_moe_block",
            keys.enable_moe_block == Some(true),
            "Motley supports no experts in Gemma 4",
        ),
        ("rope_theta", is_set("rope_theta"), by_type),
        ("rope_scaling", is_set("rope_scaling"), by_type),
    ] {
        if is_refused {
            return Err(file.invalid(key, problem));
        }
    }
    Ok(())
}

/// The heads of the layers with full attention, from either spelling.
fn full_heads(file: &JsonFile, keys: &Gemma4Keys, config: &Config) -> Result<HeadSizes> {
    let usual = HeadSizes { dim: config.head_dim, kv_heads: config.kv_heads };
    let full = if file.fields.contains_key(PER_LAYER) {
        let mut of_layers = vec![usual; config.layers];
        for (index, own) in keys.per_layer_config.iter().flatten() {
            let layer = index.parse().ok().and_then(|index: usize| of_layers.get_mut(index));
            let unknown = || file.invalid(PER_LAYER, format!("there is no layer {index}"));
            *layer.ok_or_else(unknown)? = HeadSizes {
                dim: own.head_dim.map_or(usual.dim, SmallSize::get),
                kv_heads: own.num_key_value_heads.map_or(usual.kv_heads, SmallSize::get),
            };
        }
        let full = of_layers[config.layers - 1];
        let by_type = config.windows.iter().map(|window| window.map_or(full, |_| usual));
        if !by_type.eq(of_layers) {
            let problem = "it may change only the layers with full attention, and all alike";
            return Err(file.invalid(PER_LAYER, problem));
        }
        full
    } else {
        let kv_heads =
            keys.num_global_key_value_heads.filter(|_| keys.attention_k_eq_v == Some(true));
        HeadSizes {
            dim: keys.global_head_dim.map_or(512, SmallSize::get),
            kv_heads: kv_heads.map_or(usual.kv_heads, SmallSize::get),
        }
    };
    checks::require_even_head_dim(file, full.dim)?;
    if !config.heads.is_multiple_of(full.kv_heads) {
        return Err(file.refusal(format!(
            "the layers with full attention have {} key-value heads, which must divide \
             num_attention_heads ({})",
            full.kv_heads, config.heads
        )));
    }
    Ok(full)
}

fn add_layers(model: &mut Model, config: &Config) {
    let Gemma4Settings { logit_cap, full_heads, full_rotary, values_from_keys } = config.own();
    let full_rotary = full_rotary.build(full_heads.dim);
    let attention = |block: &Block| {
        let mut options = AttentionOptions {
            scale: Some(1.0),
            has_value_norm: true,
            ..AttentionOptions::with_head_norms(block).rotated_if_full(&full_rotary)
        };
        if options.window.is_none() {
            options.heads = Heads::new(config.heads, full_heads.kv_heads, full_heads.dim);
            if values_from_keys {
                options.projections = Projections::ValuesFromKeys;
            }
        }
        options
    };
    let style = DecoderStyle { gains_plus_one: false, ..gemma3::style(config, logit_cap) };
    usual_blocks::add_layers(model, config, style, attention, gemma3::mlp(config));
}
