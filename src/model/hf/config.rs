//! A model's `config.json`.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::family::{Biases, Family};
use super::files::{CONFIG, GENERATION_CONFIG};
use super::json::JsonObject;
use super::rotary;
use crate::error::{Error, Result};

const END_TOKENS: &str = "eos_token_id";

// Far above any real model, and low enough that no count of elements or bytes overflows later.
const MAX_COUNT: usize = 1 << 14;
const MAX_WIDTH: usize = 1 << 24;
const MAX_POSITIONS: usize = i32::MAX as usize;
const MAX_PARAMETERS: u128 = 1 << 44;

/// The sizes and constants of a model, checked to be ones that Motley computes faithfully.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub family: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// Even. `heads * head_dim` need not be `hidden_size`.
    pub head_dim: usize,
    pub max_positions: usize,
    pub norm_eps: f32,
    /// Whether the output head is the embedding.
    pub tied: bool,
    pub biases: Biases,
    /// The standard deviation of random initial weights.
    pub init_std: f32,
    /// The embedding row that starts at zero and gets no gradient from lookups.
    pub pad_token: Option<u32>,
    /// The tokens that end generation.
    pub end_tokens: Vec<u32>,
    /// `head_dim / 2` inverse frequencies, scaling included. GPT-2 has none.
    pub rotary_frequencies: Vec<f32>,
    /// What the user should be told once, such as dropout that is not applied.
    pub notices: Vec<String>,
}

impl Config {
    /// Reads the folder's config, in the older spelling or that of transformers 5.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        if let Ok(false) = path.try_exists() {
            return Err(Error::input(format!(
                "{} has no {CONFIG}; name a folder that holds a Hugging Face model",
                folder.display()
            )));
        }
        let json = JsonObject::read(&path)?;
        let family = Family::read(&json)?;
        let defaults = family.defaults();

        let mut notices = Vec::new();
        // The defaults describe a large model, which a misspelt key should not select in silence.
        let mut size_or = |(key, default): (&str, usize), max| {
            size(&json, key, max).map(|size| {
                size.unwrap_or_else(|| {
                    notices.push(format!("{CONFIG} has no {key}, so it is {default} by default"));
                    default
                })
            })
        };
        let vocab_size = size_or(defaults.vocabulary, MAX_WIDTH)?;
        let hidden_size = size_or(defaults.width, MAX_WIDTH)?;
        let intermediate_size = match defaults.inner {
            (key, None) => size(&json, key, MAX_WIDTH)?.unwrap_or(4 * hidden_size),
            (key, Some(default)) => size_or((key, default), MAX_WIDTH)?,
        };
        let layers = size_or(defaults.layers, MAX_COUNT)?;
        let heads = size_or(defaults.heads, MAX_COUNT)?;
        let (kv_heads, head_dim) = attention_sizes(&json, family, hidden_size, heads)?;
        let max_positions =
            size(&json, defaults.positions.0, MAX_POSITIONS)?.unwrap_or(defaults.positions.1);
        family.refuse_unsupported(&json, layers, max_positions)?;
        notices.extend(family.unapplied_settings(&json)?);

        let init_std = json.typed("initializer_range", "a number from 0 to 1", |value| {
            value.as_f64().filter(|deviation| (0.0..=1.0).contains(deviation))
        })?;
        let is_gpt2 = family == Family::Gpt2;
        let config = Self {
            family,
            vocab_size,
            hidden_size,
            intermediate_size,
            layers,
            heads,
            kv_heads,
            head_dim,
            max_positions,
            norm_eps: json.positive(defaults.eps.0)?.unwrap_or(defaults.eps.1) as f32,
            tied: json.flag("tie_word_embeddings")?.unwrap_or(is_gpt2),
            biases: family.biases(&json)?,
            init_std: init_std.unwrap_or(0.02) as f32,
            pad_token: if is_gpt2 { None } else { pad_token(&json, vocab_size)? },
            end_tokens: end_tokens(folder, &json, defaults.end_token, vocab_size, &mut notices)?,
            rotary_frequencies: if is_gpt2 {
                Vec::new()
            } else {
                rotary::frequencies(&json, head_dim, max_positions)?
            },
            notices,
        };
        let parameters = config.matrix_elements();
        if parameters > MAX_PARAMETERS {
            return Err(json.refusal(format!(
                "the sizes multiply to {parameters:.1e} parameters, which is too large; check \
                 vocab_size, hidden_size, intermediate_size and num_hidden_layers"
            )));
        }
        Ok(config)
    }

    fn matrix_elements(&self) -> u128 {
        let attention_rows = 2 * (self.heads + self.kv_heads) * self.head_dim;
        let layer_rows = (attention_rows + 3 * self.intermediate_size) as u128;
        let vocabulary_rows = (self.vocab_size * if self.tied { 1 } else { 2 }) as u128;
        (self.layers as u128 * layer_rows + vocabulary_rows) * self.hidden_size as u128
    }
}

