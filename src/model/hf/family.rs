//! The model families, and what each one's config calls things and may not ask for.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Config;
use super::files::CONFIG;
use super::json::JsonObject;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    /// Llama 2 and 3, and SmolLM2.
    Llama,
    /// Qwen2 and 2.5.
    Qwen2,
    Qwen3,
    Gpt2,
}

/// Which linear layers have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// Keys, each with the value that transformers takes in its absence.
pub(super) struct Defaults {
    pub vocabulary: (&'static str, usize),
    pub width: (&'static str, usize),
    /// None is four times the width.
    pub inner: (&'static str, Option<usize>),
    pub layers: (&'static str, usize),
    pub heads: (&'static str, usize),
    pub positions: (&'static str, usize),
    pub eps: (&'static str, f64),
    pub end_token: Option<i64>,
}

const LLAMA: Defaults = Defaults {
    vocabulary: ("vocab_size", 32_000),
    width: ("hidden_size", 4096),
    inner: ("intermediate_size", Some(11_008)),
    layers: ("num_hidden_layers", 32),
    heads: ("num_attention_heads", 32),
    positions: ("max_position_embeddings", 2048),
    eps: ("rms_norm_eps", 1e-6),
    end_token: Some(2),
};

const QWEN: Defaults = Defaults {
    vocabulary: ("vocab_size", 151_936),
    inner: ("intermediate_size", Some(22_016)),
    positions: ("max_position_embeddings", 32_768),
    end_token: None,
    ..LLAMA
};

const GPT2: Defaults = Defaults {
    vocabulary: ("vocab_size", 50_257),
    width: ("n_embd", 768),
    inner: ("n_inner", None),
    layers: ("n_layer", 12),
    heads: ("n_head", 12),
    positions: ("n_positions", 1024),
    eps: ("layer_norm_epsilon", 1e-5),
    end_token: Some(50_256),
};

const FULL_ATTENTION: &str = "Motley supports only full causal attention";

impl Family {
    pub(super) fn read(json: &JsonObject) -> Result<Self> {
        let family = match json.text("model_type")? {
            Some("llama") => Self::Llama,
            Some("qwen2") => Self::Qwen2,
            Some("qwen3") => Self::Qwen3,
            Some("gpt2") => Self::Gpt2,
            _ => {
                return Err(
                    json.invalid("model_type", "Motley supports only llama, qwen2, qwen3 and gpt2")
                );
            }
        };
        let class = family.class();
        let classes = json.texts("architectures")?;
        // The first conversions spelt it LLaMA.
        if !classes.is_empty() && !classes.iter().any(|given| given.eq_ignore_ascii_case(class)) {
            return Err(json.invalid("architectures", format!("Motley supports only {class}")));
        }
        Ok(family)
    }

    fn class(self) -> &'static str {
        match self {
            Self::Llama => "LlamaForCausalLM",
            Self::Qwen2 => "Qwen2ForCausalLM",
            Self::Qwen3 => "Qwen3ForCausalLM",
            Self::Gpt2 => "GPT2LMHeadModel",
        }
    }

    /// The settings without which llama.cpp's converter refuses a model, or guesses differently.
    pub(super) fn essential_settings(self, config: &Config) -> Vec<(&'static str, Value)> {
        let keys = self.defaults();
        let mut settings = vec![
            ("architectures", json!([self.class()])),
            (keys.vocabulary.0, config.vocab_size.into()),
            (keys.width.0, config.hidden_size.into()),
            (keys.layers.0, config.layers.into()),
            (keys.heads.0, config.heads.into()),
            (keys.positions.0, config.max_positions.into()),
            (keys.eps.0, keys.eps.1.into()),
        ];
        match self {
            Self::Gpt2 => settings.push(("n_ctx", config.max_positions.into())),
            Self::Llama | Self::Qwen2 | Self::Qwen3 => settings.extend([
                (keys.inner.0, config.intermediate_size.into()),
                ("num_key_value_heads", config.kv_heads.into()),
                ("head_dim", config.head_dim.into()),
            ]),
        }
        settings
    }

    pub(super) fn defaults(self) -> Defaults {
        match self {
            Self::Llama => LLAMA,
            Self::Qwen2 | Self::Qwen3 => QWEN,
            Self::Gpt2 => GPT2,
        }
    }

    pub(super) fn biases(self, json: &JsonObject) -> Result<Biases> {
        let [attention, mlp] =
            [json.flag("attention_bias")?, json.flag("mlp_bias")?].map(|flag| flag == Some(true));
        let [qkv, attention_output, mlp] = match self {
            Self::Llama => [attention, attention, mlp],
            Self::Qwen2 => [true, false, false],
            Self::Qwen3 => [attention, attention, false],
            Self::Gpt2 => [true; 3],
        };
        Ok(Biases { qkv, attention_output, mlp })
    }

    /// Refuses the settings that change the maths in ways that Motley does not follow.
    pub(super) fn refuse_unsupported(
        self,
        json: &JsonObject,
        layers: usize,
        positions: usize,
    ) -> Result<()> {
        for key in ["quantization_config", "compression_config", "quantization"] {
            if json.get(key).is_some() {
                return Err(json
                    .invalid(key, "quantised weights cannot be trained; use the original model"));
            }
        }
        let (key, activations) = match self {
            Self::Gpt2 => ("activation_function", ["gelu_new", "gelu_pytorch_tanh"]),
            _ => ("hidden_act", ["silu", "swish"]),
        };
        if json.text(key)?.is_some_and(|given| !activations.contains(&given)) {
            return Err(json.invalid(key, format!("Motley supports only {:?}", activations[0])));
        }
        for (key, supported) in [
            ("is_causal", true),
            ("scale_attn_weights", true),
            ("scale_attn_by_inverse_layer_idx", false),
            ("add_cross_attention", false),
        ] {
            if json.flag(key)? == Some(!supported) {
                return Err(json.invalid(key, format!("{FULL_ATTENTION}, with the usual scale")));
            }
        }
        if json.texts("layer_types")?.iter().any(|&kind| kind != "full_attention") {
            return Err(json.invalid("layer_types", FULL_ATTENTION));
        }
        if self.window(json, layers)?.is_some_and(|window| window < positions as i64) {
            return Err(json.invalid("sliding_window", FULL_ATTENTION));
        }
        if self == Self::Gpt2 {
            // transformers lets these names win over GPT-2's own.
            let aliases = [LLAMA.width.0, LLAMA.layers.0, LLAMA.heads.0, LLAMA.positions.0];
            for (alias, own) in aliases.into_iter().zip([
                GPT2.width.0,
                GPT2.layers.0,
                GPT2.heads.0,
                GPT2.positions.0,
            ]) {
                if json.get(alias).is_some_and(|value| Some(value) != json.get(own)) {
                    return Err(json.invalid(alias, format!("GPT-2 calls it {own}")));
                }
            }
        }
        Ok(())
    }

    /// The sliding window, if any layer uses it.
    fn window(self, json: &JsonObject, layers: usize) -> Result<Option<i64>> {
        let (window, switch) = (json.integer("sliding_window")?, json.flag("use_sliding_window")?);
        if !matches!(self, Self::Qwen2 | Self::Qwen3) {
            return Ok(window.filter(|_| switch != Some(false)));
        }
        let used = switch == Some(true)
            && json.integer("max_window_layers")?.unwrap_or(28) < layers as i64;
        Ok(window.or(Some(4096)).filter(|_| used))
    }

    pub(super) fn unapplied_settings(self, json: &JsonObject) -> Result<Vec<String>> {
        let (keys, default) = match self {
            Self::Gpt2 => (&["resid_pdrop", "embd_pdrop", "attn_pdrop"][..], 0.1),
            _ => (&["attention_dropout"][..], 0.0),
        };
        let (mut rates, mut notices) = (Vec::new(), Vec::new());
        for key in keys {
            rates.extend(
                Some(json.number(key)?.unwrap_or(default))
                    .filter(|&rate| rate != 0.0)
                    .map(|rate| format!("{key} {rate}")),
            );
        }
        if !rates.is_empty() {
            notices.push(format!("{CONFIG} has {}; Motley applies no dropout", rates.join(", ")));
        }
        if json.get("auto_map").is_some() {
            notices.push(format!(
                "{CONFIG} names custom code in auto_map; Motley runs the plain model"
            ));
        }
        Ok(notices)
    }
}
