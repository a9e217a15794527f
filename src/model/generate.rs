//! Sampling text from a model on one device.

use std::collections::VecDeque;

use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;

use super::Model;
use crate::autograd::{Batch, PassInfo, Purpose, Weights};
use crate::error::{Error, Result};
use crate::gpu::Tensor;
use crate::kernels::{Kernels, KvCache, Packed};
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

pub struct Generator<'a> {
    model: &'a Model,
    kernels: Kernels,
    weights: Weights,
    sampling: Sampling,
    random: ChaCha8Rng,
    /// The tokens that the model has read.
    seen: Vec<u32>,
    /// The index in `seen` of the first token that is still in the model's window.
    first: usize,
    /// The keys and values of the tokens from `first` on.
    past: VecDeque<KvCache>,
    /// What convolutions and delta rules have kept of the same tokens.
    states: VecDeque<Tensor>,
}

impl<'a> Generator<'a> {
    pub fn new(model: &'a Model, mut kernels: Kernels, sampling: Sampling) -> Result<Self> {
        let mut weights = Weights::new();
        for parameter in model.all_parameters() {
            weights.insert(parameter, model.load(&mut kernels, parameter, sampling.seed)?);
        }
        Ok(Self {
            model,
            kernels,
            weights,
            sampling,
            random: ChaCha8Rng::seed_from_u64(sampling.seed),
            seen: Vec::new(),
            first: 0,
            past: VecDeque::new(),
            states: VecDeque::new(),
        })
    }

    /// Draws the token that follows `text`, which must not be empty, from the ids below `ids`. Keys,
    /// values and states are kept, so a text that goes on from the last costs only its new tokens.
    pub fn next_token(&mut self, text: &[u32], ids: usize) -> Result<u32> {
        // A model's last position never had a target, so it was never trained.
        let window = self
            .model
            .origin
            .as_ref()
            .map_or(usize::MAX, |origin| origin.config.max_positions.max(3) - 1);
        let goes_on = text.len() > self.seen.len() && text.starts_with(&self.seen);
        if !goes_on || text.len() - self.first > window {
            // Keys depend on their positions, so moving the window means computing them all again.
            // Keeping only half a window makes that rare.
            let kept = if self.seen.is_empty() { window } else { window / 2 };
            self.first = if text.len() > window { text.len() - kept } else { 0 };
            self.seen = text[..self.first].to_vec();
            self.past = VecDeque::new();
            self.states = VecDeque::new();
        }
        let packed = Packed::continuing(self.seen.len() - self.first, &text[self.seen.len()..]);
        let mut batch =
            Batch::upload(&mut self.kernels, &packed, Purpose::Predict, PassInfo::default());
        batch.past = std::mem::take(&mut self.past);
        batch.past_states = std::mem::take(&mut self.states);
        let mut rows = None;
        let mut logits = None;
        for layer in 0..self.model.layers.len() {
            let traced =
                self.model.forward(layer, &mut self.kernels, &self.weights, &mut batch, rows)?;
            rows = traced.output;
            logits = traced.logits;
        }
        if batch.is_past_outdated {
            self.seen.truncate(self.first);
            drop((batch, logits, self.kernels.stream.take_flags()));
            return self.next_token(text, ids);
        }
        self.seen = text.to_vec();
        self.past = batch.present;
        self.states = batch.present_states;
        let logits = logits.ok_or_else(|| Error::input("the model's last layer has no logits"))?;
        let flags = self.kernels.stream.take_flags();
        let logits = self.kernels.stream.read(&logits)?;
        if !pollster::block_on(flags.magnitudes())?.is_empty() {
            return Err(Error::input(
                "the model's activations overflow f16: sample from it in f32",
            ));
        }
        let logits = &logits[..ids.min(self.model.vocabulary)];
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::diverged(
                "the model's logits are not finite: its weights are broken",
            ));
        }
        Ok(draw(logits, self.sampling, &mut self.random))
    }
}

fn draw(logits: &[f32], sampling: Sampling, random: &mut ChaCha8Rng) -> u32 {
    let mut ranked: Vec<_> = (0..).zip(logits.iter().map(|&logit| f64::from(logit))).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (likeliest, top) = ranked[0];
    if sampling.temperature == 0.0 {
        return likeliest;
    }
    let odds: Vec<_> =
        ranked.iter().map(|(_, logit)| ((logit - top) / sampling.temperature).exp()).collect();
    let mut wanted = sampling.top_p * odds.iter().sum::<f64>();
    let last = odds.iter().position(|odds| {
        wanted -= odds;
        wanted <= 0.0
    });
    let kept = WeightedIndex::new(&odds[..=last.unwrap_or(odds.len() - 1)]);
    ranked[kept.expect("the likeliest token has odds of 1").sample(random)].0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_p_keeps_the_likeliest_tokens_in_their_proportions() {
        let logits = [0.1_f32, 0.6, 0.3].map(f32::ln);
        let random = &mut ChaCha8Rng::seed_from_u64(1);
        let mut counts = [0; 3];
        let sampling = Sampling { temperature: 1.0, top_p: 0.8, seed: 0 };
        (0..3000).for_each(|_| counts[draw(&logits, sampling, random) as usize] += 1);
        assert!(counts[0] == 0 && (1900..2100).contains(&counts[1]), "{counts:?}");
        assert_eq!(draw(&logits, Sampling { temperature: 0.0, ..sampling }, random), 1);
    }
}