fn size(json: &JsonObject, key: &str, max: usize) -> Result<Option<usize>> {
    json.typed(key, &format!("an integer from 1 to {max}, in plain digits"), |value| {
        usize::try_from(value.as_u64()?).ok().filter(|size| (1..=max).contains(size))
    })
}

/// The number of key-value heads, and the width of a head.
fn attention_sizes(
    json: &JsonObject,
    family: Family,
    hidden_size: usize,
    heads: usize,
) -> Result<(usize, usize)> {
    // transformers demands this even when head_dim is given, and has to load the result.
    if matches!(family, Family::Llama | Family::Gpt2) && !hidden_size.is_multiple_of(heads) {
        return Err(json.refusal(format!(
            "hidden_size ({hidden_size}) must be a multiple of num_attention_heads ({heads})"
        )));
    }
    let own = |key| if family == Family::Gpt2 { Ok(None) } else { size(json, key, MAX_COUNT) };
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3);
    // For Qwen a missing key means 32, and only null means as many as there are query heads.
    let is_missing = !json.fields().contains_key("num_key_value_heads");
    let kv_heads =
        own("num_key_value_heads")?.unwrap_or(if is_qwen && is_missing { 32 } else { heads });
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("must divide num_attention_heads ({heads})");
        return Err(json.invalid("num_key_value_heads", problem));
    }
    let head_dim =
        own("head_dim")?.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden_size / heads });
    if head_dim == 0 || !head_dim.is_multiple_of(2) || head_dim > MAX_COUNT {
        return Err(json.refusal(format!(
            "head_dim (by default hidden_size / num_attention_heads) is {head_dim}, but must be \
             even and at most {MAX_COUNT}"
        )));
    }
    Ok((kv_heads, head_dim))
}

fn pad_token(json: &JsonObject, vocab_size: usize) -> Result<Option<u32>> {
    let count = vocab_size as i64;
    json.typed("pad_token_id", &format!("a token id below vocab_size ({count})"), |value| {
        // Early Llama configs say -1, which PyTorch counts from the end.
        let id = value.as_i64().filter(|id| (-count..count).contains(id))?;
        Some(id.rem_euclid(count) as u32)
    })
}

/// The tokens that a folder's own generation config stops at. An adapter has no other config.
pub fn stops_in(folder: &Path) -> Result<Vec<u32>> {
    let file = folder.join(GENERATION_CONFIG);
    let ids = if file.exists() { end_ids(&JsonObject::read(&file)?)? } else { None };
    Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
}

fn end_ids(json: &JsonObject) -> Result<Option<Vec<i64>>> {
    json.typed(END_TOKENS, "a token id or a list of them", |value| match value {
        Value::Array(ids) => ids.iter().map(Value::as_i64).collect(),
        id => id.as_i64().map(|id| vec![id]),
    })
}

