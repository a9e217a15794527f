//! What goes wherever a model goes: its config, tokenizer and templates, and any tensors that are
//! only carried.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::StoredWeights;
use super::carried::{CarriedTensor, WrappedNames};
use super::dtype::torch_name;
use super::folder::ModelFolder;
use super::json_file::JsonFile;
use super::lfs::refuse_lfs_pointer;
use super::names::{
    COMPANIONS, CONFIG, END_TOKENS, GENERATION_CONFIG, NAMED_TEMPLATES, PROCESSORS, QUANTIZATION,
    TEXT_CONFIG,
};
use crate::durable::{write_file, write_json};
use crate::error::{Error, Result};
use crate::gpu::Dtype;

const VOCABULARY: &str = "vocab_size";

/// A model's small files. They are held in memory, so that a run can be saved after its source
/// folder has gone.
#[derive(Clone, Default)]
pub struct Companions {
    config: Map<String, Value>,
    /// The contents of all files but `config.json`, by their paths within the folder.
    others: BTreeMap<String, Vec<u8>>,
    /// Whether the tokenizer is not the one that came with the config.
    has_other_tokenizer: bool,
    pub(super) carried: Vec<CarriedTensor>,
    pub(super) wrapped_names: Option<WrappedNames>,
}

impl Companions {
    pub fn read(folder: impl Into<ModelFolder>) -> Result<Self> {
        let folder = folder.into();
        let mut config = folder.json(CONFIG)?.fields;
        // Motley writes only decoded weights.
        config.shift_remove(QUANTIZATION);
        Ok(Self { config, others: read_others(&folder)?, ..Self::default() })
    }

    pub fn config(&self) -> Result<JsonFile> {
        JsonFile::from_text(CONFIG.as_ref(), &json!(self.config).to_string())
    }

    pub fn carry(&mut self, tensors: Vec<CarriedTensor>) {
        self.carried.extend(tensors);
    }

    /// Takes along the tensors of `weights` that are not the text model's, and keeps its names.
    pub fn carry_from(&mut self, weights: &StoredWeights) {
        self.carry(weights.carried.clone());
        self.wrapped_names = weights.wrapped_names;
    }

    /// The bytes that carried tensors add to a whole model's files.
    pub fn carried_bytes(&self) -> u64 {
        self.carried.iter().map(|tensor| tensor.byte_count() as u64).sum()
    }

    /// Gives each of `keys` its value, unless the config sets it. Other tools need these keys, for
    /// which transformers has defaults.
    pub fn fill_in_config(&mut self, keys: Vec<(&str, Value)>) {
        for (key, value) in keys {
            if self.config.get(key).is_none_or(|given| given.is_null() || *given == json!([])) {
                self.config.insert(key.into(), value);
            }
        }
    }

    /// Takes the tokenizer and the templates of another folder, such as an adapter's, instead of its own.
    pub fn take_tokenizer_from(&mut self, folder: impl Into<ModelFolder>) -> Result<()> {
        self.has_other_tokenizer = true;
        self.others
            .retain(|name, _| name == GENERATION_CONFIG || PROCESSORS.contains(&name.as_str()));
        let mut others = read_others(&folder.into())?;
        others.remove(GENERATION_CONFIG);
        self.others.extend(others);
        Ok(())
    }

    pub fn set_vocabulary(&mut self, size: usize) {
        let value = Value::from(size);
        self.text_config().insert(VOCABULARY.into(), value.clone());
        self.config.entry(VOCABULARY).and_modify(|outer| *outer = value);
    }

    /// If the tokenizer has been replaced, makes the config name that tokenizer's end token first.
    pub fn set_end_token(&mut self, id: u32) {
        if !self.has_other_tokenizer {
            return;
        }
        let name_first = |ids: &mut Value| match ids {
            Value::Array(ids) if ids.contains(&id.into()) => {}
            Value::Array(ids) => ids.insert(0, id.into()),
            _ => *ids = id.into(),
        };
        name_first(self.text_config().entry(END_TOKENS).or_insert(Value::Null));
        self.config.entry(END_TOKENS).and_modify(name_first);
    }

    /// The keys that describe the text model: a section of a wrapper's config, or else all of it.
    fn text_config(&mut self) -> &mut Map<String, Value> {
        if self.config.get(TEXT_CONFIG).is_some_and(Value::is_object) {
            return self.config[TEXT_CONFIG].as_object_mut().expect("just checked");
        }
        &mut self.config
    }

    /// Makes `stops` the tokens that end generation.
    pub fn set_stops(&mut self, stops: &[u32]) {
        let of_config = ["bos_token_id", "pad_token_id"].into_iter();
        let of_config =
            of_config.filter_map(|key| Some((key.into(), self.config.get(key)?.clone())));
        let mut generation: Map<String, Value> = match self.others.get(GENERATION_CONFIG) {
            Some(text) => serde_json::from_slice(text).unwrap_or_default(),
            None => of_config.collect(),
        };
        let listed = if let [only] = stops { json!(only) } else { json!(stops) };
        if generation.insert(END_TOKENS.into(), listed.clone()) != Some(listed) {
            let text = format!("{:#}\n", Value::from(generation));
            self.others.insert(GENERATION_CONFIG.into(), text.into());
        }
    }

    /// Roughly how many bytes the files take on disk.
    pub fn bytes(&self) -> u64 {
        self.others.values().map(|content| content.len() as u64).sum()
    }

    pub(super) fn write_config(&self, folder: &Path, dtype: Dtype) -> Result<()> {
        let mut config = self.config.clone();
        config.insert("dtype".into(), torch_name(dtype).into());
        let update = |keys: &mut Map<String, Value>| {
            let given =
                keys.iter_mut().filter(|(key, _)| ["dtype", "torch_dtype"].contains(&key.as_str()));
            given.for_each(|(_, value)| *value = torch_name(dtype).into());
        };
        update(&mut config);
        if let Some(Value::Object(text)) = config.get_mut(TEXT_CONFIG) {
            update(text);
        }
        write_json(&folder.join(CONFIG), &config.into())
    }

    pub(super) fn write_others(&self, folder: &Path) -> Result<()> {
        if self.others.keys().any(|name| name.starts_with(NAMED_TEMPLATES)) {
            fs::create_dir(folder.join(NAMED_TEMPLATES))
                .map_err(|cause| Error::writing(folder, cause))?;
        }
        self.others.iter().try_for_each(|(name, content)| write_file(&folder.join(name), content))
    }
}

fn read_others(folder: &ModelFolder) -> Result<BTreeMap<String, Vec<u8>>> {
    let names = COMPANIONS.map(String::from).into_iter().chain(folder.named_templates());
    let mut others = BTreeMap::new();
    for name in names.filter(|name| folder.holds(name)) {
        // JSON becomes plain UTF-8, the only form that transformers reads.
        let content = if name.ends_with(".json") {
            let text = folder.text(&name)?.into_bytes();
            refuse_lfs_pointer(&folder.path(&name), &text)?;
            text
        } else {
            folder.bytes(&name)?
        };
        others.insert(name, content);
    }
    Ok(others)
}
