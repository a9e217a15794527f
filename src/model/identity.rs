//! What tells one model from another. Checkpoints and adapters store all of it, so neither a key nor
//! the way to its value may ever change.

use std::collections::BTreeMap;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::Model;
use super::hf::BaseIdentity;
use crate::error::Result;

/// How many numbers of each matrix the cheap hash reads.
const FIRST_NUMBERS: usize = 1024;
/// The hash of all weights is a hash of the hashes of pieces of this size, which bounds its memory.
const PIECE_NUMBERS: usize = 1 << 20;

impl Model {
    /// What a checkpoint stores to make sure that it is resumed with the same model.
    pub(crate) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let tensors: BTreeMap<_, _> =
            self.parameters.iter().flat_map(|spec| spec.tensors()).collect();
        let shapes = Sha256::digest(serde_json::json!(tensors).to_string());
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
        Ok(identity)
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
        }
        Ok(identity.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    pub(super) fn base_tensors(&self) -> BTreeMap<String, Vec<usize>> {
        let base = self.parameters.iter().filter(|spec| spec.frozen || self.adapter.is_none());
        base.flat_map(|spec| spec.tensors()).collect()
    }

    fn hash_of_first_numbers(&self) -> Result<String> {
        let Some(weights) = self.stored_weights() else { return Ok(String::new()) };
        let mut hash = Sha256::new();
        for (name, _) in self.base_tensors().iter().filter(|(_, shape)| shape.len() == 2) {
            hash.update(bytemuck::cast_slice(&weights.read_part(name, 0..FIRST_NUMBERS)?));
        }
        Ok(format!("{:x}", hash.finalize()))
    }

    /// Hashes the weights' values, so that the same values in another type or in other shards give
    /// the same hash.
    fn hash_of_all_weights(&self) -> Result<String> {
        let Some(weights) = self.stored_weights() else { return Ok(String::new()) };
        let tensors = self.base_tensors();
        let pieces = tensors.iter().flat_map(|(name, shape)| {
            (0..shape.iter().product()).step_by(PIECE_NUMBERS).map(move |start| (name, start))
        });
        let hash = |(name, start): (&String, usize)| {
            let values = weights.read_part(name, start..start + PIECE_NUMBERS)?;
            Ok(Sha256::digest(bytemuck::cast_slice(&values)))
        };
        let hashes: Result<Vec<_>> = pieces.collect::<Vec<_>>().into_par_iter().map(hash).collect();
        Ok(format!("{:x}", hashes?.iter().fold(Sha256::new(), Sha256::chain_update).finalize()))
    }
}
