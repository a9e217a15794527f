//! Drawing a token from its logits.

use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;

use crate::error::{Error, Result};
use crate::setting::{TEMPERATURE, TOP_P};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// At 0, the likeliest token is always taken.
    pub temperature: f64,
    /// Only the likeliest tokens whose probabilities add up to this are drawn from.
    pub top_p: f64,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_p: 1.0, seed: 0 };

    pub fn check(self) -> Result<()> {
        match self {
            Self { temperature, .. } if !(0.0..=1e6).contains(&temperature) => {
                Err(Error::input(format!("{TEMPERATURE} must be 0 or more, not {temperature}")))
            }
            Self { top_p, .. } if !(top_p > 0.0 && top_p <= 1.0) => {
                Err(Error::input(format!("{TOP_P} must be above 0 and at most 1, not {top_p}")))
            }
            _ => Ok(()),
        }
    }
}

/// `logits` are finite, and there is at least one.
pub(super) fn draw(logits: &[f32], sampling: Sampling, random: &mut ChaCha8Rng) -> u32 {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    if sampling.temperature == 0.0 {
        return logits.iter().position(|&logit| logit == top).expect("a largest logit") as u32;
    }
    let odds_of = |&logit: &f32| ((f64::from(logit) - f64::from(top)) / sampling.temperature).exp();
    let odds: Vec<_> = logits.iter().map(odds_of).collect();
    let total: f64 = odds.iter().sum();
    // Sorting a whole vocabulary would take longer than a GPU does for a token. All tokens below
    // these odds together have less than `top_p` leaves out, so none of them is kept.
    let negligible = (1.0 - sampling.top_p) * total / odds.len() as f64;
    let mut ranked: Vec<_> = (0..).zip(odds).filter(|&(_, odds)| odds >= negligible).collect();
    if sampling.top_p < 1.0 {
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut wanted = sampling.top_p * total;
        let last = ranked.iter().position(|(_, odds)| {
            wanted -= odds;
            wanted <= 0.0
        });
        ranked.truncate(last.map_or(usize::MAX, |last| last + 1));
    }
    let kept = WeightedIndex::new(ranked.iter().map(|(_, odds)| odds));
    ranked[kept.expect("the likeliest token has odds of 1").sample(random)].0
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn top_p_keeps_the_likeliest_tokens_in_their_proportions() {
        let logits = [0.1_f32, 0.6, 0.3].map(f32::ln);
        let random = &mut ChaCha8Rng::seed_from_u64(1);
        let mut counts = [0; 3];
        let sampling = Sampling { temperature: 1.0, top_p: 0.8, seed: 0 };
        (0..3000).for_each(|_| counts[draw(&logits, sampling, random) as usize] += 1);
        assert!(counts[0] == 0 && (1900..2100).contains(&counts[1]), "{counts:?}");
        assert_eq!(draw(&logits, Sampling::GREEDY, random), 1);
        let all = Sampling { top_p: 1.0, ..sampling };
        let rare = (0..3000).filter(|_| draw(&logits, all, random) == 0).count();
        assert!((240..360).contains(&rare), "{rare}");
    }
}