fn end_tokens(
    folder: &Path,
    config: &JsonObject,
    default: Option<i64>,
    vocab_size: usize,
    notices: &mut Vec<String>,
) -> Result<Vec<u32>> {
    let mut ids = if config.fields().contains_key(END_TOKENS) {
        end_ids(config)?
    } else {
        default.map(|id| vec![id])
    };
    let generation = folder.join(GENERATION_CONFIG);
    if generation.exists() {
        ids = end_ids(&JsonObject::read(&generation)?)?.or(ids);
    }
    let mut tokens = Vec::new();
    for id in ids.into_iter().flatten() {
        if (0..vocab_size as i64).contains(&id) {
            tokens.push(id as u32);
        } else {
            notices.push(format!(
                "{END_TOKENS} {id} is outside the vocabulary, so it never ends a text"
            ));
        }
    }
    Ok(tokens)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_refused, folder_with};
    use super::*;

    /// A later key replaces an earlier one, so tests append their changes.
    const SMALL: &str = r#""model_type": "llama", "vocab_size": 100, "hidden_size": 32,
        "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4"#;

    fn small_with(changes: &str) -> Result<Config> {
        Config::read(folder_with(&[(CONFIG, &format!("{{{SMALL}, {changes}}}"))]).path())
    }

    #[test]
    fn every_setting_reaches_its_field() {
        let config = small_with(
            r#""architectures": ["LlamaForCausalLM"], "num_key_value_heads": 2, "head_dim": 4,
            "max_position_embeddings": 77, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
            "initializer_range": 0.5, "pad_token_id": 9, "eos_token_id": [7, 8], "rope_theta": 16"#,
        );
        let expected = Config {
            family: Family::Llama,
            biases: Biases::default(),
            vocab_size: 100,
            hidden_size: 32,
            intermediate_size: 48,
            layers: 3,
            heads: 4,
            kv_heads: 2,
            head_dim: 4,
            max_positions: 77,
            norm_eps: 1e-5,
            tied: true,
            init_std: 0.5,
            pad_token: Some(9),
            end_tokens: vec![7, 8],
            rotary_frequencies: vec![1.0, 0.25],
            notices: Vec::new(),
        };
        assert_eq!(config, Ok(expected));
    }

    #[test]
    fn missing_settings_take_the_defaults_of_transformers_and_missing_sizes_are_noted() {
        let folder = folder_with(&[(CONFIG, r#"{"model_type": "llama", "head_dim": null}"#)]);
        let c = Config::read(folder.path()).unwrap();
        assert_eq!((c.vocab_size, c.hidden_size, c.intermediate_size), (32_000, 4096, 11_008));
        assert_eq!((c.layers, c.heads, c.kv_heads, c.head_dim), (32, 32, 32, 128));
        assert_eq!((c.max_positions, c.norm_eps, c.tied, c.init_std), (2048, 1e-6, false, 0.02));
        assert_eq!((c.pad_token, c.end_tokens, c.notices.len()), (None, vec![2], 5));
    }

    #[test]
    fn the_generation_config_gives_the_end_tokens_if_it_has_any() {
        let config = format!(r#"{{{SMALL}, "eos_token_id": 5}}"#);
        for (generation, expected) in [(r#"{"eos_token_id": [6, 7]}"#, vec![6, 7]), ("{}", vec![5])]
        {
            let folder = folder_with(&[(CONFIG, &config), (GENERATION_CONFIG, generation)]);
            assert_eq!(Config::read(folder.path()).unwrap().end_tokens, expected);
        }
        assert!(small_with(r#""eos_token_id": null"#).unwrap().end_tokens.is_empty());
    }

    #[test]
    fn each_family_has_its_own_defaults_and_refusals() {
        let qwen2 =
            small_with(r#""model_type": "qwen2", "num_key_value_heads": 2, "sliding_window": 16"#)
                .unwrap();
        assert_eq!((qwen2.biases, qwen2.head_dim), (Biases { qkv: true, ..Biases::default() }, 8));
        assert_eq!(
            small_with(r#""model_type": "qwen3", "num_key_value_heads": null"#).unwrap().head_dim,
            128
        );
        let sliding = r#""model_type": "qwen2", "num_key_value_heads": 2, "use_sliding_window": true, "max_window_layers": 1"#;
        assert_refused(small_with(sliding), "sliding_window");

        let gpt2 = |changes| {
            Config::read(
                folder_with(&[(CONFIG, &format!(r#"{{"model_type": "gpt2", {changes}}}"#))]).path(),
            )
        };
        let c = gpt2(r#""n_inner": null"#).unwrap();
        assert_eq!((c.hidden_size, c.intermediate_size, c.head_dim, c.tied), (768, 3072, 64, true));
        assert_eq!(c.notices.iter().filter(|notice| notice.contains("dropout")).count(), 1);
        assert_refused(gpt2(r#""activation_function": "relu""#), "activation_function");
        assert_refused(
            gpt2(r#""scale_attn_by_inverse_layer_idx": true"#),
            "scale_attn_by_inverse_layer_idx",
        );
    }

    #[test]
    fn a_negative_pad_token_counts_from_the_end() {
        assert_eq!(small_with(r#""pad_token_id": -1"#).unwrap().pad_token, Some(99));
    }

    #[test]
    fn harmless_settings_pass_with_a_notice_where_they_have_no_effect() {
        for (change, notices) in [
            (r#""attention_dropout": 0.1"#, 1),
            (r#""auto_map": {}"#, 1),
            (r#""eos_token_id": 100"#, 1),
            (r#""sliding_window": 16, "use_sliding_window": false"#, 0),
            (r#""sliding_window": 2048"#, 0),
            (r#""quantization_config": null, "pretraining_tp": 2, "mlp_bias": false"#, 0),
        ] {
            assert_eq!(small_with(change).unwrap().notices.len(), notices, "{change}");
        }
    }

    #[test]
    fn unsupported_and_senseless_settings_are_refused_by_name() {
        for (key, value) in [
            ("model_type", r#""gemma""#),
            ("model_type", "null"),
            ("architectures", r#"["LlamaForSequenceClassification"]"#),
            ("hidden_act", r#""gelu""#),
            ("quantization_config", r#"{"quant_method": "awq"}"#),
            ("sliding_window", "16"),
            ("layer_types", r#"["full_attention", "sliding_attention"]"#),
            ("is_causal", "false"),
            ("vocab_size", "0"),
            ("num_hidden_layers", "-1"),
            ("num_hidden_layers", "4000000000"),
            ("num_attention_heads", "5"),
            ("num_key_value_heads", "3"),
            ("head_dim", "7"),
            ("hidden_size", "12"),
            ("hidden_size", "18446744073709551615"),
            ("intermediate_size", "48.5"),
            ("rms_norm_eps", "1e-60"),
            ("initializer_range", "-0.1"),
            ("tie_word_embeddings", r#""false""#),
            ("pad_token_id", "100"),
            ("eos_token_id", r#""</s>""#),
        ] {
            assert_refused(small_with(&format!(r#""{key}": {value}"#)), key);
        }
        let huge = r#""hidden_size": 16777216, "intermediate_size": 16777216, "head_dim": 64"#;
        assert_refused(small_with(huge), "too large");
        assert_refused(Config::read(folder_with(&[]).path()), "has no config.json");
    }
}
