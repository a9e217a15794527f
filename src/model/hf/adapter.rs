//! LoRA adapters in PEFT's format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::base_record::{BaseIdentity, BaseRecord};
use super::carried::plain_name;
use super::converted_base::{ConvertedBase, WeightSamples};
use super::expert_adapter::{self, ExpertMatrix, ExpertSizes};
use super::export::{NamedShape, ValueSink, write_shard};
use super::hub::peft_name;
use super::json_file::JsonFile;
use super::numbers::{Positive, UpTo};
use super::{Companions, StoredWeights};
use crate::durable::{create_folder, write_json};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::quant::Quantize;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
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

/// For the embedding and the head, each by the last part of its name, the tokens whose rows the
/// adapter replaces. A tied head follows the embedding.
pub type TrainedTokens = BTreeMap<String, Vec<u32>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterConfig {
    /// The hub id, with any revision, or the folder of the model that it changes.
    pub base: Option<String>,
    /// Shows whether `base` still names the same model. It is empty unless Motley wrote the
    /// adapter.
    pub base_identity: BaseIdentity,
    /// Shows which model `base` was made from, if it is quantised or in GGUF. Only the host that has
    /// the files needs it.
    #[serde(skip)]
    pub base_samples: WeightSamples,
    /// The setting that gives the base as the adapter was trained on it: `Auto`, unless its matrices
    /// were rounded as they loaded. Other hosts are told each matrix's format instead.
    #[serde(skip)]
    pub base_quantize: Quantize,
    pub tokens: TrainedTokens,
    pub rank: usize,
    pub alpha: f64,
    /// Whether alpha is divided by the root of the rank instead of the rank.
    pub rank_stabilised: bool,
    /// The share of each adapted layer's input that training drops.
    pub dropout: f64,
    /// The linear layers to adapt, each by its whole name or by the part after some dot. In a model
    /// with experts, all have their whole names.
    pub targets: Vec<String>,
    pub expert_sizes: ExpertSizes,
}

/// An adapter's change to one matrix of a layer's experts.
pub struct ExpertChange {
    /// The module that its tensors are named after.
    pub wrapper: String,
    pub rank: usize,
    pub scale: f32,
}

/// The keys of `adapter_config.json` that Motley reads.
#[derive(Deserialize)]
struct PeftKeys {
    peft_type: Option<String>,
    task_type: Option<String>,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: Option<UpTo<{ 1 << 16 }>>,
    lora_alpha: Option<Positive>,
    lora_dropout: Option<f64>,
    use_rslora: Option<bool>,
    bias: Option<String>,
    /// Either a boolean or the name of a method.
    init_lora_weights: Option<Value>,
    trainable_token_indices: Option<TokenIndices>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of token ids, or such a list for each table")]
enum TokenIndices {
    /// The tokens of the embedding.
    List(Vec<u32>),
    /// The tokens of each table, by the end of its module's name.
    ByModule(BTreeMap<String, Vec<u32>>),
}

pub fn is_adapter(folder: &Path) -> bool {
    folder.join(CONFIG).is_file()
}

/// The type of the weights in the folder of a model or an adapter, if it can be read.
pub fn dtype_in(folder: &Path) -> Option<Dtype> {
    let weights = if is_adapter(folder) {
        AdapterConfig::read(folder).ok()?.1
    } else {
        StoredWeights::open(folder).ok()??
    };
    Some(weights.dtype())
}

impl AdapterConfig {
    /// Reads an adapter's folder. The targets are taken from the stored tensors, whatever pattern
    /// once chose them.
    pub fn read(folder: &Path) -> Result<(Self, StoredWeights)> {
        let json = JsonFile::read(&folder.join(CONFIG))?;
        let keys: PeftKeys = json.parse()?;
        refuse_unsupported(&json, &keys)?;
        let file = folder.join(WEIGHTS);
        if !file.exists() {
            return Err(Error::input(format!(
                "{} is missing; save the adapter with PEFT, as safetensors",
                file.display()
            )));
        }
        let weights = StoredWeights::from_files(folder, vec![file])?;
        let module = |name: &str| {
            Some(name.strip_prefix("base_model.model.")?.strip_suffix(".lora_A.weight")?.to_owned())
        };
        let targets =
            expert_adapter::targets_of(&json, weights.names().filter_map(module).collect())?;
        let converted = ConvertedBase::read(folder)?;
        let record = BaseRecord::read(folder)?;
        let config = Self {
            base: base_of(&keys, converted.name),
            base_samples: converted.samples,
            base_identity: record.identity,
            base_quantize: record.quantize.unwrap_or_default(),
            tokens: read_tokens(&json, &keys, &weights)?,
            rank: keys.r.map_or(8, UpTo::get),
            alpha: keys.lora_alpha.map_or(8.0, Positive::get),
            rank_stabilised: keys.use_rslora == Some(true),
            expert_sizes: ExpertSizes::read(&json, &targets)?,
            targets,
            dropout: keys.lora_dropout.unwrap_or(0.0),
        };
        Ok((config, weights))
    }

