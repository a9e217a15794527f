//! Merging a LoRA adapter into its base model, a range of rows at a time.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;

use super::Model;
use super::export::{Fetch, until};
use super::hf::{self, AdapterConfig, ExpertMatrix, StoredWeights, ValueSink};
use super::origin::LoraAdapter;
use super::parameter::transpose;
use super::result::{DtypeChoice, refuse_diverged};
use super::row_ranges::RANGE_LEN;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::ranges::blocks;
use crate::setting::MERGE;
use crate::stop::StopToken;

impl Model {
    /// Writes the base model with its stored adapter added in, by default in a type that keeps it.
    pub(crate) fn export_merged(
        &self,
        to: &Path,
        dtype: Option<Dtype>,
        stop: &StopToken,
    ) -> Result<()> {
        self.export_merged_in_ranges(to, dtype, RANGE_LEN, stop)
    }

    /// Holds `range_len` numbers of the base at a time, or one row if that is longer.
    pub(crate) fn export_merged_in_ranges(
        &self,
        to: &Path,
        dtype: Option<Dtype>,
        range_len: usize,
        stop: &StopToken,
    ) -> Result<()> {
        self.write_merged(dtype, range_len, |dtype, tensors, fetch| {
            hf::export(to, self.companions(), dtype, tensors, until(stop, fetch))
        })
    }

    /// Has `write` store the merged tensors, whole or not at all. It is called again if the type that
    /// is tried first does not keep the adapter's change.
    pub(super) fn write_merged(
        &self,
        dtype: Option<Dtype>,
        range_len: usize,
        mut write: impl FnMut(Dtype, &[(String, Vec<usize>)], Fetch) -> Result<()>,
    ) -> Result<()> {
        let (Some(base), Some(LoraAdapter { config, weights: Some(changes) })) =
            (self.stored_weights(), &self.adapter)
        else {
            return Err(Error::input(format!("there is no adapter to merge. Leave out {MERGE}")));
        };
        let read_base = |name: &str, elements: Range<usize>| self.read_base(name, elements);
        let frozen = self.parameters.iter().filter(|spec| spec.frozen);
        let tensors: Vec<_> = frozen.flat_map(|spec| spec.tensors()).collect();

        let mut expert_changes = ExpertChanges { config, stored: changes, recent: HashMap::new() };
        let merged = |name: &str, sink: ValueSink| {
            let (_, shape) = tensors.iter().find(|(own, _)| own == name).expect("a listed tensor");
            let cols: usize = shape[1..].iter().product();
            let change = match expert_changes.product_for(name, shape[0], cols)? {
                Some(product) => Change { product: Some(product), ..Change::default() },
                None => self.change_to(name, config, changes)?,
            };
            for rows in blocks(shape[0], range_len / cols) {
                let mut values = read_base(name, rows.start * cols..rows.end * cols)?;
                change.apply(rows, &mut values);
                refuse_diverged(name, &values)?;
                sink(&values)?;
            }
            Ok(())
        };
        let choice = match dtype {
            Some(dtype) => DtypeChoice::given(dtype),
            None => DtypeChoice::against(base.dtype(), read_base),
        };
        choice.write(merged, |dtype, fetch| write(dtype, &tensors, fetch))
    }

    /// Reads what the adapter does to the base's tensor `name`.
    fn change_to(
        &self,
        name: &str,
        config: &AdapterConfig,
        changes: &StoredWeights,
    ) -> Result<Change> {
        let mut change = Change::default();
        let [a, b] = AdapterConfig::tensor_names(name.strip_suffix(".weight").unwrap_or(name));
        if self.find(&a).is_ok() {
            let rank = config.rank;
            let a = changes.read(&a)?;
            let b = changes.read(&b)?;
            let [left, right] = if self.spec(self.find(name)?).transposed {
                [transpose(&a, rank), transpose(&b, b.len() / rank)]
            } else {
                [b, a]
            };
            change.product = Some(Product { left, right, rank, scale: config.scale() });
        }
        if let Some(table) = self.tables.iter().find(|table| table.tensor == name)
            && let Some(ids) = config.tokens.get(&table.kind)
        {
            let rows = changes.read(&table.rows)?;
            let rows = ids.iter().zip(rows.chunks(self.width.size()));
            change.new_rows = rows.map(|(&id, row)| (id as usize, row.to_vec())).collect();
        }
        Ok(change)
    }
}

/// Picks single experts' changes out of the tensors that hold those of a whole layer.
struct ExpertChanges<'a> {
    config: &'a AdapterConfig,
    stored: &'a StoredWeights,
    /// The name and the values of the last B of each kind. Every expert has columns all over it.
    recent: HashMap<ExpertMatrix, (String, Vec<f32>)>,
}

impl ExpertChanges<'_> {
    /// The change to the tensor `name` of `rows` by `cols`, if that belongs to an adapted expert.
    fn product_for(&mut self, name: &str, rows: usize, cols: usize) -> Result<Option<Product>> {
        let Some(tensor) = hf::ExpertTensor::named(name) else { return Ok(None) };
        let hf::ExpertTensor { experts, expert, matrix, part } = tensor;
        let Some(change) = self.config.expert_change(experts, matrix) else { return Ok(None) };
        let rank = change.rank;
        let [a, b] = AdapterConfig::tensor_names(&change.wrapper);
        if self.recent.get(&matrix).is_none_or(|(known, _)| *known != b) {
            self.recent.insert(matrix, (b.clone(), self.stored.read(&b)?));
        }
        let (_, all_b) = &self.recent[&matrix];
        let of_part = all_b.chunks(all_b.len() / matrix.parts().len()).nth(part).expect("a part");
        let count = of_part.len() / (rows * rank);
        Ok(Some(Product {
            left: of_part[expert..].iter().step_by(count).copied().collect(),
            right: self.stored.read_part(&a, expert * rank * cols..(expert + 1) * rank * cols)?,
            rank,
            scale: change.scale,
        }))
    }
}

/// What an adapter does to one tensor of its base.
#[derive(Default)]
struct Change {
    product: Option<Product>,
    /// The trained rows of a table, each with its token.
    new_rows: Vec<(usize, Vec<f32>)>,
}

/// `scale left right` is added to a matrix as its file has it: `B A`, or the transpose of that.
struct Product {
    left: Vec<f32>,
    right: Vec<f32>,
    rank: usize,
    scale: f32,
}

impl Change {
    /// Changes the `values` of some of the tensor's `rows`.
    fn apply(&self, rows: Range<usize>, values: &mut [f32]) {
        let cols = values.len() / rows.len();
        if let Some(Product { left, right, rank, scale }) = &self.product {
            let left = left[rows.start * rank..rows.end * rank].par_chunks(*rank);
            values.par_chunks_mut(cols).zip(left).for_each(|(row, factors)| {
                let mut change = vec![0.0; cols];
                for (factor, terms) in factors.iter().zip(right.chunks(cols)) {
                    change.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
                }
                row.iter_mut().zip(change).for_each(|(value, change)| *value += scale * change);
            });
        }
        for (id, row) in self.new_rows.iter().filter(|(id, _)| rows.contains(id)) {
            values[(id - rows.start) * cols..][..cols].copy_from_slice(row);
        }
    }
}
