//! What an evaluation finds, in a form that adds up over files.

use std::iter::Sum;

use crate::events::Rewards;

#[derive(Default)]
pub struct LossSums {
    pub(super) loss: f64,
    /// What the loss is the mean over: trained tokens, or preference pairs.
    pub terms: u64,
    /// The two rewards of each pair.
    pub(super) rewards: Vec<[f64; 2]>,
}

impl LossSums {
    pub fn mean(&self) -> f64 {
        self.loss / self.terms as f64
    }

    pub fn mean_rewards(&self) -> Option<Rewards> {
        Rewards::mean_of(&self.rewards)
    }
}

impl<'a> Sum<&'a Self> for LossSums {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.loss += part.loss;
            all.terms += part.terms;
            all.rewards.extend(&part.rewards);
        }
        all
    }
}
