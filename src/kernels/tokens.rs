//! A microbatch as kernels read it: examples end to end, with no padding between them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Kernels;
use crate::gpu::{ElementType, QUAD, Tensor};

/// `NONE` in the shaders.
pub(super) const NONE: u32 = u32::MAX;

/// A microbatch on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packed {
    ids: Vec<u32>,
    targets: Vec<Option<u32>>,
    examples: Vec<Range<usize>>,
    /// The tokens that came before, when one text is generated piece by piece.
    past: usize,
}

impl Packed {
    /// Adds an example in which `inputs[t]` should predict `targets[t]`.
    pub fn push(&mut self, inputs: &[u32], targets: &[Option<u32>]) {
        assert_eq!(inputs.len(), targets.len());
        self.examples.push(self.ids.len()..self.ids.len() + inputs.len());
        self.ids.extend(inputs);
        self.targets.extend(targets);
    }

    /// More of a text, of which `past` tokens have gone through the model already.
    pub fn continuing(past: usize, inputs: &[u32]) -> Self {
        let mut packed = Self { past, ..Self::default() };
        packed.push(inputs, &vec![None; inputs.len()]);
        packed
    }

    pub fn past(&self) -> usize {
        self.past
    }

    /// The same examples, with each token's position in its example as its id.
    pub fn positions(&self) -> Self {
        let positions =
            self.examples.iter().flat_map(|example| self.past..self.past + example.len());
        let (ids, targets) =
            (positions.map(|position| position as u32).collect(), vec![None; self.ids.len()]);
        Self { ids, targets, ..self.clone() }
    }

    /// One example that trains nothing, with each id's place in `list` as its id. Ids that are not
    /// listed get one beyond every table.
    pub fn places_in(list: &[u32], ids: impl Iterator<Item = u32>) -> Self {
        let places: HashMap<_, _> = list.iter().copied().zip(0..).collect();
        Self::continuing(0, &ids.map(|id| *places.get(&id).unwrap_or(&NONE)).collect::<Vec<_>>())
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Among the inputs and the targets.
    pub fn largest_id(&self) -> u32 {
        self.ids.iter().chain(self.targets.iter().flatten()).copied().max().unwrap_or(0)
    }

    pub fn targets(&self) -> &[Option<u32>] {
        &self.targets
    }

    pub fn examples(&self) -> &[Range<usize>] {
        &self.examples
    }

    /// For each token, its example.
    pub(super) fn spans(&self) -> impl Iterator<Item = &Range<usize>> {
        self.examples.iter().flat_map(|example| example.clone().map(move |_| example))
    }
}

/// A microbatch on the host and on a device.
#[derive(Clone)]
pub struct Tokens {
    pub packed: Arc<Packed>,
    /// For each token: its id, its target, and the previous and next place with the same id.
    pub(super) records: Tensor,
    /// For each token: where its example starts and ends.
    pub(super) spans: Tensor,
    /// For each token with a target: its place, and that target.
    pub(super) trained: Tensor,
    /// For each token: its row in `trained`, or `NONE`.
    pub(super) ranks: Tensor,
}

impl Tokens {
    pub fn count(&self) -> usize {
        self.packed.ids.len()
    }
}

impl Kernels {
    pub fn upload_tokens(&mut self, packed: &Packed) -> Tokens {
        // The four records of a row are uploaded together.
        let mut rows = vec![[[NONE; QUAD]; 4]; packed.ids.len()];
        let (mut last_seen, mut trained) = (HashMap::new(), 0);
        for (place, span) in packed.spans().enumerate() {
            let (id, target) = (packed.ids[place], packed.targets[place].unwrap_or(NONE));
            let previous = last_seen.insert(id, place as u32);
            if let Some(previous) = previous {
                rows[previous as usize][0][3] = place as u32;
            }
            rows[place][0] = [id, target, previous.unwrap_or(NONE), NONE];
            rows[place][1] = [span.start as u32, span.end as u32, 0, 0];
            if target != NONE {
                rows[trained][2] = [place as u32, target, NONE, NONE];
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