    /// The size of the vocabulary with any tokens that it adds to a base's.
    pub fn vocabulary_on(&self, of_base: usize) -> usize {
        self.tokens.values().flatten().map(|&id| id as usize + 1).fold(of_base, usize::max)
    }

    /// What `B A` is multiplied by.
    pub fn scale(&self) -> f32 {
        self.scale_for(self.rank, self.alpha)
    }

    fn scale_for(&self, rank: usize, alpha: f64) -> f32 {
        let rank = rank as f64;
        (alpha / if self.rank_stabilised { rank.sqrt() } else { rank }) as f32
    }

    /// What it does to `matrix` of the module `experts`, if anything.
    pub fn expert_change(&self, experts: &str, matrix: ExpertMatrix) -> Option<ExpertChange> {
        let rank = self.expert_sizes.ranks.get(&matrix).copied().unwrap_or(self.rank);
        let alpha = self.expert_sizes.alphas.get(&matrix).copied().unwrap_or(self.alpha);
        self.targets.contains(&matrix.within(experts)).then(|| ExpertChange {
            wrapper: expert_adapter::wrapper_of(experts, matrix, &self.targets),
            rank,
            scale: self.scale_for(rank, alpha),
        })
    }

    /// The names of A and B for a linear layer.
    pub fn tensor_names(module: &str) -> [String; 2] {
        ["A", "B"].map(|half| format!("base_model.model.{module}.lora_{half}.weight"))
    }

