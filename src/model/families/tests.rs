//! Reading `config.json`, for every family.

use crate::error::Result;
use crate::model::Model;
use crate::model::config::{Biases, Config, RotaryConfig};
use crate::model::hf::names::{CONFIG, GENERATION_CONFIG};
use crate::model::hf::testing::{assert_refused, folder_with};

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
        model_type: "llama".into(),
        has_learned_positions: false,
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
        rotary: RotaryConfig::new(vec![1.0, 0.25]),
        ..Config::default()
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
    for (generation, expected) in [(r#"{"eos_token_id": [6, 7]}"#, vec![6, 7]), ("{}", vec![5])] {
        let folder = folder_with(&[(CONFIG, &config), (GENERATION_CONFIG, generation)]);
        assert_eq!(Config::read(folder.path()).unwrap().end_tokens, expected);
    }
    assert!(small_with(r#""eos_token_id": null"#).unwrap().end_tokens.is_empty());
}

#[test]
fn each_family_has_its_own_defaults_and_refusals_and_the_message_says_why() {
    let qwen2 =
        small_with(r#""model_type": "qwen2", "num_key_value_heads": 2, "sliding_window": 16"#)
            .unwrap();
    assert_eq!((qwen2.biases, qwen2.head_dim), (Biases { qkv: true, ..Biases::default() }, 8));
    assert_eq!(
        small_with(r#""model_type": "qwen3", "num_key_value_heads": null"#).unwrap().head_dim,
        128
    );
    let sliding = r#""model_type": "qwen2", "num_key_value_heads": 2, "use_sliding_window": true, "max_window_layers": 1"#;
    assert_eq!(small_with(sliding).unwrap().windows, [None, Some(4096), Some(4096)]);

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

#[test]
fn of_all_quantisations_only_nf4_is_taken_and_others_are_refused_by_name() {
    let nf4 =
        r#""quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4""#;
    let with = |more: &str| small_with(&format!(r#""quantization_config": {{{nf4}{more}}}"#));
    assert!(with("").is_ok());
    for (change, name) in [
        (r#""quant_method": "gptq""#, "gptq"),
        (r#""load_in_8bit": true"#, "load_in_8bit"),
        (r#""bnb_4bit_quant_type": "fp4""#, "fp4"),
        (r#""bnb_4bit_quant_type": null"#, "fp4"),
    ] {
        assert_refused(with(&format!(", {change}")), name);
    }
    let gpt2 = format!(r#""model_type": "gpt2", "quantization_config": {{{nf4}}}"#);
    assert_refused(small_with(&gpt2), "GPT-2");
}

fn small_of(model_type: &str, changes: &str) -> Result<Config> {
    let sizes = r#""num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0"#;
    small_with(&format!(r#""model_type": "{model_type}", {sizes}, {changes}"#))
}

#[test]
fn the_older_spellings_give_what_the_newer_do() {
    let linear = r#"{"rope_type": "linear", "factor": 8, "rope_theta": 50}"#;
    let local = r#"{"rope_theta": 7}"#;
    let gemma3 = format!(
        r#""layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {{"full_attention": {linear}, "sliding_attention": {local}}}"#
    );
    let factors = r#""short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]"#;
    for (model_type, older, newer) in [
        (
            "gemma3_text",
            r#""sliding_window_pattern": 2, "rope_local_base_freq": 7, "rope_theta": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 8}"#,
            &*gemma3,
        ),
        (
            "gemma4_unified_text",
            r#""attention_k_eq_v": true, "global_head_dim": 16, "num_global_key_value_heads": 1"#,
            r#""attention_k_eq_v": true,
            "per_layer_config": {"02": {"head_dim": 16, "num_key_value_heads": 1}}"#,
        ),
        (
            "phi3",
            &format!(r#""rope_scaling": {{"type": "su", {factors}}}"#),
            &format!(r#""rope_parameters": {{"rope_type": "longrope", {factors}}}"#),
        ),
        ("smollm3", r#""no_rope_layer_interval": 2"#, r#""no_rope_layers": [1, 0, 1]"#),
    ] {
        assert_eq!(small_of(model_type, older).unwrap(), small_of(model_type, newer).unwrap());
    }
}

#[test]
fn what_a_family_does_not_follow_is_refused_by_name() {
    for (model_type, key, value) in [
        ("mistral", "sliding_window", "0"),
        ("mistral", "layer_types", r#"["sliding_attention"]"#),
        ("mistral", "partial_rotary_factor", "0.5"),
        ("ministral3", "rope_parameters", r#"{"rope_type": "default"}"#),
        ("phi3", "rope_scaling", r#"{"type": "linear", "factor": 2}"#),
        ("phi3", "partial_rotary_factor", "0.4"),
        ("smollm3", "no_rope_layers", "[1]"),
        ("granite", "logits_scaling", "0"),
        ("olmo3", "rope_parameters", r#"{"rope_theta": 5}"#),
        ("gemma3_text", "hidden_activation", r#""silu""#),
        ("gemma3_text", "attn_logit_softcapping", "50"),
        ("gemma3_text", "use_bidirectional_attention", "true"),
        ("gemma3_text", "sliding_window", "null"),
        ("gemma4_text", "hidden_size_per_layer_input", "256"),
        ("gemma4_unified_text", "num_kv_shared_layers", "1"),
        ("gemma4_unified_text", "enable_moe_block", "true"),
        ("gemma4_unified_text", "use_bidirectional_attention", r#""all""#),
        ("gemma4_unified_text", "per_layer_config", r#"{"0": {"head_dim": 4}}"#),
        ("gemma4_unified_text", "per_layer_config", r#"{"2": {"hidden_size": 4}}"#),
        ("gemma3", "text_config", "null"),
        ("gemma3", "text_config", r#"{"model_type": "llama"}"#),
        ("gemma3", "text_config", r#"{"final_logit_softcapping": 30}"#),
        ("mistral3", "text_config", r#"{"hidden_act": "relu"}"#),
        ("mistral3", "quantization_config", r#"{"quant_method": "fp8"}"#),
    ] {
        assert_refused(small_of(model_type, &format!(r#""{key}": {value}"#)), key);
    }
}

#[test]
fn a_changed_window_or_multiplier_changes_a_models_identity() {
    let identity = |model_type, changes| {
        Model::without_files(small_of(model_type, changes).unwrap(), None).identity().unwrap()
    };
    for (model_type, one, other) in [
        ("mistral", r#""sliding_window": 5"#, r#""sliding_window": 6"#),
        ("granite", r#""logits_scaling": 5"#, r#""logits_scaling": 6"#),
    ] {
        assert_ne!(identity(model_type, one), identity(model_type, other));
    }
    assert!(!identity("qwen2", r#""sliding_window": 5"#).contains_key("layers"));
}
