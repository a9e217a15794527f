//! A microbatch on a device, and what its forward pass is for.

use std::collections::VecDeque;

use crate::gpu::Tensor;
use crate::ids::{Microbatch, Replica, Step};
use crate::kernels::{Angles, Dropout, ExpertTally, Kernels, KvCache, Packed, Rotary, Tokens};

/// What a forward pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Train,
    Evaluate,
    /// The head gives the last token's logits instead of a loss.
    Predict,
}

/// Where in a job a forward pass is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassInfo {
    /// The step under way, or in an evaluation the last one done.
    pub step: Step,
    /// The replica that runs the pass.
    pub replica: Replica,
    /// Which of the replica's passes this is.
    pub microbatch: Microbatch,
}

/// A microbatch's part in the balance loss, which takes two passes over the whole batch.
#[derive(Clone)]
pub enum Balance {
    /// In the first, every router adds to this tally.
    Count(ExpertTally),
    /// In the second, the summed loss gains this much from a token's probability of each expert.
    Slopes(Tensor),
}

/// A microbatch on a device, and what its layers share.
pub struct Batch {
    pub tokens: Tokens,
    pub(super) purpose: Purpose,
    pub(super) place: PassInfo,
    angles: Vec<UploadedAngles>,
    /// If this is set, the end of a layer that treats each token by itself takes this many at a time.
    pub piece_tokens: Option<usize>,
    /// Whether a forward pass is a recomputation, whose output is of no use.
    pub is_recomputed: bool,
    /// None unless the model has a balance loss and is trained.
    pub balance: Option<Balance>,
    /// Whether its examples are the sides of preference pairs. Their loss is then no sum over tokens.
    pub holds_pairs: bool,
    /// None unless an adapter with dropout is trained.
    pub(super) dropout: Option<Dropout>,
    /// The run's seed, which dropout follows.
    pub seed: u64,
    /// For a prediction, the keys and values of the text's earlier tokens, for each use of
    /// attention in order.
    pub past: VecDeque<KvCache>,
    /// The same caches, once this batch's tokens have been added to them.
    pub present: VecDeque<KvCache>,
    /// For a prediction, what each convolution and each delta rule has kept of the earlier tokens,
    /// in order.
    pub past_states: VecDeque<Tensor>,
    /// The same, after this batch's tokens.
    pub present_states: VecDeque<Tensor>,
}

/// The cosines and sines of a batch's tokens, which all layers with these frequencies share.
struct UploadedAngles {
    rotary: Rotary,
    angles: Angles,
}

impl Batch {
    pub fn upload(
        kernels: &mut Kernels,
        packed: &Packed,
        purpose: Purpose,
        place: PassInfo,
    ) -> Self {
        kernels.reserve_tokens(packed.ids().len());
        Self {
            tokens: kernels.upload_tokens(packed),
            purpose,
            place,
            angles: Vec::new(),
            piece_tokens: None,
            is_recomputed: false,
            balance: None,
            holds_pairs: false,
            dropout: None,
            seed: 0,
            past: VecDeque::new(),
            present: VecDeque::new(),
            past_states: VecDeque::new(),
            present_states: VecDeque::new(),
        }
    }

    /// The rotary positions that layers have used on it so far.
    pub fn rotaries(&self) -> impl Iterator<Item = &Rotary> {
        self.angles.iter().map(|known| &known.rotary)
    }

    /// Has adapters drop this share of their inputs, if the pass trains.
    pub fn use_dropout(&mut self, kernels: &mut Kernels, rate: f64) {
        if rate > 0.0 && self.purpose == Purpose::Train && self.dropout.is_none() {
            let packed = &self.tokens.packed;
            self.dropout = Some(kernels.dropout(rate, self.seed, self.place.step, packed));
        }
    }

    pub(super) fn angles(&mut self, kernels: &mut Kernels, rotary: &Rotary) -> Angles {
        if let Some(known) = self.angles.iter().find(|known| known.rotary.is(rotary)) {
            return known.angles.clone();
        }
        let angles = kernels.angles(rotary, &self.tokens);
        self.angles.push(UploadedAngles { rotary: rotary.clone(), angles: angles.clone() });
        angles
    }
}