    /// The name of the tensor with the trained rows of the embedding or the head. Although PEFT
    /// calls it a delta, it holds whole rows.
    pub fn rows_name(module: &str) -> String {
        format!("base_model.model.{module}{ROWS}")
    }
}

/// Refuses all but plain LoRA on a causal language model whose base weights stay as they are.
fn refuse_unsupported(json: &JsonFile, keys: &PeftKeys) -> Result<()> {
    if keys.peft_type.as_deref() != Some("LORA") {
        return Err(json.invalid("peft_type", r#"Motley supports only "LORA""#));
    }
    let unset = [json!(null), json!(false), json!([]), json!({})];
    let is_understood =
        |key: &str| UNDERSTOOD.contains(&key) || expert_adapter::KEYS.contains(&key);
    let mut others = json.fields.iter().filter(|(key, _)| !is_understood(key));
    if let Some((key, _)) = others.find(|(_, value)| !unset.contains(value)) {
        return Err(json.invalid(key, "Motley supports only plain LoRA of one rank"));
    }
    if keys.task_type.as_deref().is_some_and(|task| task != "CAUSAL_LM") {
        return Err(json.invalid("task_type", r#"Motley supports only "CAUSAL_LM""#));
    }
    if keys.bias.as_deref().is_some_and(|bias| bias != "none") {
        return Err(json.invalid("bias", "Motley keeps the base model's biases frozen"));
    }
    if keys.lora_dropout.is_some_and(|rate| !(0.0..1.0).contains(&rate)) {
        return Err(json.invalid("lora_dropout", "must be at least 0 and below 1"));
    }
    let start = keys.init_lora_weights.as_ref().and_then(Value::as_str);
    if start.is_some_and(|start| !PLAIN_STARTS.contains(&start.to_lowercase().as_str())) {
        let problem = "that may change the base weights; have PEFT convert it to plain LoRA";
        return Err(json.invalid("init_lora_weights", problem));
    }
    Ok(())
}

/// `full_name` also says which GGUF file is meant. It counts unless the config names another base now.
fn base_of(keys: &PeftKeys, full_name: Option<String>) -> Option<String> {
    let name = keys.base_model_name_or_path.as_ref()?;
    let is_current = |full: &String| peft_name(full) == (name.clone(), keys.revision.clone());
    if let Some(full_name) = full_name.filter(is_current) {
        return Some(full_name);
    }
    Some(match &keys.revision {
        Some(revision) if !Path::new(name).is_dir() => format!("{name}@{revision}"),
        _ => name.clone(),
    })
}

/// Finds the token ids for each table whose trained rows are among the stored `weights`.
fn read_tokens(json: &JsonFile, keys: &PeftKeys, weights: &StoredWeights) -> Result<TrainedTokens> {
    let mut tokens = TrainedTokens::new();
    for module in weights.names().filter_map(|name| name.strip_suffix(ROWS)) {
        let ids = match &keys.trainable_token_indices {
            None => return Err(json.invalid(TOKENS, "rows are stored")),
            Some(TokenIndices::List(ids)) => Some(ids),
            Some(TokenIndices::ByModule(lists)) => lists
                .iter()
                .find(|(end, _)| module.ends_with(&*plain_name(end)))
                .map(|(_, ids)| ids),
        };
        let are_different = |ids: &&Vec<u32>| BTreeSet::from_iter(*ids).len() == ids.len();
        let Some(ids) = ids.filter(|ids| !ids.is_empty()).filter(are_different) else {
            return Err(
                json.invalid(TOKENS, "must be a list of different token ids for each table")
            );
        };
        let kind = module.rsplit('.').next().unwrap_or(module);
        tokens.insert(kind.into(), ids.clone());
    }
    let is_listed = match &keys.trainable_token_indices {
        None => false,
        Some(TokenIndices::List(ids)) => !ids.is_empty(),
        Some(TokenIndices::ByModule(lists)) => !lists.is_empty(),
    };
    if is_listed && tokens.is_empty() {
        return Err(json.invalid(TOKENS, format!("{WEIGHTS} holds no such rows")));
    }
    Ok(tokens)
}

/// Writes a new folder that PEFT loads, with the tokenizer of `source`. `transposed`
/// tells that the base stores its matrices as GPT-2 does.
pub fn export_adapter(
    to: &Path,
    source: &Companions,
    config: &AdapterConfig,
    transposed: bool,
    dtype: Dtype,
    tensors: &[NamedShape],
    fetch: impl FnMut(&str, ValueSink) -> Result<()>,
) -> Result<()> {
    let whole_alpha = (config.alpha.fract() == 0.0).then(|| json!(config.alpha as u64));
    let (base, revision) = config.base.as_deref().map(peft_name).unzip();
    let mut settings = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision.flatten(),
        "r": config.rank,
        "lora_alpha": whole_alpha.unwrap_or(json!(config.alpha)),
        "use_rslora": config.rank_stabilised,
        "fan_in_fan_out": transposed,
        "lora_dropout": config.dropout,
        "bias": "none",
    });
    for (key, value) in expert_adapter::target_keys(&config.targets, &config.expert_sizes) {
        settings[key] = value;
    }
    if !config.tokens.is_empty() {
        settings[TOKENS] = json!(config.tokens);
    }
    create_folder(to, |folder| {
        write_json(&folder.join(CONFIG), &settings)?;
        BaseRecord { identity: config.base_identity.clone(), quantize: Some(config.base_quantize) }
            .write(folder)?;
        if !config.base_samples.is_empty() {
            ConvertedBase { name: config.base.clone(), samples: config.base_samples.clone() }
                .write(folder)?;
        }
        source.write_others(folder)?;
        write_shard(&folder.join(WEIGHTS), dtype, tensors, fetch)
    })
}
