//! LoRA adapters in PEFT's format.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::export::{NamedShape, write_shard};
use super::json::JsonObject;
use super::{Companions, Dtype, Weights};
use crate::durable::{create_folder, write_file, write_json};
use crate::error::{Error, Result};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// Beside PEFT's files, since PEFT warns of keys that it does not know.
const BASE_HASH: &str = "base.sha256";

/// Settings that change the maths unless they are absent, null, false or empty.
const UNSUPPORTED: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterConfig {
    /// The hub id or folder of the model that it changes.
    pub base: Option<String>,
    /// Tells whether that name still means the same weights. Only Motley's adapters have one.
    pub base_hash: Option<String>,
    pub rank: usize,
    pub alpha: f64,
    /// Whether alpha is divided by the root of the rank instead of the rank.
    pub rank_stabilised: bool,
    /// Names of linear layers, whole or from some dot on.
    pub targets: Vec<String>,
    pub notices: Vec<String>,
}

pub fn is_adapter(folder: &Path) -> bool {
    folder.join(CONFIG).is_file()
}

impl AdapterConfig {
    /// The targets are those of the stored tensors, whatever pattern once chose them.
    pub fn read(folder: &Path) -> Result<(Self, Weights)> {
        let json = JsonObject::read(&folder.join(CONFIG))?;
        if json.text("peft_type")? != Some("LORA") {
            return Err(json.invalid("peft_type", r#"Motley supports only "LORA""#));
        }
        let is_set = |value: &Value| ![json!(false), json!([]), json!({})].contains(value);
        if let Some(key) = UNSUPPORTED.into_iter().find(|key| json.get(key).is_some_and(is_set)) {
            return Err(json.invalid(key, "Motley supports only plain LoRA of one rank"));
        }
        if json.text("bias")?.is_some_and(|bias| bias != "none") {
            return Err(json.invalid("bias", "Motley keeps the base model's biases frozen"));
        }
        let start = json.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default();
        if ["pissa", "olora", "corda", "loftq"].iter().any(|kind| start.starts_with(kind)) {
            let problem = "that changes the base weights; have PEFT convert it to plain LoRA";
            return Err(json.invalid("init_lora_weights", problem));
        }
        let file = folder.join(WEIGHTS);
        if !file.exists() {
            return Err(Error::input(format!(
                "{} is missing; save the adapter with PEFT, as safetensors",
                file.display()
            )));
        }
        let weights = Weights::from_files(folder, vec![file])?;
        let module = |name: &str| {
            Some(name.strip_prefix("base_model.model.")?.strip_suffix(".lora_A.weight")?.to_owned())
        };
        let rank = json.typed("r", "an integer from 1 to 65536", |r| {
            r.as_u64().filter(|r| (1..=1 << 16).contains(r))
        })?;
        let dropout = json.number("lora_dropout")?.filter(|&rate| rate != 0.0);
        let config = Self {
            base: json.text("base_model_name_or_path")?.map(str::to_owned),
            base_hash: std::fs::read_to_string(folder.join(BASE_HASH))
                .ok()
                .map(|hash| hash.trim().into()),
            rank: rank.unwrap_or(8) as usize,
            alpha: json.positive("lora_alpha")?.unwrap_or(8.0),
            rank_stabilised: json.flag("use_rslora")? == Some(true),
            targets: weights.names().filter_map(module).collect(),
            notices: dropout
                .map(|rate| format!("{CONFIG} has lora_dropout {rate}; Motley applies no dropout"))
                .into_iter()
                .collect(),
        };
        Ok((config, weights))
    }

    /// What `B A` is multiplied by.
    pub fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.rank_stabilised { rank.sqrt() } else { rank }) as f32
    }

    /// The names of A and B for a linear layer.
    pub fn tensor_names(module: &str) -> [String; 2] {
        ["A", "B"].map(|half| format!("base_model.model.{module}.lora_{half}.weight"))
    }
}

/// Writes a new folder that PEFT loads, with the tokenizer of `source`. `transposed`
/// tells that the base stores its matrices as GPT-2 does.
pub fn export_adapter(
    to: &Path,
    source: &Companions,
    (config, transposed): (&AdapterConfig, bool),
    dtype: Dtype,
    tensors: &[NamedShape],
    fetch: impl FnMut(&str) -> Result<Vec<f32>>,
) -> Result<()> {
    let whole_alpha = (config.alpha.fract() == 0.0).then(|| json!(config.alpha as u64));
    let settings = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.base,
        "r": config.rank,
        "lora_alpha": whole_alpha.unwrap_or(json!(config.alpha)),
        "use_rslora": config.rank_stabilised,
        "target_modules": config.targets,
        "fan_in_fan_out": transposed,
        "lora_dropout": 0.0,
        "bias": "none",
    });
    create_folder(to, |folder| {
        write_json(&folder.join(CONFIG), &settings)?;
        config
            .base_hash
            .iter()
            .try_for_each(|hash| write_file(&folder.join(BASE_HASH), hash.as_bytes()))?;
        source.write_others(folder)?;
        write_shard(&folder.join(WEIGHTS), dtype, tensors, fetch)
    })
}
