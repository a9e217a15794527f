//! Tracks which gradients are final, so that their reduction can begin. It names the passes that
//! are still to come, so any mix and order of I, W and B works, and so does a parameter that a pass
//! leaves out.

use std::collections::{BTreeSet, HashMap};

use crate::autograd::Parameter;
use crate::ids::Microbatch;

/// One microbatch on its way back through one layer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LayerPass {
    layer: usize,
    microbatch: Microbatch,
}

#[derive(Default)]
pub struct Finality {
    /// For each parameter, the passes that may still add to its gradient.
    open: HashMap<Parameter, BTreeSet<LayerPass>>,
}

impl Finality {
    /// Notes that the backward pass of `microbatch` through `layer` may add to the gradient.
    pub fn expect(&mut self, parameter: Parameter, layer: usize, microbatch: Microbatch) {
        self.open.entry(parameter).or_default().insert(LayerPass { layer, microbatch });
    }

    /// Notes that this pass has added all that it will.
    pub fn settle(&mut self, parameter: Parameter, layer: usize, microbatch: Microbatch) {
        self.open.entry(parameter).or_default().remove(&LayerPass { layer, microbatch });
    }

    pub fn is_final(&self, parameter: Parameter) -> bool {
        self.open.get(&parameter).is_none_or(BTreeSet::is_empty)
    }
}
