//! A model's way in from Hugging Face's files, and out again.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::hf::{self, AdapterConfig, Family};
use super::{Adapter, Model, families};
use crate::autograd::Parameter;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Dtype;

/// What a model's folder says besides its layers.
#[derive(Clone)]
pub struct Origin {
    /// As it is opened again from any folder: a hub id, or an absolute path.
    pub name: String,
    /// That of its tokenizer: its own, or its adapter's.
    pub folder: PathBuf,
    pub config: hf::Config,
    pub companions: Arc<hf::Companions>,
    pub weights: Option<Arc<hf::Weights>>,
}

impl Model {
    /// A Hugging Face folder or hub id. A folder without weights gives a model with random ones,
    /// and that of a PEFT adapter gives its base model with the adapter.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::open_on(&name.as_ref().to_string_lossy(), None)
    }

    /// `base` tells where the base of an adapter is now.
    pub(crate) fn open_on(name: &str, base: Option<&str>) -> Result<Self> {
        if !hf::is_adapter(name.as_ref()) {
            return base.map_or_else(
                || Self::open_base(name),
                |_| Err(Error::input(format!("--base is for an adapter, and {name} is none"))),
            );
        }
        let named = AdapterConfig::read(name.as_ref())?.0.base;
        let refusal = |fault: &str| {
            Error::input(format!(
                "the adapter in {name} {fault}. Name its base: with --base to export or generate, \
                 and with --model beside --adapter to train"
            ))
        };
        let base =
            base.or(named.as_deref()).ok_or_else(|| refusal("does not name its base model"))?;
        let model = Self::open_base(base).map_err(|error| match error.kind() {
            ErrorKind::Input => refusal(&format!("cannot have its base: {error}")),
            _ => error,
        })?;
        model.with_adapter(name)
    }

    fn open_base(name: &str) -> Result<Self> {
        let folder = hf::locate(name)?;
        let absolute = std::path::absolute(name).ok().filter(|path| path.is_dir());
        let name = absolute.map_or(name.into(), |path| path.to_string_lossy().into_owned());
        let (config, weights) =
            (hf::Config::read(&folder)?, hf::Weights::open(&folder)?.map(Arc::new));
        let mut companions = hf::Companions::read(&folder)?;
        companions.complete(&config);
        let companions = Arc::new(companions);
        let model = Self::build(Origin { name, folder, config, companions, weights }, None);
        model.stored_weights().map_or(Ok(()), |weights| weights.check(&model.tensors()))?;
        Ok(model)
    }

    /// Has a model of your own, once it is complete, start from the safetensors in `folder`, such
    /// as those of [`Trainer::export`](crate::Trainer::export).
    pub fn with_weights(self, folder: impl AsRef<Path>) -> Result<Self> {
        if self.origin.is_some() {
            return Err(Error::input("an opened model takes the weights of its own folder"));
        }
        let folder = folder.as_ref();
        let missing = || Error::reading(folder, "it has no safetensors");
        let weights = hf::Weights::open(folder)?.ok_or_else(missing)?;
        weights.check(&self.tensors())?;
        Ok(Self { own_weights: Some(Arc::new(weights)), ..self })
    }

    pub(super) fn without_files(config: hf::Config, adapter: Option<AdapterConfig>) -> Self {
        let (name, folder, companions) = Default::default();
        let adapter = adapter.map(|config| Adapter { config, weights: None });
        Self::build(Origin { name, folder, config, companions, weights: None }, adapter)
    }

    pub(super) fn build(origin: Origin, adapter: Option<Adapter>) -> Self {
        let config = origin.config.clone();
        let mut model = Self {
            origin: Some(origin),
            adapter,
            ..Self::new(config.vocab_size, config.hidden_size)
        };
        families::build(&mut model, &config);
        model
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.origin.as_ref().map(|origin| origin.folder.as_path())
    }

    pub(crate) fn companions(&self) -> Option<&hf::Companions> {
        self.origin.as_ref().map(|origin| &*origin.companions)
    }

    /// Those of the base, if there is an adapter.
    pub(crate) fn stored_weights(&self) -> Option<&hf::Weights> {
        self.origin.as_ref().map_or(&self.own_weights, |origin| &origin.weights).as_deref()
    }

    /// What the user should be told once.
    pub(crate) fn notices(&self) -> impl Iterator<Item = &String> {
        let own = self.origin.iter().flat_map(|origin| &origin.config.notices);
        own.chain(self.adapter.iter().flat_map(|adapter| &adapter.config.notices))
    }

    /// Where a parameter starts from, unless that is random.
    fn source(&self, frozen: bool) -> Option<&hf::Weights> {
        match &self.adapter {
            Some(adapter) if !frozen => adapter.weights.as_deref(),
            _ => self.stored_weights(),
        }
    }

    pub(crate) fn starts_from_file(&self, parameter: Parameter) -> bool {
        self.source(self.spec(parameter).frozen).is_some()
    }

    /// A parameter's starting values, laid out as a device stores them.
    pub(crate) fn initial_values(&self, parameter: Parameter, seed: u64) -> Result<Vec<f32>> {
        let spec = self.spec(parameter);
        spec.assemble(|name, count| match (self.rows_of_base(name), self.source(spec.frozen)) {
            (Some(rows), _) => rows,
            (None, Some(weights)) => weights.read(name),
            (None, None) => Ok(spec.random_values(name, count, seed)),
        })
    }

    /// One tensor of those, as a file has it.
    pub(crate) fn initial_tensor(&self, name: &str, seed: u64) -> Result<Vec<f32>> {
        let parameter = self.find(name)?;
        Ok(self.spec(parameter).extract(name, &self.initial_values(parameter, seed)?))
    }

    /// What its result's folder is called.
    pub(crate) fn result_name(&self) -> &'static str {
        if self.adapter.is_some() { "adapter" } else { "model" }
    }

    /// The type of the stored weights of what is trained.
    pub(crate) fn dtype(&self) -> Dtype {
        self.source(false).map_or(Dtype::F32, hf::Weights::dtype)
    }

    /// The tokens at which transformers stops generating. For an adapter, they are its base's.
    pub(crate) fn stops(&self) -> &[u32] {
        self.origin.as_ref().map_or(&[], |origin| &origin.config.end_tokens)
    }

    /// Has its exported files list `more` stops too.
    pub(crate) fn add_stops(&mut self, more: &[u32]) {
        let mut stops = self.stops().to_vec();
        let is_new = |id: &&u32| (**id as usize) < self.vocabulary && !self.stops().contains(id);
        stops.extend(more.iter().filter(is_new));
        if let Some(origin) = self.origin.as_mut().filter(|_| !more.is_empty() && !stops.is_empty())
        {
            Arc::make_mut(&mut origin.companions).set_stops(&stops);
        }
    }

    /// Writes a result that is to be used: like [`export`](Self::export), but never one that has
    /// diverged.
    pub(crate) fn deliver(
        &self,
        to: &Path,
        dtype: Dtype,
        mut fetch: impl FnMut(&str) -> Result<Vec<f32>>,
    ) -> Result<()> {
        self.export(to, dtype, |name| super::result::sane(name, fetch(name)?))
    }

    /// Writes what is trained to a new folder: the model, or its adapter.
    pub(crate) fn export(
        &self,
        to: &Path,
        dtype: Dtype,
        fetch: impl FnMut(&str) -> Result<Vec<f32>>,
    ) -> Result<()> {
        match self.adapter.as_ref().zip(self.origin.as_ref()) {
            None => hf::export(to, self.companions(), dtype, &self.tensors(), fetch),
            Some((adapter, origin)) => {
                let transposed = origin.config.family == Family::Gpt2;
                hf::export_adapter(
                    to,
                    &origin.companions,
                    (&adapter.config, transposed),
                    dtype,
                    &self.tensors(),
                    fetch,
                )
            }
        }
    }
}
