//! LoRA adapters in PEFT's format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::export::{NamedShape, write_shard};
use super::hub::split_revision;
use super::json::{JsonObject, read_text};
use super::{Companions, Weights};
use crate::durable::{create_folder, write_json};
use crate::error::{Error, Result};
use crate::gpu::Dtype;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// A [`BaseIdentity`]. It lies beside PEFT's files, since PEFT warns of keys that it does not know.
const BASE_IDENTITY: &str = "base.json";
/// What the first release wrote instead: the value of its key `base`.
const BASE_HASH: &str = "base.sha256";
const TOKENS: &str = "trainable_token_indices";
const ROWS: &str = ".token_adapter.trainable_tokens_delta";
pub const HEAD: &str = "lm_head";

/// The settings that Motley follows, or that change nothing about a trained adapter. Any other must
/// be absent, null, false or empty, because PEFT gains new ones all the time.
const UNDERSTOOD: [&str; 23] = [
    "peft_type",
    "peft_version",
    "task_type",
    "auto_mapping",
    "inference_mode",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "bias",
    "fan_in_fan_out",
    "init_lora_weights",
    "eva_config",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "ensure_weight_tying",
    TOKENS,
];
/// The ways to start an adapter that leave its base as it is.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// What tells the model that an adapter was trained on from others.
pub type BaseIdentity = BTreeMap<String, String>;

/// For the embedding and the head, each by the last part of its name, the tokens whose rows the
/// adapter replaces. A tied head follows the embedding.
pub type TrainedTokens = BTreeMap<String, Vec<u32>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterConfig {
    /// The hub id, with any revision, or the folder of the model that it changes.
    pub base: Option<String>,
    /// Tells whether that name still means the same model. Empty unless Motley wrote the adapter.
    pub base_identity: BaseIdentity,
    pub tokens: TrainedTokens,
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

/// The type of the weights in the folder of a model or an adapter, if it can be read.
pub fn dtype_in(folder: &Path) -> Option<Dtype> {
    let weights = match is_adapter(folder) {
        true => AdapterConfig::read(folder).ok()?.1,
        false => Weights::open(folder).ok()??,
    };
    Some(weights.dtype())
}

impl AdapterConfig {
    /// The targets are those of the stored tensors, whatever pattern once chose them.
    pub fn read(folder: &Path) -> Result<(Self, Weights)> {
        let json = JsonObject::read(&folder.join(CONFIG))?;
        if json.text("peft_type")? != Some("LORA") {
            return Err(json.invalid("peft_type", r#"Motley supports only "LORA""#));
        }
        let is_set = |value: &Value| ![json!(false), json!([]), json!({})].contains(value);
        let mut others = json.fields().keys().filter(|key| !UNDERSTOOD.contains(&key.as_str()));
        if let Some(key) = others.find(|key| json.get(key).is_some_and(is_set)) {
            return Err(json.invalid(key, "Motley supports only plain LoRA of one rank"));
        }
        if json.text("task_type")?.is_some_and(|task| task != "CAUSAL_LM") {
            return Err(json.invalid("task_type", r#"Motley supports only "CAUSAL_LM""#));
        }
        if json.text("bias")?.is_some_and(|bias| bias != "none") {
            return Err(json.invalid("bias", "Motley keeps the base model's biases frozen"));
        }
        let start = json.get("init_lora_weights").and_then(Value::as_str);
        if start.is_some_and(|start| !PLAIN_STARTS.contains(&start.to_lowercase().as_str())) {
            let problem = "that may change the base weights; have PEFT convert it to plain LoRA";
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
            base: base_of(&json)?,
            base_identity: read_base_identity(folder)?,
            tokens: read_tokens(&json, &weights)?,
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

    /// The name of the trained rows of the embedding or the head. Despite it, they are whole rows.
    pub fn rows_name(module: &str) -> String {
        format!("base_model.model.{module}{ROWS}")
    }
}

fn base_of(json: &JsonObject) -> Result<Option<String>> {
    let Some(name) = json.text("base_model_name_or_path")? else { return Ok(None) };
    Ok(Some(match json.text("revision")? {
        Some(revision) if !Path::new(name).is_dir() => format!("{name}@{revision}"),
        _ => name.into(),
    }))
}

fn read_base_identity(folder: &Path) -> Result<BaseIdentity> {
    let file = folder.join(BASE_IDENTITY);
    if file.exists() {
        return serde_json::from_str(&read_text(&file)?)
            .map_err(|cause| Error::reading(&file, cause));
    }
    let hash = std::fs::read_to_string(folder.join(BASE_HASH)).ok();
    Ok(hash.map(|hash| ("base".into(), hash.trim().into())).into_iter().collect())
}

/// PEFT has a list for the embedding, or one for each module by the end of its name.
fn read_tokens(json: &JsonObject, weights: &Weights) -> Result<TrainedTokens> {
    let mut tokens = TrainedTokens::new();
    for module in weights.names().filter_map(|name| name.strip_suffix(ROWS)) {
        let ids = json.typed(TOKENS, "a list of different token ids for each table", |given| {
            let ids = match given {
                Value::Object(lists) => lists.iter().find(|(end, _)| module.ends_with(*end))?.1,
                list => list,
            };
            let ids: Vec<u32> = serde_json::from_value(ids.clone()).ok()?;
            (!ids.is_empty() && BTreeSet::from_iter(&ids).len() == ids.len()).then_some(ids)
        })?;
        let kind = module.rsplit('.').next().unwrap_or(module);
        tokens.insert(kind.into(), ids.ok_or_else(|| json.invalid(TOKENS, "rows are stored"))?);
    }
    let is_listed = json.get(TOKENS).is_some_and(|given| ![json!([]), json!({})].contains(given));
    match is_listed && tokens.is_empty() {
        true => Err(json.invalid(TOKENS, format!("{WEIGHTS} holds no such rows"))),
        false => Ok(tokens),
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
    let (base, revision) = config.base.as_deref().map(split_revision).unzip();
    let mut settings = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision.flatten(),
        "r": config.rank,
        "lora_alpha": whole_alpha.unwrap_or(json!(config.alpha)),
        "use_rslora": config.rank_stabilised,
        "target_modules": config.targets,
        "fan_in_fan_out": transposed,
        "lora_dropout": 0.0,
        "bias": "none",
    });
    if !config.tokens.is_empty() {
        settings[TOKENS] = json!(config.tokens);
    }
    create_folder(to, |folder| {
        write_json(&folder.join(CONFIG), &settings)?;
        write_json(&folder.join(BASE_IDENTITY), &json!(config.base_identity))?;
        source.write_others(folder)?;
        write_shard(&folder.join(WEIGHTS), dtype, tensors, fetch)
    })
}
