//! Which gradients are final. It follows the schedule's actions and never counts, so any mix and
//! order of I, W and B works, and so does a parameter that a pass leaves out.

use std::collections::{BTreeSet, HashMap};

use crate::autograd::Parameter;
use crate::ids::Microbatch;

/// A layer, and a microbatch that goes back through it.
type Pass = (usize, Microbatch);

#[derive(Default)]
pub struct Finality {
    /// For each parameter, the passes that may still add to its gradient.
    open: HashMap<Parameter, BTreeSet<Pass>>,
}

impl Finality {
    pub fn expect(&mut self, parameter: Parameter, pass: Pass) {
        self.open.entry(parameter).or_default().insert(pass);
    }

    /// The pass has added all that it will.
    pub fn settle(&mut self, parameter: Parameter, pass: Pass) {
        self.open.entry(parameter).or_default().remove(&pass);
    }

    pub fn is_final(&self, parameter: Parameter) -> bool {
        self.open.get(&parameter).is_none_or(BTreeSet::is_empty)
    }
}
