//! What tells one model from another. Checkpoints and adapters store all of it, so neither a key nor
//! the way to its value may ever change.

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::hf::BaseIdentity;
use super::{Config, Model, RotaryConfig};
use crate::error::Result;
use crate::ranges::blocks;

/// How many numbers of each matrix the cheap hash reads.
const FIRST_NUMBERS: usize = 1024;
/// The hash of all weights is a hash of the hashes of chunks of this size, which bounds its memory.
const CHUNK_NUMBERS: usize = 1 << 20;

impl Model {
    /// What a checkpoint stores to make sure that it is resumed with the same model.
    pub(crate) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let tensors: BTreeMap<_, _> =
            self.parameters.iter().flat_map(|spec| spec.tensors()).collect();
        let shapes = Sha256::digest(json!(tensors).to_string());
        let scale = self.adapter.as_ref().map_or(0.0, |adapter| adapter.config.scale());
        // Checkpoints hold all weights of a full tune, so the rest of its base does not matter.
        let mut identity = match &self.adapter {
            Some(adapter) => adapter.config.base_identity.clone(),
            None => self.cheap_identity()?,
        };
        identity.insert("shapes".into(), format!("{shapes:x}"));
        identity.insert("adapter-scale".into(), scale.to_string());
        if let Some(config) = self.origin.as_ref().map(|origin| &origin.config) {
            let pad_token = config.pad_token.map_or("none".into(), |id| id.to_string());
            identity.insert("pad-token".into(), pad_token);
        }
        if self.parameters.iter().any(|spec| spec.experts.is_some()) {
            let weight = self.balance_loss.map_or(0.0, |loss| loss.weight);
            identity.insert("balance-loss".into(), weight.to_string());
        }
        Ok(identity)
    }

    /// Differs between any two sets of starting weights, however near they are. It reads all
    /// that are trained, and an adapter's identity covers all of its base.
    pub(crate) fn hash_of_start(&self) -> Result<[u8; 32]> {
        let is_stored = |&parameter: &_| self.starts_from_file(parameter);
        let stored = self.trained(self.all_parameters().filter(is_stored)).into_iter();
        let tensors = stored.flat_map(|parameter| self.spec(parameter).tensors()).collect();
        // Random weights follow from the seed, which a run cannot change.
        let read = |name: &str, numbers| self.initial_part(name, numbers, 0);
        let base = self.adapter.as_ref().map(|adapter| &adapter.config.base_identity);
        let of_base = base.and_then(|identity| identity.get("base-weights"));
        let hash = Sha256::new_with_prefix(hash_of_tensors(&tensors, read)?);
        Ok(hash.chain_update(of_base.map_or("", String::as_str)).finalize().into())
    }

    /// All that an adapter on this model depends on. It reads every weight.
    pub(super) fn base_identity(&self) -> Result<BaseIdentity> {
        let mut identity = self.cheap_identity()?;
        identity.insert("base-weights".into(), self.hash_of_all_weights()?);
        Ok(identity)
    }

    fn cheap_identity(&self) -> Result<BaseIdentity> {
        let mut identity = vec![("base", self.hash_of_first_numbers()?)];
        if let Some(config) = self.origin.as_ref().map(|origin| &origin.config) {
            // The sum is rounded, because platforms differ in the last bit of a power.
            let turning = config.rotary.frequencies.iter().filter(|&&frequency| frequency > 0.0);
            let rotary = turning.fold(0.0, |sum, &frequency| sum + f64::from(frequency).ln());
            identity.extend([
                ("norm-eps", config.norm_eps.to_string()),
                ("heads", config.heads.to_string()),
                ("rotary", format!("{rotary:.2}")),
            ]);
            identity.extend(hash_of_layer_settings(config).map(|hash| ("layers", hash)));
        }
        Ok(identity.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    pub(super) fn base_tensors(&self) -> BTreeMap<String, Vec<usize>> {
        let base = self.parameters.iter().filter(|spec| spec.frozen || self.adapter.is_none());
        base.flat_map(|spec| spec.tensors()).collect()
    }

    pub(super) fn hash_of_first_numbers(&self) -> Result<String> {
        let Some(weights) = self.stored_weights() else { return Ok(String::new()) };
        let mut hash = Sha256::new();
        for (name, _) in self.base_tensors().iter().filter(|(_, shape)| shape.len() == 2) {
            hash.update(bytemuck::cast_slice(&weights.read_part(name, 0..FIRST_NUMBERS)?));
        }
        Ok(format!("{:x}", hash.finalize()))
    }

    fn hash_of_all_weights(&self) -> Result<String> {
        let Some(weights) = self.stored_weights() else { return Ok(String::new()) };
        hash_of_tensors(&self.base_tensors(), |name, numbers| weights.read_part(name, numbers))
    }
}

/// Hashes the values that `read` gives, so that the same values in another type or in other shards
/// give the same hash.
fn hash_of_tensors(
    tensors: &BTreeMap<String, Vec<usize>>,
    read: impl Fn(&str, Range<usize>) -> Result<Vec<f32>> + Sync,
) -> Result<String> {
    let chunks = tensors.iter().flat_map(|(name, shape)| {
        blocks(shape.iter().product(), CHUNK_NUMBERS).map(move |numbers| (name, numbers))
    });
    let hash = |(name, numbers): (&String, Range<usize>)| {
        Ok(Sha256::digest(bytemuck::cast_slice(&read(name, numbers)?)))
    };
    let hashes: Result<Vec<_>> = chunks.collect::<Vec<_>>().into_par_iter().map(hash).collect();
    Ok(format!("{:x}", hashes?.iter().fold(Sha256::new(), Sha256::chain_update).finalize()))
}

/// Covers the other settings that change the maths but no tensor's shape. None if a model has none.
fn hash_of_layer_settings(config: &Config) -> Option<String> {
    let RotaryConfig { attention_factor, long, query_scale, .. } = &config.rotary;
    let windows = config.windows.iter().enumerate();
    let windows =
        windows.filter(|(_, window)| window.is_some_and(|size| size < config.max_positions));
    let windows: Vec<_> = windows.collect();
    let all = [
        json!(windows),
        json!(attention_factor),
        json!(long),
        json!(query_scale),
        json!(config.layer_scalars),
        config.own.clone(),
    ];
    let texts = all.each_ref().map(rounded_values);
    let is_plain = texts.iter().all(String::is_empty);
    (!is_plain).then(|| format!("{:x}", Sha256::digest(texts.join(";"))))
}

/// All that `value` holds, in order and without keys. Fractions are rounded, because platforms differ
/// in the last bit of a power.
fn rounded_values(value: &Value) -> String {
    let join = |values: Vec<String>| values.join(",");
    match value {
        Value::Null => String::new(),
        Value::Array(items) => join(items.iter().map(rounded_values).collect()),
        Value::Object(fields) => join(fields.values().map(rounded_values).collect()),
        Value::Number(number) if number.is_f64() => {
            format!("{:.3e}", number.as_f64().unwrap_or(0.0))
        }
        other => other.to_string(),
    }
}
