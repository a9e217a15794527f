//! The loss that keeps routers from favouring a few experts, as in the Switch Transformer.
//!
//! It is `weight * experts * sum(f p)`. For each expert, f is how often a token chooses it and p is
//! its mean probability, both over all tokens of a batch and all layers. The gradient of any token
//! thus depends on the choices of all the others, which are counted in a forward pass of their own.

use crate::kernels::{ExpertUse, Router};

#[derive(Clone, Copy, Debug)]
pub struct BalanceLoss {
    pub weight: f64,
    pub router: Router,
}

impl BalanceLoss {
    /// For each expert, what the loss of a batch with this use gains from one token's probability.
    pub fn slopes(self, used: &ExpertUse) -> Vec<f64> {
        let Router { experts, chosen, .. } = self.router;
        let rows = used.choices.iter().sum::<u64>() as f64 / chosen as f64;
        let slope = |&choices: &u64| self.weight * experts as f64 * choices as f64 / (rows * rows);
        used.choices.iter().map(slope).collect()
    }

    pub fn of(self, used: &ExpertUse) -> f64 {
        self.slopes(used).iter().zip(&used.probabilities).map(|(slope, sum)| slope * sum).sum()
    }
}
