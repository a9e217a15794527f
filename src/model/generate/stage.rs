//! Some consecutive layers on one device, with what they keep of the text.

use std::collections::VecDeque;
use std::collections::btree_map::Entry;
use std::ops::Range;

use crate::autograd::{Batch, Parameter, PassInfo, Purpose, Weight, Weights};
use crate::error::Result;
use crate::gpu::{Dtype, Residence, Tensor};
use crate::kernels::{Kernels, KvCache, Packed, Rotary};
use crate::model::Model;

/// What layers keep of the tokens that they have read.
#[derive(Default)]
struct Cache {
    /// For each use of attention, in order.
    keys: VecDeque<KvCache>,
    /// For each convolution and each delta rule, in order.
    states: VecDeque<Tensor>,
}

impl Cache {
    /// Later tokens change no earlier keys, so only the states are copied.
    fn copy(&self, kernels: &mut Kernels) -> Self {
        let copy = |state: &Tensor| {
            let [rows, cols] = state.shape();
            let copy =
                kernels.stream.allocate_exactly(Residence::Device, state.dtype(), rows, cols);
            kernels.stream.copy(state, &copy);
            copy
        };
        Self { keys: self.keys.clone(), states: self.states.iter().map(copy).collect() }
    }
}

pub(super) struct Stage {
    pub kernels: Kernels,
    layers: Range<usize>,
    weights: Weights,
    cache: Cache,
    /// The cache as it was at an earlier place of the text.
    saved: Cache,
    /// The rotary positions that its layers have used.
    rotaries: Vec<Rotary>,
    /// How many tokens the last pass of more than one took.
    piece_tokens: usize,
}

impl Stage {
    /// `make` puts a parameter onto the device.
    pub fn new(
        model: &Model,
        mut kernels: Kernels,
        layers: Range<usize>,
        mut make: impl FnMut(&mut Kernels, Parameter) -> Result<Weight>,
    ) -> Result<Self> {
        let mut weights = Weights::new();
        for &parameter in model.layers[layers.clone()].iter().flat_map(|layer| &layer.parameters) {
            if let Entry::Vacant(entry) = weights.entry(parameter) {
                entry.insert(make(&mut kernels, parameter)?);
            }
        }
        Ok(Self {
            kernels,
            layers,
            weights,
            cache: Cache::default(),
            saved: Cache::default(),
            rotaries: Vec::new(),
            piece_tokens: 0,
        })
    }

    /// Takes the next tokens of the text through those of its layers that come before `end`. `input`
    /// has the rows from the stage before. This returns the last layer's rows, or its logits.
    /// `after_layer` sees the batch as each layer leaves it.
    pub fn forward(
        &mut self,
        model: &Model,
        tokens: &Packed,
        input: Option<&[u8]>,
        end: usize,
        mut after_layer: impl FnMut(&Batch),
    ) -> Result<Option<Tensor>> {
        let kernels = &mut self.kernels;
        let count = tokens.ids().len();
        // Some buffers have the size of their piece, so pieces of many sizes would fill the pool.
        if count > 1 && std::mem::replace(&mut self.piece_tokens, count) != count {
            kernels.stream.trim();
        }
        let mut batch = Batch::upload(kernels, tokens, Purpose::Predict, PassInfo::default());
        Cache { keys: batch.past, states: batch.past_states } = std::mem::take(&mut self.cache);
        let mut rows = input.map(|bytes| {
            let rows = kernels.per_token(Dtype::F32, count, model.width.stored());
            kernels.stream.upload(&rows, bytes);
            rows
        });
        for (done, layer) in (1_usize..).zip(self.layers.start..self.layers.end.min(end)) {
            let traced = model.forward(layer, kernels, &self.weights, &mut batch, rows)?;
            rows = traced.output.or(traced.logits);
            after_layer(&batch);
            // The device starts early, and then has work while the host records ever longer runs.
            if done > 1 && done.is_power_of_two() {
                kernels.stream.flush();
            }
        }
        self.rotaries = batch.rotaries().cloned().collect();
        self.cache = Cache { keys: batch.present, states: batch.present_states };
        Ok(rows)
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Whether texts of these two lengths have other rotary frequencies, and so share no keys.
    pub fn rotates_differently(&self, length: usize, other: usize) -> bool {
        self.rotaries.iter().any(|rotary| rotary.changes_between(length, other))
    }

    /// Whether the text can go on from an earlier `place` with the cache as it is. A state cannot
    /// forget its latest tokens, and a sliding window may have lost earlier ones.
    pub fn reaches_back_to(&self, place: usize) -> bool {
        let Cache { keys, states } = &self.cache;
        states.is_empty() && keys.iter().all(|cache| cache.reaches_back_to(place))
    }

    pub fn save(&mut self) {
        self.drop_saved();
        self.saved = self.cache.copy(&mut self.kernels);
    }

    pub fn drop_saved(&mut self) {
        self.saved = Cache::default();
    }

    /// Returns to the cache that was saved, or to an empty one if there is none.
    pub fn restore(&mut self) {
        self.cache = Cache::default();
        self.cache = self.saved.copy(&mut self.kernels);
    }
}
