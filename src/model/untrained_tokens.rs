//! Tokens whose rows a base model has never trained.
//!
//! Such rows are zero, or all alike, because pretraining only ever lowered their logits. An adapter
//! on a frozen head cannot then prefer one of them to the others, so it must train those rows too.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Model;
use super::definition::TableNames;
use super::hf::StoredWeights;
use crate::error::Result;
use crate::statistics::median_high;

/// How many rows are sampled from all over the table, to learn how far apart trained rows lie.
const SAMPLED_ROWS: usize = 256;
/// How many rows on each side of a token, and at the end of the table, it is compared with.
/// Vocabularies end in padding, and their reserved tokens lie next to the markers that are in use.
const NEIGHBOURS: u32 = 64;
/// Two rows are alike if their distance is at most this share of the median distance from the mean
/// row. SmolLM2's unused markers are within 0.03 of another row, and its rarest trained tokens are
/// 0.33 from any.
const ALIKE: f32 = 0.15;

impl Model {
    /// Those of `tokens` that look untrained in the embedding or in the head.
    pub(crate) fn untrained_among(&self, tokens: &BTreeSet<u32>) -> Result<BTreeSet<u32>> {
        self.tables.iter().map(|table| self.untrained_in(table, tokens)).flatten_ok().collect()
    }

    /// Those of `tokens` that look untrained in one table.
    pub(super) fn untrained_in(
        &self,
        table: &TableNames,
        tokens: &BTreeSet<u32>,
    ) -> Result<BTreeSet<u32>> {
        let mut untrained = BTreeSet::new();
        let Some(weights) = self.stored_weights().filter(|_| !tokens.is_empty()) else {
            return Ok(untrained);
        };
        let count = self.vocabulary as u32;
        let around = tokens.iter().chain([&count]);
        let near = around.flat_map(|&id| id.saturating_sub(NEIGHBOURS)..count.min(id + NEIGHBOURS));
        let near: BTreeSet<_> = near.collect();
        let rows = |ids: &[u32]| read_rows(weights, &table.tensor, ids, self.width.size());
        let step = self.vocabulary.div_ceil(SAMPLED_ROWS);
        let sample = rows(&(0..count).step_by(step).collect::<Vec<_>>())?;
        let mean = mean_of(&sample);
        let distances = sample.iter().map(|row| f64::from(distance(row, &mean)));
        let limit = ALIKE * median_high(distances).expect("a sampled row") as f32;

        let near_rows = rows(&near.iter().copied().collect::<Vec<_>>())?;
        let others = || near.iter().zip(&near_rows);
        let zeros = vec![0.0; mean.len()];
        for (&id, row) in others().filter(|(id, _)| tokens.contains(id)) {
            let rivals = others().filter(|(other, _)| **other != id).map(|(_, row)| row);
            // A table that was enlarged has the mean row for each new token.
            if rivals.chain([&zeros, &mean]).any(|rival| distance(row, rival) <= limit) {
                untrained.insert(id);
            }
        }
        Ok(untrained)
    }
}

pub fn read_rows(
    weights: &StoredWeights,
    table: &str,
    ids: &[u32],
    width: usize,
) -> Result<Vec<Vec<f32>>> {
    let row = |&id: &u32| weights.read_part(table, id as usize * width..(id as usize + 1) * width);
    ids.iter().map(row).collect()
}

fn mean_of(rows: &[Vec<f32>]) -> Vec<f32> {
    let column = |at: usize| rows.iter().map(|row| row[at]).sum::<f32>() / rows.len() as f32;
    (0..rows[0].len()).map(column).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}
