//! Opening a model from a Hugging Face folder or a GGUF file.

use std::path::Path;
use std::sync::Arc;

use super::config::{Config, RotaryConfig};
use super::gguf::GgufModel;
use super::hf::{self, AdapterConfig, ModelFolder};
use super::origin::{LoraAdapter, Origin};
use super::{Model, families};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event};
use crate::setting::{ADAPTER, BASE, MODEL};

const EARLY_CHECKS: hf::EarlyChecks = hf::EarlyChecks {
    config: |folder| Config::read(folder).map(drop),
    gguf_header: GgufModel::check_header,
};

impl Model {
    /// Opens a Hugging Face folder, a GGUF file or a hub id. A folder without weights gives a model
    /// with random ones, and the folder of a PEFT adapter gives its base model with the adapter.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::open_path_on(name.as_ref(), None)
    }

    /// Like [`open`](Self::open). If `name` is an adapter, `base` overrides the base model that it
    /// names.
    pub(crate) fn open_on(name: &str, base: Option<&str>) -> Result<Self> {
        Self::open_path_on(name.as_ref(), base)
    }

    /// The same for a name that need not be UTF-8.
    pub(crate) fn open_path_on(path: &Path, base: Option<&str>) -> Result<Self> {
        let name = path.display();
        if !hf::is_adapter(path) {
            if base.is_some() {
                return Err(Error::input(format!("{BASE} is for an adapter, and {name} is none")));
            }
            return Self::open_base(path);
        }
        let AdapterConfig { base: mut named, base_identity, .. } = AdapterConfig::read(path)?.0;
        let followed = named.as_deref().filter(|_| base.is_none());
        if let Some(folder) =
            followed.and_then(|named| Self::find_earlier_result(named, &base_identity))
        {
            named = Some(folder.to_string_lossy().into());
            events::emit(Event::EarlierResultUsed { folder });
        }
        let refusal = |fault: &str| {
            Error::input(format!(
                "the adapter in {name} {fault}. Name its base with {BASE}, or to train it with \
                 {MODEL} beside {ADAPTER}"
            ))
        };
        let base =
            base.or(named.as_deref()).ok_or_else(|| refusal("does not name its base model"))?;
        let model = Self::open_base(base.as_ref()).map_err(|error| match error.kind() {
            ErrorKind::Input => {
                refusal(&format!("cannot have its base: {error}")).with_source(error)
            }
            _ => error,
        })?;
        model.with_adapter(path)
    }

    pub(super) fn open_base(name: &Path) -> Result<Self> {
        // A name that is not UTF-8 is no hub id.
        let is_only_path = name.to_str().is_none() && name.exists();
        let location = if is_only_path {
            name.into()
        } else {
            hf::locate(&name.to_string_lossy(), EARLY_CHECKS)?
        };
        let absolute = std::path::absolute(name).ok().filter(|path| path.exists());
        let name = absolute.as_deref().unwrap_or(name).to_string_lossy().into_owned();
        let (folder, mut config, weights) = if location.is_dir() {
            (
                ModelFolder::from(&location),
                Config::read(&location)?,
                hf::StoredWeights::open(&location)?,
            )
        } else {
            let GgufModel { folder, weights } = GgufModel::open(&location)?;
            let config = Config::read(&folder)?;
            (folder, config, Some(weights))
        };
        let mut companions = hf::Companions::read(&folder)?;
        companions.carry(config.read_layer_scalars(weights.as_ref())?);
        if let Some(weights) = &weights {
            companions.carry_from(weights);
            // Mistral's wrappers leave the key to a default that their weights contradict, and
            // transformers then goes by the weights.
            config.tied &= !(config.wrapper.is_some() && weights.has_own_head()?);
        } else if config.wrapper.is_some() {
            let notice = "there are no weights, so a result will hold only the text model's";
            config.notices.push(notice.into());
        }
        let weights = weights.map(Arc::new);
        companions.fill_in_config(families::keys_for_export(&config));
        let companions = Arc::new(companions);
        let first_rows = Arc::default();
        let model =
            Self::build(Origin { name, folder, config, companions, weights, first_rows }, None);
        if let Some(weights) = model.stored_weights() {
            weights.check(&model.tensors())?;
        }
        Ok(model)
    }

    /// Makes a model of your own start from the safetensors in `folder`, such as those that
    /// [`Trainer::export`](crate::Trainer::export) writes. Call it once all layers are added.
    pub fn with_weights(self, folder: impl AsRef<Path>) -> Result<Self> {
        if self.origin.is_some() {
            return Err(Error::input("an opened model takes the weights of its own folder"));
        }
        let folder = folder.as_ref();
        let missing = || Error::reading(folder, "it has no safetensors");
        let weights = hf::StoredWeights::open(folder)?.ok_or_else(missing)?;
        weights.check(&self.tensors())?;
        Ok(Self { own_weights: Some(Arc::new(weights)), ..self })
    }

    /// Builds a stock model from its config alone, without stored weights or a tokenizer.
    pub(crate) fn without_files(config: Config, adapter: Option<AdapterConfig>) -> Self {
        let origin = Origin {
            name: String::new(),
            folder: ModelFolder::default(),
            config,
            companions: Arc::default(),
            weights: None,
            first_rows: Arc::default(),
        };
        let adapter = adapter.map(|config| LoraAdapter { config, weights: None });
        Self::build(origin, adapter)
    }

    /// The same job on other layers: it keeps its objective, and what its data needs.
    pub(super) fn rebuilt(self, origin: Origin, adapter: Option<LoraAdapter>) -> Self {
        let Self { data_needs, objective, .. } = self;
        Self { data_needs, objective, ..Self::build(origin, adapter) }
    }

    /// Builds the layers of a stock model, with the adapter's parameters if there is one.
    pub(super) fn build(origin: Origin, adapter: Option<LoraAdapter>) -> Self {
        let config = origin.config.clone();
        let mut model = Self {
            origin: Some(origin),
            adapter,
            ..Self::new(config.vocab_size, config.hidden_size)
        };
        families::add_layers(&mut model, &config);
        model
    }

    /// A Llama of 4.5 million parameters with random weights, for a benchmark that needs no file.
    pub(crate) fn small() -> Self {
        let config = Config {
            model_type: "llama".into(),
            vocab_size: 2048,
            hidden_size: 256,
            intermediate_size: 768,
            layers: 4,
            heads: 4,
            kv_heads: 4,
            head_dim: 64,
            max_positions: 512,
            norm_eps: 1e-5,
            init_std: 0.02,
            rotary: RotaryConfig::new(
                (0..32).map(|pair| 1e-4_f32.powf(pair as f32 / 32.0)).collect(),
            ),
            ..Config::default()
        };
        Self::without_files(config, None)
    }
}

/// Returns the folder of a model, for a caller that needs only its config and its tokenizer. From
/// the hub, no weights are downloaded unless they are in one file with those, as in GGUF.
pub fn locate_without_weights(name: &str) -> Result<ModelFolder> {
    folder_without_weights(name, EARLY_CHECKS)
}

/// Like [`locate_without_weights`], also for a model that Motley cannot train.
pub(crate) fn locate_tokenizer(name: &str) -> Result<ModelFolder> {
    folder_without_weights(name, hf::EarlyChecks { config: |_| Ok(()), ..EARLY_CHECKS })
}

fn folder_without_weights(name: &str, checks: hf::EarlyChecks) -> Result<ModelFolder> {
    let location = hf::locate_without_weights(name, checks)?;
    Ok(if location.is_dir() { (&location).into() } else { GgufModel::open(&location)?.folder })
}
