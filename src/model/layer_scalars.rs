//! The constant factors on layers' outputs, which Gemma 4 stores among its weights and never trains.

use super::config::Config;
use super::hf::{CarriedTensor, LAYER_SCALAR, StoredWeights, plain_name};
use crate::error::Result;

impl Config {
    /// Takes the layers' factors from `weights`. Returns those that no file has, for results to get.
    pub(super) fn read_layer_scalars(
        &mut self,
        weights: Option<&StoredWeights>,
    ) -> Result<Vec<CarriedTensor>> {
        let names: Vec<_> = (0..self.layer_scalars.len())
            .map(|index| format!("{}.layers.{index}{LAYER_SCALAR}", self.body()))
            .collect();
        let Some(weights) = weights else {
            let scalars = names.into_iter().zip(&self.layer_scalars);
            return Ok(scalars.map(|(name, &value)| CarriedTensor::scalar(name, value)).collect());
        };
        let mut stored: Vec<_> = weights.layer_scalars().collect();
        for (name, value) in names.iter().zip(&mut self.layer_scalars) {
            let at = stored.iter().position(|tensor| plain_name(&tensor.name) == plain_name(name));
            let at = at.ok_or_else(|| weights.mismatch(format!("the weights lack {name}")))?;
            let found = stored.swap_remove(at).as_scalar()?;
            *value = found.ok_or_else(|| weights.mismatch(format!("{name} is not one number")))?;
        }
        match stored.first() {
            Some(other) => {
                Err(weights.mismatch(format!("the model has no place for {}", other.name)))
            }
            None => Ok(Vec::new()),
        }
    }
}
