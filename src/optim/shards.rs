//! The optimizer's state for the numbers that one worker owns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Fragment;
use crate::autograd::{Parameter, Weight};
use crate::gpu::{Dtype, FLAG_BUFFERS, QUAD, Residence, Scale};
use crate::kernels::{Kernels, Moments, UpdateFactors, UpdateTarget};

/// The update rules, as PyTorch defines them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rule {
    AdamW { beta1: f64, beta2: f64, eps: f64 },
    Sgd,
}

/// One update, the same on every worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub rate: f64,
    /// Multiplies every gradient, to undo the loss scale and to clip.
    pub gradient_factor: f32,
    /// Parameters that no replica used. They get no decay and their moments stand still.
    pub unused: Vec<Parameter>,
}

/// The state of the fragments of one parameter that this worker owns.
struct OwnedParameter {
    weight_decay: f64,
    /// How many updates it has had, which is Adam's t. Parameters differ, because one may go
    /// unused.
    updates: u64,
    fragments: Vec<OwnedFragment>,
}

struct OwnedFragment {
    fragment: Fragment,
    target: UpdateTarget,
}

impl OwnedParameter {
    /// The scale of its working copy, if that is in f16.
    fn scale(&self) -> Option<Scale> {
        let working = self.fragments.first()?.target.working.as_ref()?;
        (working.dtype() == Dtype::F16).then(|| working.scale())
    }
}

pub struct Shards {
    rule: Rule,
    /// Whether an update may be previewed in the working weights before it is committed. The master
    /// weights then need buffers of their own, even in f32.
    provisional: bool,
    owned: BTreeMap<Parameter, OwnedParameter>,
}

impl Shards {
    pub fn new(rule: Rule, provisional: bool) -> Self {
        Self { rule, provisional, owned: BTreeMap::new() }
    }

    /// Becomes the owner of a fragment of `weight`, whose state is all zeros until it is
    /// [loaded](Self::load). An update reads and writes each number of the state once, so it works
    /// on state in the host's memory where that lies.
    pub fn own(
        &mut self,
        kernels: &mut Kernels,
        fragment: &Fragment,
        weight: &Weight,
        residence: Residence,
        weight_decay: f64,
    ) {
        let numbers = &fragment.numbers;
        let mut zeros =
            || kernels.stream.zeros_in(residence, Dtype::F32, numbers.len() / QUAD, QUAD);
        let moments = (self.rule != Rule::Sgd).then(|| Moments { first: zeros(), second: zeros() });
        let mut master = weight.working.dense().flat(numbers);
        let mut working = None;
        if self.provisional || master.dtype() != Dtype::F32 {
            working = Some(std::mem::replace(&mut master, zeros()));
        }
        let gradient = weight.gradient.as_ref().expect("a weight that is trained").flat(numbers);
        let owned = OwnedParameter { weight_decay, updates: 0, fragments: Vec::new() };
        let target = UpdateTarget { gradient, master, working, moments };
        let fragments = &mut self.owned.entry(fragment.parameter).or_insert(owned).fragments;
        fragments.push(OwnedFragment { fragment: fragment.clone(), target });
    }

    /// Sets the state of `part`, which lies within one owned fragment. `tensors` has its master values
    /// as the bytes of f32 numbers, and then its moments if it has had any `updates`.
    pub fn load(
        &mut self,
        kernels: &mut Kernels,
        part: &Fragment,
        tensors: &[&[u8]],
        updates: u64,
    ) {
        let owned = self.owned.get_mut(&part.parameter).expect("an owned parameter");
        owned.updates = updates;
        let holder =
            owned.fragments.iter().find(|own| own.fragment.numbers.contains(&part.numbers.start));
        let OwnedFragment { fragment, target } = holder.expect("an owned fragment");
        let first = part.numbers.start - fragment.numbers.start;
        for (tensor, bytes) in target.state().iter().zip(tensors) {
            kernels.stream.upload(&tensor.flat(&(first..first + part.numbers.len())), bytes);
        }
    }

    pub fn fragments(&self) -> impl Iterator<Item = (&Fragment, &UpdateTarget)> {
        let fragments = self.owned.values().flat_map(|owned| &owned.fragments);
        fragments.map(|owned| (&owned.fragment, &owned.target))
    }

    /// Adam's t for a parameter of which this worker owns a fragment.
    pub fn updates(&self, parameter: Parameter) -> u64 {
        self.owned[&parameter].updates
    }

    /// The memory of master weights and moments, besides the working weights.
    pub fn state_bytes(&self) -> u64 {
        let own = |target: &UpdateTarget| {
            target.state().into_iter().skip(usize::from(target.working.is_none()))
        };
        self.fragments()
            .flat_map(|(_, target)| own(target))
            .map(|tensor| tensor.buffer_bytes())
            .sum()
    }

    /// Writes the working weights that `update` would give, and changes nothing else.
    pub fn preview(&self, kernels: &mut Kernels, update: &Update) {
        assert!(self.provisional, "the working weights are the masters");
        self.run(kernels, update, false);
    }

    /// Copies the master weights to the working weights, after a preview that was wrong or under a
    /// new scale. A weight that overflows f16 raises its flag.
    pub fn restore(&self, kernels: &mut Kernels) {
        for (_, target) in self.fragments() {
            if let Some(working) = &target.working {
                kernels.pre_divide(&target.master, 1.0, working);
            }
        }
    }

    /// Makes every working weight in f16 report its magnitude. It writes them anew from the master
    /// weights, so no preview may be pending.
    pub fn measure(&self, kernels: &mut Kernels) {
        for owned in self.owned.values() {
            let Some(scale) = owned.scale() else { continue };
            for OwnedFragment { target, .. } in &owned.fragments {
                let working = target.working.clone().expect("masters are not in f16");
                let measured = working.with_scale(Scale { measured: true, ..scale });
                kernels.pre_divide(&target.master, 1.0, &measured);
            }
        }
    }

    /// Sets the scale of later writes to the working copy of `parameter`, if this worker owns any
    /// of it.
    pub fn set_scale(&mut self, parameter: Parameter, scale: Scale) {
        let Some(owned) = self.owned.get_mut(&parameter) else { return };
        for OwnedFragment { target, .. } in &mut owned.fragments {
            target.working = target.working.take().map(|working| working.with_scale(scale));
        }
    }

    /// Applies an update to the master weights, the moments and the working weights.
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
            // Updates are independent and can share a compute pass, until it has used all the
            // buffers of overflow flags.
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
            for OwnedFragment { target, .. } in &owned.fragments {
                kernels.update(target, &factors);
            }
        }
    }
}
