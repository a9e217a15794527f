//! A microbatch as shaders read it.

use std::collections::HashMap;
use std::sync::Arc;

use super::packed::NONE;
use super::{Kernels, Packed};
use crate::gpu::{ElementType, QUAD, Tensor};

/// A microbatch on the host and on a device.
#[derive(Clone)]
pub struct Tokens {
    pub packed: Arc<Packed>,
    /// For each token: its id, its target, and the previous and next place with the same id.
    pub(super) records: Tensor,
    /// For each token: where its example starts and ends.
    pub(super) spans: Tensor,
    /// For each token with a target: its place, that target, and the weight of its gradient.
    pub(super) trained: Tensor,
    /// For each token: its row in `trained`, or `NONE`.
    pub(super) ranks: Tensor,
}

impl Tokens {
    pub fn count(&self) -> usize {
        self.packed.ids().len()
    }
}

fn trained_record(place: usize, target: u32, weight: f32) -> [u32; QUAD] {
    [place as u32, target, weight.to_bits(), NONE]
}

impl Kernels {
    /// The same tokens, for a head that multiplies each example's gradient by its weight.
    pub fn weigh_examples(&mut self, tokens: &Tokens, weights: &[f32]) -> Tokens {
        let Tokens { packed, .. } = tokens;
        assert_eq!(weights.len(), packed.examples().len());
        let mut records = Vec::new();
        for (example, &weight) in packed.examples().iter().zip(weights) {
            let record =
                |place: usize| Some(trained_record(place, packed.targets()[place]?, weight));
            records.extend(example.clone().filter_map(record));
        }
        let trained = self.per_token(ElementType::U32, records.len(), QUAD);
        self.stream.upload(&trained, bytemuck::cast_slice(&records));
        Tokens { trained, ..tokens.clone() }
    }

    pub fn upload_tokens(&mut self, packed: &Packed) -> Tokens {
        // `records`, `spans`, `trained` and `ranks` are uploaded together, as the four quads of
        // each row.
        let mut rows = vec![[[NONE; QUAD]; 4]; packed.ids().len()];
        let mut last_seen = HashMap::new();
        let mut trained = 0;
        for (place, span) in packed.spans().enumerate() {
            let id = packed.ids()[place];
            let target = packed.targets()[place].unwrap_or(NONE);
            let previous = last_seen.insert(id, place as u32);
            if let Some(previous) = previous {
                rows[previous as usize][0][3] = place as u32;
            }
            rows[place][0] = [id, target, previous.unwrap_or(NONE), NONE];
            rows[place][1] = [span.start as u32, span.end as u32, 0, 0];
            if target != NONE {
                rows[trained][2] = trained_record(place, target, 1.0);
                rows[place][3][0] = trained as u32;
                trained += 1;
            }
        }
        let all = self.per_token(ElementType::U32, rows.len(), 4 * QUAD);
        self.stream.upload(&all, bytemuck::cast_slice(&rows));
        let record = |index: usize| all.slice_cols(&(index * QUAD..(index + 1) * QUAD));
        Tokens {
            packed: Arc::new(packed.clone()),
            records: record(0),
            spans: record(1),
            trained: record(2).slice_rows(&(0..trained)),
            ranks: record(3),
        }
    }
}
