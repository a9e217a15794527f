//! What tells one model from another. Checkpoints and adapters store all of it, so neither a key nor
//! the way to its value may ever change.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::Model;
use crate::error::Result;

/// Of each matrix. Reading all would take long, and any training changes these too.
const HASHED_NUMBERS: usize = 1024;

impl Model {
    pub(crate) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let tensors: BTreeMap<_, _> =
            self.parameters.iter().flat_map(|spec| spec.tensors()).collect();
        let shapes = Sha256::digest(serde_json::json!(tensors).to_string());
        let scale = self.adapter.as_ref().map_or(0.0, |adapter| adapter.config.scale());
        let mut identity = vec![
            ("shapes", format!("{shapes:x}")),
            ("base", self.weights_hash()?),
            ("adapter-scale", scale.to_string()),
        ];
        if let Some(config) = self.origin.as_ref().map(|origin| &origin.config) {
            // Rounded, because platforms differ in the last bit of a power.
            let turning = config.rotary_frequencies.iter().filter(|&&frequency| frequency > 0.0);
            let rotary = turning.fold(0.0, |sum, &frequency| sum + f64::from(frequency).ln());
            identity.extend([
                ("norm-eps", config.norm_eps.to_string()),
                ("heads", config.heads.to_string()),
                ("pad-token", config.pad_token.map_or("none".into(), |id| id.to_string())),
                ("rotary", format!("{rotary:.2}")),
            ]);
        }
        Ok(identity.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// Of the start of every matrix of the base, whichever of them a merged adapter has changed.
    pub(super) fn weights_hash(&self) -> Result<String> {
        let Some(weights) = self.stored_weights() else { return Ok(String::new()) };
        let base = self.parameters.iter().filter(|spec| spec.frozen || self.adapter.is_none());
        let tensors: BTreeMap<_, _> = base.flat_map(|spec| spec.tensors()).collect();
        let mut hash = Sha256::new();
        for (name, _) in tensors.iter().filter(|(_, shape)| shape.len() == 2) {
            hash.update(bytemuck::cast_slice(&weights.read_first(name, HASHED_NUMBERS)?));
        }
        Ok(format!("{:x}", hash.finalize()))
    }
}
