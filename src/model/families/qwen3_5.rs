//! Qwen3.5's text model without experts: gated delta nets, with gated attention in some layers, and
//! norms that multiply by one plus their weight.

use serde::{Deserialize, Serialize};

use super::checks::{ConfigNotices, SmallSize};
use super::decoder::{Block, Decoder, DecoderStyle};
use super::decoder_config::{self, DecoderDefaults};
use super::delta_net::DeltaNet;
use super::family::Family;
use super::layer_types::{self, FULL};
use super::mlp::{GatedMlp, MlpOptions};
use super::rotary::RotaryDefaults;
use super::self_attention::{AttentionOptions, Projections, SelfAttention};
use super::wrapper::Wrapper;
use crate::error::Result;
use crate::kernels::{DeltaHeads, MOST_TAPS};
use crate::model::Model;
use crate::model::config::Config;
use crate::model::hf::{JsonFile, UpTo};

const LINEAR: &str = "linear_attention";

pub const FAMILY: Family = Family {
    layer_types: &[FULL, LINEAR],
    add_layers,
    ..Family::decoder("qwen3_5_text", "Qwen3_5ForCausalLM", read_config)
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "qwen3_5",
    architecture: "Qwen3_5ForConditionalGeneration",
    text_types: &[FAMILY.model_type],
    is_tied_by_default: false,
    unused_text_keys: &[],
    padded_placeholders: &[],
};

const DEFAULTS: DecoderDefaults = DecoderDefaults {
    vocab_size: 248_320,
    intermediate_size: 12_288,
    heads: 16,
    kv_heads: Some(4),
    head_dim: Some(256),
    max_positions: 32_768,
    rotary: Some(RotaryDefaults { theta: 10_000.0, share: Some(0.25) }),
    ..DecoderDefaults::LLAMA
};

/// With wider heads, one invocation's loop over a state would pass Mesa 22's limit.
type HeadSize = UpTo<1024>;

#[derive(Deserialize)]
struct Qwen35Keys {
    linear_num_key_heads: Option<SmallSize>,
    linear_num_value_heads: Option<SmallSize>,
    linear_key_head_dim: Option<HeadSize>,
    linear_value_head_dim: Option<HeadSize>,
    linear_conv_kernel_dim: Option<UpTo<MOST_TAPS>>,
    full_attention_interval: Option<SmallSize>,
    attn_output_gate: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct DeltaSettings {
    heads: DeltaHeads,
    taps: usize,
    /// For each layer, whether it has a delta net rather than attention.
    is_linear: Vec<bool>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DEFAULTS)?;
    let keys: Qwen35Keys = file.parse()?;
    if keys.attn_output_gate == Some(false) {
        return Err(file.invalid("attn_output_gate", "this model_type always gates attention"));
    }
    let mut notices = ConfigNotices(config.notices);
    let heads = DeltaHeads {
        keys: notices.size_or("linear_num_key_heads", keys.linear_num_key_heads, 16),
        values: notices.size_or("linear_num_value_heads", keys.linear_num_value_heads, 32),
        key_dim: notices.size_or("linear_key_head_dim", keys.linear_key_head_dim, 128),
        value_dim: notices.size_or("linear_value_head_dim", keys.linear_value_head_dim, 128),
    };
    if !heads.values.is_multiple_of(heads.keys) {
        let problem = format!("must divide linear_num_value_heads ({})", heads.values);
        return Err(file.invalid("linear_num_key_heads", problem));
    }
    let taps = keys.linear_conv_kernel_dim.map_or(4, UpTo::get);
    let interval = keys.full_attention_interval.map_or(4, UpTo::get);
    let usual = |layer: usize| !(layer + 1).is_multiple_of(interval);
    let is_linear = layer_types::are_of_type(file, config.layers, LINEAR, usual)?;
    let biases = decoder_config::attention_biases(file)?;
    let config = Config { biases, notices: notices.0, ..config };
    Ok(config.with_own(&DeltaSettings { heads, taps, is_linear }))
}

fn add_layers(model: &mut Model, config: &Config) {
    let DeltaSettings { heads, taps, is_linear } = config.own();
    let attention = |block: &mut Block| {
        let usual = AttentionOptions::with_head_norms(block);
        SelfAttention::new(block, AttentionOptions { projections: Projections::Gated, ..usual })
    };
    let mlp = |block: &mut Block| GatedMlp::new(block, MlpOptions::of(config));
    let style = DecoderStyle { gains_plus_one: true, ..DecoderStyle::default() };
    let mut decoder = Decoder::begin(model, config, style);
    for (index, is_linear) in is_linear.into_iter().enumerate() {
        if is_linear {
            decoder.add_block(index, |block| DeltaNet::new(block, heads, taps), mlp);
        } else {
            decoder.add_block(index, attention, mlp);
        }
    }
    decoder.finish();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hf::testing::{assert_refused, folder_with};

    fn read(settings: &str) -> Result<Config> {
        let text = format!(r#"{{"model_type": "qwen3_5_text", "num_hidden_layers": 4{settings}}}"#);
        Config::read(folder_with(&[("config.json", &text)]).path())
    }

    #[test]
    fn attention_is_where_the_list_or_else_the_interval_puts_it() {
        let is_linear = |settings| read(settings).unwrap().own::<DeltaSettings>().is_linear;
        assert_eq!(is_linear(""), [true, true, true, false]);
        assert_eq!(is_linear(r#", "full_attention_interval": 2"#), [true, false, true, false]);
        let listed = r#", "full_attention_interval": 2, "layer_types":
            ["full_attention", "linear_attention", "linear_attention", "linear_attention"]"#;
        assert_eq!(is_linear(listed), [false, true, true, true]);
    }

    #[test]
    fn the_message_of_a_refusal_names_its_key() {
        for (key, value) in [
            ("linear_num_key_heads", "5"),
            ("linear_conv_kernel_dim", "33"),
            ("linear_key_head_dim", "0"),
            ("full_attention_interval", "0"),
            ("attn_output_gate", "false"),
            ("layer_types", r#"["sliding_attention"]"#),
        ] {
            assert_refused(read(&format!(r#", "{key}": {value}"#)), key);
        }
    }

    #[test]
    fn decays_start_as_transformers_draws_them() {
        let config = read(r#", "linear_num_value_heads": 4096"#).unwrap();
        let model = Model::without_files(config, None);
        let initial = |name| model.initial_tensor(&format!("model.layers.0.linear_attn.{name}"), 1);
        assert_eq!(initial("dt_bias").unwrap(), [1.0; 4096]);
        let rates: Vec<_> = initial("A_log").unwrap().into_iter().map(f32::exp).collect();
        assert!(rates.iter().all(|rate| (0.0099..16.001).contains(rate)));
        let slow = rates.iter().filter(|&&rate| rate < 4.0).count();
        assert!((900..1150).contains(&slow), "{slow}");
    }
}
