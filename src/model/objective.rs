//! Losses on preference pairs: what any of them must give, and DPO.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A loss on preference pairs, from what the model makes of each pair's two completions. A step's
/// loss is its mean over the batch's pairs. Give one to [`Model::with_objective`](crate::Model::with_objective).
pub trait Objective: Send + Sync {
    /// A run stores it, and is only resumed with an objective of the same name.
    fn name(&self) -> &str;

    /// Whether [`loss`](Self::loss) reads [`Completion::reference`]. If not, none is computed.
    fn needs_reference(&self) -> bool {
        true
    }

    /// It runs on any thread while a device waits, and may be asked more than once for a pair.
    fn loss(&self, chosen: Completion, rejected: Completion) -> PairLoss;
}

/// One side of a pair, as an [`Objective`] sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The sum of its tokens' log-probabilities under the model in training.
    pub log_probability: f64,
    /// The same under the starting model, or 0 for an objective that needs no reference.
    pub reference: f64,
    /// How many tokens those sums are over. It is 0 if the length limit has left none.
    pub tokens: usize,
}

impl Completion {
    /// For testing an objective.
    pub fn new(log_probability: f64, reference: f64, tokens: usize) -> Self {
        Self { log_probability, reference, tokens }
    }
}

/// What an [`Objective`] makes of one pair. Each array has the chosen completion first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairLoss {
    /// The pair's loss.
    pub loss: f64,
    /// Its derivatives by the two log-probabilities.
    pub slopes: [f64; 2],
    /// They are only reported, with their margin and how often the first is the higher.
    pub rewards: [f64; 2],
}

/// Direct preference optimisation, with TRL's `sigmoid` loss.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dpo {
    pub beta: f64,
}

impl Objective for Dpo {
    fn name(&self) -> &str {
        "dpo"
    }

    fn loss(&self, chosen: Completion, rejected: Completion) -> PairLoss {
        let rewards =
            [chosen, rejected].map(|side| self.beta * (side.log_probability - side.reference));
        let margin = rewards[0] - rewards[1];
        // This is -log sigmoid(margin), in a form that no margin overflows.
        let loss = (-margin).max(0.0) + (-margin.abs()).exp().ln_1p();
        let slope = self.beta / (1.0 + margin.exp());
        PairLoss { loss, slopes: [-slope, slope], rewards }
    }
}

/// The objective that a model is trained with.
#[derive(Clone, Serialize, Deserialize)]
pub enum PairObjective {
    Dpo(Dpo),
    /// The user's code, which cannot be sent to another host.
    #[serde(skip)]
    Own(Arc<dyn Objective>),
}

impl fmt::Display for PairObjective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dpo(Dpo { beta }) => write!(f, "DPO with beta {beta}"),
            Self::Own(own) => f.write_str(own.name()),
        }
    }
}

impl Deref for PairObjective {
    type Target = dyn Objective;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Dpo(dpo) => dpo,
            Self::Own(own) => &**own,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dpo(chosen: f64, rejected: f64) -> PairLoss {
        Dpo { beta: 0.5 }
            .loss(Completion::new(chosen, -10.0, 3), Completion::new(rejected, -20.0, 4))
    }

    #[test]
    fn dpo_starts_at_log_two_and_its_slopes_are_its_derivatives() {
        let start = PairLoss { loss: 2_f64.ln(), slopes: [-0.25, 0.25], rewards: [0.0; 2] };
        assert_eq!(dpo(-10.0, -20.0), start);
        let PairLoss { loss, slopes, rewards } = dpo(-13.0, -19.0);
        assert_eq!(rewards, [-1.5, 0.5]);
        assert!((loss - (1.0 + 2_f64.exp()).ln()).abs() < 1e-12);
        for (slope, moved) in
            slopes.into_iter().zip([dpo(-13.0 + 1e-6, -19.0), dpo(-13.0, -19.0 + 1e-6)])
        {
            assert!(((moved.loss - loss) / 1e-6 - slope).abs() < 1e-6);
        }
    }

    #[test]
    fn dpo_stays_finite_at_huge_margins() {
        let [won, lost] = [dpo(-10.0, -10_020.0), dpo(-10_010.0, -20.0)];
        assert_eq!((won.loss, won.slopes), (0.0, [0.0; 2]));
        assert_eq!((lost.loss, lost.slopes), (5000.0, [-0.5, 0.5]));
    }
}
