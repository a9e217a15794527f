//! A model's way in from Hugging Face's files, and out again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::hf::{self, AdapterConfig, Family};
use super::{Model, families, linear};
use crate::autograd::Parameter;
use crate::error::{Error, ErrorKind, Result};

/// What a model's folder says besides its layers.
#[derive(Clone)]
pub struct Origin {
    /// As it is opened again from any folder: a hub id, or an absolute path.
    pub name: String,
    pub folder: PathBuf,
    pub config: hf::Config,
    pub companions: Arc<hf::Companions>,
    pub weights: Option<Arc<hf::Weights>>,
}

#[derive(Clone)]
pub struct Adapter {
    pub config: AdapterConfig,
    weights: Option<Arc<hf::Weights>>,
}

/// A new LoRA adapter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The inner size of each change.
    pub rank: usize,
    /// A change is multiplied by alpha over the rank.
    pub alpha: f64,
    /// Linear layers by the end of their names, such as `q_proj`. None means all but the head.
    pub targets: Vec<String>,
}

impl Lora {
    /// On all linear layers, with an alpha of twice the rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new() }
    }
}

impl Model {
    /// A Hugging Face folder or hub id. A folder without weights gives a model with random ones,
    /// and that of a PEFT adapter gives its base model with the adapter.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_on(name, None)
    }

    /// `base` tells where the base of an adapter is now.
    pub(crate) fn open_on(name: &str, base: Option<&str>) -> Result<Self> {
        if !hf::is_adapter(name.as_ref()) {
            return base.map_or_else(
                || Self::open_base(name),
                |_| Err(Error::input(format!("--base is for an adapter, and {name} is none"))),
            );
        }
        let AdapterConfig { base: named, base_hash, .. } = AdapterConfig::read(name.as_ref())?.0;
        let refusal = |fault: &str| {
            Error::input(format!(
                "the adapter in {name} {fault}. Name its base with --base, or to train with --model and --adapter"
            ))
        };
        let base =
            base.or(named.as_deref()).ok_or_else(|| refusal("does not name its base model"))?;
        let model = Self::open_base(base).map_err(|error| match error.kind() {
            ErrorKind::Input => refusal(&format!("cannot have its base: {error}")),
            _ => error,
        })?;
        if base_hash.is_some() && base_hash != Some(model.weights_hash()?) {
            return Err(refusal(&format!("was trained on other weights than {base} holds now")));
        }
        model.with_adapter(name.as_ref())
    }

    fn open_base(name: &str) -> Result<Self> {
        let folder = hf::locate(name)?;
        let absolute = std::path::absolute(name).ok().filter(|path| path.is_dir());
        let name = absolute.map_or(name.into(), |path| path.to_string_lossy().into_owned());
        let (config, weights) =
            (hf::Config::read(&folder)?, hf::Weights::open(&folder)?.map(Arc::new));
        let companions = Arc::new(hf::Companions::read(&folder)?);
        let model = Self::build(Origin { name, folder, config, companions, weights }, None);
        model.stored_weights().map_or(Ok(()), |weights| weights.check(&model.tensors()))?;
        Ok(model)
    }

    /// A Llama of 4.5 million parameters with random weights, for a benchmark that needs no file.
    pub(crate) fn small() -> Self {
        let config = hf::Config {
            family: Family::Llama,
            vocab_size: 2048,
            hidden_size: 256,
            intermediate_size: 768,
            layers: 4,
            heads: 4,
            kv_heads: 4,
            head_dim: 64,
            max_positions: 512,
            norm_eps: 1e-5,
            tied: false,
            biases: Default::default(),
            init_std: 0.02,
            pad_token: None,
            end_tokens: Vec::new(),
            rotary_frequencies: (0..32).map(|pair| 1e-4_f32.powf(pair as f32 / 32.0)).collect(),
            notices: Vec::new(),
        };
        Self::without_files(config, None)
    }

    pub(super) fn without_files(config: hf::Config, adapter: Option<AdapterConfig>) -> Self {
        let (name, folder, companions) = Default::default();
        let adapter = adapter.map(|config| Adapter { config, weights: None });
        Self::build(Origin { name, folder, config, companions, weights: None }, adapter)
    }

    fn build(origin: Origin, adapter: Option<Adapter>) -> Self {
        let config = origin.config.clone();
        let mut model = Self {
            origin: Some(origin),
            adapter,
            ..Self::new(config.vocab_size, config.hidden_size)
        };
        families::build(&mut model, &config);
        model
    }

    /// Freezes an opened model and gives it a new adapter to train.
    pub fn with_lora(self, lora: &Lora) -> Result<Self> {
        let Lora { rank, alpha, targets } = lora.clone();
        if !(1..=1 << 16).contains(&rank) || !(1e-30..=1e30).contains(&alpha) {
            return Err(Error::input(format!(
                "--lora-rank must be from 1 to 65536 and --lora-alpha above 0, not {rank} and {alpha}"
            )));
        }
        let targets = if targets.is_empty() || targets == ["all-linear"] {
            self.module_kinds()
        } else {
            targets
        };
        let config = AdapterConfig {
            base: None,
            base_hash: None,
            rank,
            alpha,
            rank_stabilised: false,
            targets,
            notices: Vec::new(),
        };
        self.adapted(Adapter { config, weights: None })
    }

    /// Freezes an opened model and gives it the PEFT adapter in `folder`, to use or train on.
    pub fn with_adapter(self, folder: &Path) -> Result<Self> {
        let (config, weights) = AdapterConfig::read(folder)?;
        let weights = Arc::new(weights);
        let model = self.adapted(Adapter { config, weights: Some(weights.clone()) });
        let model = model.map_err(|error| error.within(folder.display()))?;
        weights.check(&model.tensors()).map(|()| model)
    }

    fn adapted(self, mut adapter: Adapter) -> Result<Self> {
        if self.adapter.is_some() {
            return Err(Error::input(
                "the model has an adapter already. Merge that first, with `motley export --merge`",
            ));
        }
        let is_unknown =
            |target: &&String| !self.modules.iter().any(|module| linear::names(target, module));
        let (unknown, known) =
            (adapter.config.targets.iter().find(is_unknown), self.module_kinds().join(", "));
        let origin = self
            .origin
            .clone()
            .ok_or_else(|| Error::input("LoRA needs an opened Hugging Face model"))?;
        if let Some(target) = unknown {
            return Err(Error::input(format!(
                "the model has no linear layer {target} to adapt. It has {known}"
            )));
        }
        (adapter.config.base, adapter.config.base_hash) =
            (Some(origin.name.clone()), Some(self.weights_hash()?));
        Ok(Self::build(origin, Some(adapter)))
    }

    fn module_kinds(&self) -> Vec<String> {
        let kinds: BTreeSet<_> =
            self.modules.iter().filter_map(|module| module.rsplit('.').next()).collect();
        kinds.into_iter().map(str::to_owned).collect()
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.origin.as_ref().map(|origin| origin.folder.as_path())
    }

    pub(crate) fn companions(&self) -> Option<&hf::Companions> {
        self.origin.as_ref().map(|origin| &*origin.companions)
    }

    /// Those of the base, if there is an adapter.
    pub(crate) fn stored_weights(&self) -> Option<&hf::Weights> {
        self.origin.as_ref()?.weights.as_deref()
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
        spec.assemble(|name, count| match self.source(spec.frozen) {
            Some(weights) => weights.read(name),
            None => Ok(spec.random_values(name, count, seed)),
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

    /// Hashes that tell it from another model. Checkpoints hold them, so they must never change.
    pub(crate) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let hash = |bytes: &[u8]| format!("{:x}", Sha256::digest(bytes));
        let tensors: BTreeMap<_, _> =
            self.parameters.iter().flat_map(|spec| spec.tensors()).collect();
        let mut constants =
            vec![self.adapter.as_ref().map_or(0.0, |adapter| adapter.config.scale())];
        if let Some(Origin { config, .. }) = &self.origin {
            constants.extend([
                config.norm_eps,
                config.heads as f32,
                config.pad_token.map_or(-1.0, |id| id as f32),
            ]);
            constants.extend(&config.rotary_frequencies);
        }
        Ok(BTreeMap::from([
            (
                "the shape of the model or its adapter".into(),
                hash(serde_json::json!(tensors).to_string().as_bytes()),
            ),
            (
                "a constant of the model or its adapter".into(),
                hash(bytemuck::cast_slice(&constants)),
            ),
            ("the model that it started from".into(), self.weights_hash()?),
        ]))
    }

    /// Of the base's smallest matrix: reading all would take long, and training changes that too.
    fn weights_hash(&self) -> Result<String> {
        let Some(weights) = self.stored_weights() else { return Ok(String::new()) };
        let is_stored = |name: &str| weights.names().any(|own| own == name);
        let matrices = self
            .parameters
            .iter()
            .flat_map(|spec| spec.tensors())
            .filter(|(name, shape)| shape.len() == 2 && is_stored(name));
        let smallest = matrices.map(|(name, shape)| (shape[0] * shape[1], name)).min();
        let values = smallest.map(|(_, name)| weights.read(&name)).transpose()?.unwrap_or_default();
        Ok(format!("{:x}", Sha256::digest(bytemuck::cast_slice(&values))))
    }

    /// The type of the weights that training starts from.
    pub(crate) fn dtype(&self) -> hf::Dtype {
        self.source(false).map_or(hf::Dtype::F32, hf::Weights::dtype)
    }

    /// Writes what is trained to a new folder: the model, or its adapter.
    pub(crate) fn export(
        &self,
        to: &Path,
        dtype: hf::Dtype,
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

    /// Writes the base model with its stored adapter added in, by default in the base's type.
    pub(crate) fn export_merged(&self, to: &Path, dtype: Option<hf::Dtype>) -> Result<()> {
        let (Some(base), Some(Adapter { config, weights: Some(changes) })) =
            (self.stored_weights(), &self.adapter)
        else {
            return Err(Error::input("there is no adapter to merge. Leave out --merge"));
        };
        let tensors: Vec<_> = self
            .parameters
            .iter()
            .filter(|spec| spec.frozen)
            .flat_map(|spec| spec.tensors())
            .collect();
        hf::export(to, self.companions(), dtype.unwrap_or(base.dtype()), &tensors, |name| {
            let mut values = base.read(name)?;
            let [a, b] = AdapterConfig::tensor_names(name.strip_suffix(".weight").unwrap_or(name));
            if self.find(&a).is_ok() {
                let transposed = self.spec(self.find(name)?).transposed;
                add_product(
                    &mut values,
                    [changes.read(&b)?, changes.read(&a)?],
                    config,
                    transposed,
                );
            }
            Ok(values)
        })
    }
}

/// Adds `scale B A` to a matrix, or its transpose to one that is stored transposed.
fn add_product(
    matrix: &mut [f32],
    [b, a]: [Vec<f32>; 2],
    config: &AdapterConfig,
    transposed: bool,
) {
    let (rank, scale) = (config.rank, config.scale());
    let [left, right] = match transposed {
        true => {
            [super::parameter::transpose(&a, rank), super::parameter::transpose(&b, b.len() / rank)]
        }
        false => [b, a],
    };
    let cols = right.len() / rank;
    matrix.par_chunks_mut(cols).zip(left.par_chunks(rank)).for_each(|(row, factors)| {
        let mut change = vec![0.0; cols];
        for (factor, terms) in factors.iter().zip(right.chunks(cols)) {
            change.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
        row.iter_mut().zip(change).for_each(|(value, change)| *value += scale * change);
    });
}
