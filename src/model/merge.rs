//! Merging a LoRA adapter into its base model.

use std::path::Path;

use rayon::prelude::*;

use super::Model;
use super::hf::{self, AdapterConfig};
use super::origin::LoraAdapter;
use super::parameter::transpose;
use super::result::{dtype_that_keeps_changes, refuse_diverged};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::setting::MERGE;

impl Model {
    /// Writes the base model with its stored adapter added in, by default in a type that keeps it.
    pub(crate) fn export_merged(&self, to: &Path, dtype: Option<Dtype>) -> Result<()> {
        let (Some(base), Some(LoraAdapter { config, weights: Some(changes) })) =
            (self.stored_weights(), &self.adapter)
        else {
            return Err(Error::input(format!("there is no adapter to merge. Leave out {MERGE}")));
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
                add_product(&mut values, changes.read(&b)?, changes.read(&a)?, config, transposed);
            }
            if let Some(table) = self.tables.iter().find(|table| table.tensor == name)
                && let Some(ids) = config.tokens.get(&table.kind)
            {
                let width = self.width.size();
                for (&id, row) in ids.iter().zip(changes.read(&table.rows)?.chunks(width)) {
                    values[id as usize * width..][..width].copy_from_slice(row);
                }
            }
            refuse_diverged(name, values)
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
    b: Vec<f32>,
    a: Vec<f32>,
    config: &AdapterConfig,
    transposed: bool,
) {
    let rank = config.rank;
    let scale = config.scale();
    let [left, right] =
        if transposed { [transpose(&a, rank), transpose(&b, b.len() / rank)] } else { [b, a] };
    let cols = right.len() / rank;
    matrix.par_chunks_mut(cols).zip(left.par_chunks(rank)).for_each(|(row, factors)| {
        let mut change = vec![0.0; cols];
        for (factor, terms) in factors.iter().zip(right.chunks(cols)) {
            change.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
        row.iter_mut().zip(change).for_each(|(value, change)| *value += scale * change);
    });
}
