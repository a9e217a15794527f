//! LoRA: giving a model an adapter, and merging one into its base.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;

use super::hf::{self, AdapterConfig};
use super::result::{dtype_that_keeps_changes, sane};
use super::table::TableNames;
use super::untrained_tokens::read_rows;
use super::{Model, linear};
use crate::error::{Error, Result};
use crate::gpu::Dtype;

#[derive(Clone)]
pub struct Adapter {
    pub config: AdapterConfig,
    pub(super) weights: Option<Arc<hf::Weights>>,
}

/// A new LoRA adapter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The inner size of each change.
    pub rank: usize,
    /// A change is multiplied by alpha over the rank.
    pub alpha: f64,
    /// Linear layers by the end of their names, such as `q_proj`. If empty, all but the head.
    pub targets: Vec<String>,
}

impl Lora {
    /// On all linear layers, with an alpha of twice the rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new() }
    }
}

impl Model {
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
            base_identity: Default::default(),
            tokens: Default::default(),
            rank,
            alpha,
            rank_stabilised: false,
            targets,
            notices: Vec::new(),
        };
        self.adapted(Adapter { config, weights: None })
    }

    /// Freezes an opened model and gives it the PEFT adapter in `folder`, to use or train on.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let (config, weights) = AdapterConfig::read(folder)?;
        let weights = Arc::new(weights);
        let model = self.adapted(Adapter { config, weights: Some(weights.clone()) });
        let mut model = model.map_err(|error| error.within(folder.display()))?;
        weights.check(&model.tensors())?;
        if let Some(origin) = model.origin.as_mut().filter(|_| hf::holds_tokenizer(folder)) {
            Arc::make_mut(&mut origin.companions).take_tokenizer_from(folder)?;
            origin.folder = folder.into();
        }
        Ok(model)
    }

    /// Has its adapter train the rows of `tokens` too, in the embedding and the head. One that trains
    /// some rows already stays as it is.
    pub(crate) fn with_trained_tokens(self, tokens: &BTreeSet<u32>) -> Self {
        match (self.origin.clone(), self.adapter.clone()) {
            (Some(origin), Some(mut adapter))
                if adapter.config.tokens.is_empty() && !tokens.is_empty() =>
            {
                let of_table =
                    |table: &TableNames| (table.kind.clone(), Vec::from_iter(tokens.clone()));
                adapter.config.tokens = self.tables.iter().map(of_table).collect();
                Self { data_needs: self.data_needs, ..Self::build(origin, Some(adapter)) }
            }
            _ => self,
        }
    }

    /// The tokens whose rows its adapter trains.
    pub(crate) fn trained_tokens(&self) -> BTreeSet<u32> {
        self.adapter
            .iter()
            .flat_map(|adapter| adapter.config.tokens.values())
            .flatten()
            .copied()
            .collect()
    }

    /// Where the tensor `name` starts from, if it holds rows of tokens that no stored adapter has.
    pub(super) fn rows_of_base(&self, name: &str) -> Option<Result<Vec<f32>>> {
        let table = self.tables.iter().find(|table| table.rows == name)?;
        let adapter = self.adapter.as_ref()?;
        if adapter.weights.iter().any(|stored| stored.names().any(|own| own == name)) {
            return None;
        }
        let ids = &adapter.config.tokens[&table.kind];
        let rows = read_rows(self.stored_weights()?, &table.tensor, ids, self.width.size());
        Some(rows.map(|rows| rows.concat()))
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
        let mut tokens = adapter.config.tokens.values().flatten();
        if let Some(id) = tokens.find(|&&id| id as usize >= self.vocabulary) {
            return Err(Error::input(format!(
                "it trains the token {id}, which the model does not have"
            )));
        }
        if origin.config.tied && adapter.config.tokens.contains_key(hf::HEAD) {
            return Err(Error::input(
                "its trainable_token_indices untie the head from the embedding, which Motley does not follow",
            ));
        }
        let identity = self.base_identity()?;
        let mut stored = adapter.config.base_identity.iter();
        if let Some((key, _)) = stored.find(|&(key, was)| identity.get(key) != Some(was)) {
            let what = if key.starts_with("base") { "weights" } else { &format!("{key} settings") };
            return Err(Error::input(format!(
                "the adapter was trained on other {what} than {} holds now. Name its own base with \
                 --base, or to train with --model. To use it on this one knowingly, delete base.json \
                 or base.sha256 from its folder",
                origin.name
            )));
        }
        adapter.config.base_identity = identity;
        adapter.config.base = Some(origin.name.clone());
        Ok(Self { data_needs: self.data_needs, ..Self::build(origin, Some(adapter)) })
    }

    fn module_kinds(&self) -> Vec<String> {
        let kinds: BTreeSet<_> =
            self.modules.iter().filter_map(|module| module.rsplit('.').next()).collect();
        kinds.into_iter().map(str::to_owned).collect()
    }

    /// Writes the base model with its stored adapter added in, by default in a type that keeps it.
    pub(crate) fn export_merged(&self, to: &Path, dtype: Option<Dtype>) -> Result<()> {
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
        let merged = |name: &str| {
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
            if let Some(table) = self.tables.iter().find(|table| table.tensor == name)
                && let Some(ids) = config.tokens.get(&table.kind)
            {
                let width = self.width.size();
                for (&id, row) in ids.iter().zip(changes.read(&table.rows)?.chunks(width)) {
                    values[id as usize * width..][..width].copy_from_slice(row);
                }
            }
            sane(name, values)
        };
        let dtype = match dtype {
            Some(dtype) => dtype,
            None => dtype_that_keeps_changes(base, tensors.clone(), merged)?,
        };
        hf::export(to, self.companions(), dtype, &tensors, merged)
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
