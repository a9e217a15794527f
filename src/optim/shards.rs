//! The optimizer's state for the numbers that one worker owns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Piece;
use crate::autograd::{Parameter, Weight};
use crate::gpu::{Dtype, FLAG_BUFFERS, QUAD, Scale};
use crate::kernels::{Kernels, Moments, UpdateFactors, UpdateTarget};

/// As PyTorch defines them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rule {
    AdamW { beta1: f64, beta2: f64, eps: f64 },
    Sgd,
}

/// One update, the same on every worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub rate: f64,
    /// Unscales and clips.
    pub gradient_factor: f32,
    /// Parameters that no replica used. They get no decay and their moments stand still.
    pub unused: Vec<Parameter>,
}

struct Owned {
    weight_decay: f64,
    /// Adam's t. It is kept for each parameter, because one may go unused.
    updates: u64,
    pieces: Vec<(Piece, UpdateTarget)>,
}

impl Owned {
    /// That of its working copy, if that is in f16.
    fn scale(&self) -> Option<Scale> {
        let working = self.pieces.first()?.1.working.as_ref()?;
        (working.dtype() == Dtype::F16).then(|| working.scale())
    }
}

pub struct Shards {
    rule: Rule,
    /// Whether working weights may run ahead of the masters, which then need their own buffers.
    provisional: bool,
    owned: BTreeMap<Parameter, Owned>,
}

impl Shards {
    pub fn new(rule: Rule, provisional: bool) -> Self {
        Self { rule, provisional, owned: BTreeMap::new() }
    }

    /// Takes over a piece of `weight`, given all its master values, then its moments if it has any
    /// yet, and the updates that it has had.
    pub fn own(
        &mut self,
        kernels: &mut Kernels,
        piece: &Piece,
        (weight, stored, updates): (&Weight, &[Vec<f32>], u64),
        weight_decay: f64,
    ) {
        let (stream, numbers) = (&mut kernels.stream, &piece.numbers);
        let mut zeros = || stream.zeros(Dtype::F32, numbers.len() / QUAD, QUAD);
        let moments = (self.rule != Rule::Sgd).then(|| Moments { first: zeros(), second: zeros() });
        let (mut master, mut working) = (weight.working.flat(numbers), None);
        if self.provisional || master.dtype() != Dtype::F32 {
            working = Some(std::mem::replace(&mut master, zeros()));
        }
        let gradient = weight.gradient.as_ref().expect("a weight that is trained").flat(numbers);
        let owned = Owned { weight_decay, updates, pieces: Vec::new() };
        let target = UpdateTarget { gradient, master, working, moments };
        for (tensor, values) in target.state().iter().zip(stored) {
            stream.upload(tensor, bytemuck::cast_slice(&values[numbers.clone()]));
        }
        self.owned.entry(piece.parameter).or_insert(owned).pieces.push((piece.clone(), target));
    }

    pub fn pieces(&self) -> impl Iterator<Item = &(Piece, UpdateTarget)> {
        self.owned.values().flat_map(|owned| &owned.pieces)
    }

    /// Adam's t for a parameter of which this worker owns a piece.
    pub fn updates(&self, parameter: Parameter) -> u64 {
        self.owned[&parameter].updates
    }

    /// The memory of master weights and moments, besides the working weights.
    pub fn state_bytes(&self) -> u64 {
        let own = |target: &UpdateTarget| {
            target.state().into_iter().skip(usize::from(target.working.is_none()))
        };
        self.pieces().flat_map(|(_, target)| own(target)).map(|tensor| tensor.buffer_bytes()).sum()
    }

    /// Writes the working weights that `update` would give, and changes nothing else.
    pub fn preview(&self, kernels: &mut Kernels, update: &Update) {
        assert!(self.provisional, "the working weights are the masters");
        self.run(kernels, update, false);
    }

    /// Makes the working weights those of the masters again, after a preview that was wrong or under
    /// a new scale. Any that overflows raises its flag.
    pub fn restore(&self, kernels: &mut Kernels) {
        for (_, target) in self.pieces() {
            if let Some(working) = &target.working {
                kernels.pre_divide(&target.master, 1.0, working);
            }
        }
    }

    /// Has every working weight in f16 report its magnitude. It must not be ahead of its master.
    pub fn measure(&self, kernels: &mut Kernels) {
        for owned in self.owned.values() {
            let Some(scale) = owned.scale() else { continue };
            for (_, target) in &owned.pieces {
                let working = target.working.clone().expect("masters are not in f16");
                let measured = working.with_scale(Scale { measured: true, ..scale });
                kernels.pre_divide(&target.master, 1.0, &measured);
            }
        }
    }

    /// For later writes to the working copy of `parameter`, if this worker owns any of it.
    pub fn set_scale(&mut self, parameter: Parameter, scale: Scale) {
        for (_, target) in
            self.owned.get_mut(&parameter).into_iter().flat_map(|own| &mut own.pieces)
        {
            target.working = target.working.take().map(|working| working.with_scale(scale));
        }
    }

    pub fn commit(&mut self, kernels: &mut Kernels, update: &Update) {
        self.run(kernels, update, true);
        for (parameter, owned) in &mut self.owned {
            owned.updates += u64::from(!update.unused.contains(parameter));
        }
    }

    fn run(&self, kernels: &mut Kernels, update: &Update, commit: bool) {
        let used = self.owned.iter().filter(|(parameter, _)| !update.unused.contains(parameter));
        let mut flagged = 0;
        for (_, owned) in used {
            // Updates are independent, until a pass has used all the buffers of flags.
            if owned.scale().is_some() {
                if flagged % FLAG_BUFFERS == 0 {
                    kernels.stream.end_pass();
                }
                flagged += 1;
            }
            let (beta1, beta2, eps) = match self.rule {
                Rule::AdamW { beta1, beta2, eps } => (beta1, beta2, eps),
                Rule::Sgd => (0.0, 0.0, 0.0),
            };
            let correction = |beta: f64| 1.0 - beta.powf(owned.updates as f64 + 1.0);
            let factors = UpdateFactors {
                gradient_factor: update.gradient_factor,
                decay: (update.rate * owned.weight_decay) as f32,
                rate: (update.rate / correction(beta1)) as f32,
                blend1: (1.0 - beta1) as f32,
                blend2: (1.0 - beta2) as f32,
                second_factor: correction(beta2).sqrt().recip() as f32,
                eps: eps as f32,
                commit,
            };
            owned.pieces.iter().for_each(|(_, target)| kernels.update(target, &factors));
        }
    }
}
