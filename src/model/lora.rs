//! Giving a model a LoRA adapter: a new one, or one that PEFT's files hold.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::Model;
use super::definition::TableNames;
use super::hf::{self, AdapterConfig, ExpertMatrix, ExpertSizes, ends_in};
use super::origin::LoraAdapter;
use crate::error::{Error, Result};
use crate::setting::{BASE, LORA_ALPHA, LORA_DROPOUT, LORA_RANK, LORA_TARGETS, MERGE, MODEL};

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
    /// An adapter on all linear layers but the head, with an alpha of twice the rank.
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
                "{LORA_RANK} must be from 1 to 65536 and {LORA_ALPHA} above 0, not {rank} and {alpha}"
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
            base_samples: Default::default(),
            base_quantize: Default::default(),
            tokens: Default::default(),
            rank,
            alpha,
            rank_stabilised: false,
            dropout: 0.0,
            targets,
            expert_sizes: ExpertSizes::usual(rank, alpha),
        };
        self.adapted(LoraAdapter { config, weights: None })
    }

    /// Freezes an opened model and gives it the PEFT adapter in `folder`, to use or train on.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let (mut config, weights) = AdapterConfig::read(folder)?;
        // A wrapper's text model has other names in each class and version of transformers.
        for target in &mut config.targets {
            if let Some(module) = self.modules.iter().find(|own| hf::plain_name(own) == *target) {
                target.clone_from(module);
            }
        }
        let weights = Arc::new(weights);
        let model = self.adapted(LoraAdapter { config, weights: Some(weights.clone()) });
        let mut model = model.map_err(|error| error.within(folder.display()))?;
        weights.check(&model.tensors())?;
        if let Some(origin) = model.origin.as_mut().filter(|_| hf::holds_tokenizer(folder)) {
            Arc::make_mut(&mut origin.companions).take_tokenizer_from(folder)?;
            origin.folder = folder.into();
        }
        Ok(model)
    }

    /// Has training drop this share of the numbers that the adapter reads, as PEFT's `lora_dropout`
    /// does. It replaces the rate that a stored adapter has.
    pub fn with_lora_dropout(mut self, rate: f64) -> Result<Self> {
        let Some(LoraAdapter { config, .. }) = &mut self.adapter else {
            return Err(Error::input(format!(
                "{LORA_DROPOUT} needs an adapter: give a {LORA_RANK}"
            )));
        };
        if !(0.0..1.0).contains(&rate) {
            return Err(Error::input(format!(
                "{LORA_DROPOUT} must be at least 0 and below 1, not {rate}"
            )));
        }
        if rate > 0.0 && config.targets.iter().any(|target| ExpertMatrix::of(target).is_some()) {
            return Err(Error::input(format!(
                "PEFT cannot load an adapter that has dropout and changes experts. Leave out \
                 {LORA_DROPOUT}, or name only other layers in {LORA_TARGETS}"
            )));
        }
        config.dropout = rate;
        Ok(self)
    }

    /// The same model, with its adapter starting from the weights in `folder`.
    pub(crate) fn with_adapter_weights(mut self, folder: &Path) -> Result<Self> {
        let (_, weights) = AdapterConfig::read(folder)?;
        self.adapter.as_mut().expect("the model has an adapter").weights = Some(Arc::new(weights));
        Ok(self)
    }

    /// Makes the adapter also train the rows of `tokens`, in the embedding and the head. An adapter
    /// that already trains some rows is left as it is.
    pub(crate) fn with_trained_tokens(self, tokens: &BTreeSet<u32>) -> Self {
        match (self.origin.clone(), self.adapter.clone()) {
            (Some(origin), Some(mut adapter))
                if adapter.config.tokens.is_empty() && !tokens.is_empty() =>
            {
                let of_table =
                    |table: &TableNames| (table.kind.clone(), Vec::from_iter(tokens.clone()));
                adapter.config.tokens = self.tables.iter().map(of_table).collect();
                self.rebuilt(origin, Some(adapter))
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

    /// Checks that the adapter suits this model, and builds the model again with it.
    fn adapted(self, mut adapter: LoraAdapter) -> Result<Self> {
        if self.adapter.is_some() {
            return Err(Error::input(format!(
                "the model has an adapter already. Merge that first, with `motley export {MERGE}`"
            )));
        }
        let is_unknown = |target: &&String| {
            let is_named = |module: &String| {
                ends_in(module, target)
                    || part_names(module).iter().any(|part| ends_in(part, target))
            };
            !self.modules.iter().any(is_named)
        };
        let unknown = adapter.config.targets.iter().find(is_unknown);
        let known = self.module_kinds().join(", ");
        let mut origin = self
            .origin
            .clone()
            .ok_or_else(|| Error::input("LoRA needs an opened Hugging Face model"))?;
        if let Some(target) = unknown {
            return Err(Error::input(format!(
                "the model has no linear layer {target} to adapt. It has {known}"
            )));
        }
        // In PEFT, the end of a name would also select a vision tower's modules, or experts.
        let has_experts = self.modules.iter().any(|module| ExpertMatrix::of(module).is_some());
        if origin.config.wrapper.is_some() || has_experts {
            adapter.config.targets = self.whole_names(&adapter.config.targets)?;
        }
        origin.grow_vocabulary(&self.tables, self.vocabulary_with(&adapter.config)?);
        if origin.config.tied && adapter.config.tokens.contains_key(hf::HEAD) {
            return Err(Error::input(
                "its trainable_token_indices untie the head from the embedding, which Motley does not follow",
            ));
        }
        let identity = self.base_identity()?;
        let is_of_weights = |key: &str| key.starts_with("base");
        // An adapter on a quantised model also suits the model that it was made from.
        let is_source = self.is_source_of(&adapter.config.base_samples)?;
        let stored = adapter.config.base_identity.iter();
        let mut stored = stored.filter(|(key, _)| !(is_source && is_of_weights(key)));
        if let Some((key, _)) = stored.find(|&(key, was)| identity.get(key) != Some(was)) {
            let what = if is_of_weights(key) { "weights" } else { &format!("{key} settings") };
            let advice = match Self::find_earlier_result(
                &origin.name,
                &adapter.config.base_identity,
            ) {
                Some(base) => format!(
                    "Its own base is now {}: name that with {BASE}, or to train with {MODEL}",
                    base.display()
                ),
                None => format!(
                    "Name its own base with {BASE}, or to train with {MODEL}. To use it on this one \
                     knowingly, delete base.json or base.sha256 from its folder"
                ),
            };
            return Err(Error::input(format!(
                "the adapter was trained on other {what} than {} holds now. {advice}",
                origin.name
            )));
        }
        adapter.config.base_identity = identity;
        adapter.config.base_samples = self.samples_if_converted()?;
        adapter.config.base = Some(origin.name.clone());
        let dropout = adapter.config.dropout;
        self.rebuilt(origin, Some(adapter)).with_lora_dropout(dropout)
    }

    /// An adapter may add tokens, if it has all of their rows in the embedding and the head.
    fn vocabulary_with(&self, adapter: &AdapterConfig) -> Result<usize> {
        let vocabulary = adapter.vocabulary_on(self.vocabulary);
        let has_new_rows = |table: &TableNames| {
            let ids = adapter.tokens.get(&table.kind).into_iter().flatten();
            ids.filter(|&&id| id as usize >= self.vocabulary).count()
                == vocabulary - self.vocabulary
        };
        if !self.tables.iter().all(has_new_rows) {
            return Err(Error::input(format!(
                "it trains the token {}, which the model does not have",
                vocabulary - 1
            )));
        }
        Ok(vocabulary)
    }

    /// The linear layers that `targets` name. As in PEFT, the experts' gate and up may also be named
    /// apart, but only both.
    fn whole_names(&self, targets: &[String]) -> Result<Vec<String>> {
        let is_target = |name: &String| targets.iter().any(|target| ends_in(name, target));
        let mut names = Vec::new();
        for module in &self.modules {
            let (named, others): (Vec<_>, Vec<_>) =
                part_names(module).into_iter().partition(is_target);
            match (named.first(), others.first()) {
                (Some(named), Some(other)) if !is_target(module) => {
                    return Err(Error::input(format!(
                        "{named} cannot be adapted without {other}, since PEFT has one matrix for both"
                    )));
                }
                (None, _) if !is_target(module) => {}
                _ => names.push(module.clone()),
            }
        }
        Ok(names)
    }

    /// The last parts of the linear layers' names, such as `q_proj`, without repeats.
    fn module_kinds(&self) -> Vec<String> {
        let kinds: BTreeSet<_> =
            self.modules.iter().filter_map(|module| module.rsplit('.').next()).collect();
        kinds.into_iter().map(str::to_owned).collect()
    }
}

/// For a matrix of experts, the names of the matrices that it is made of.
fn part_names(module: &str) -> Vec<String> {
    let Some((experts, matrix)) = ExpertMatrix::of(module) else { return Vec::new() };
    matrix.parts().iter().map(|part| format!("{experts}.{part}")).collect()
}
