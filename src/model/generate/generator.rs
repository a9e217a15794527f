//! Taking a text through all stages, and reading again only what has changed in it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::draw::{Sampling, draw};
use super::stage::Stage;
use super::storage::WeightStorage;
use crate::error::{Error, Result};
use crate::events::{LongTask, TaskProgress};
use crate::gpu::Dtype;
use crate::kernels::{Kernels, Packed, TextLimits};
use crate::model::{Mixing, Model};

/// A model with fewer numbers loads too quickly for a progress bar.
const NUMBERS_WORTH_A_BAR: usize = 1 << 29;

pub struct Generator<'a> {
    model: &'a Model,
    stages: Vec<Stage>,
    limits: TextLimits,
    sampling: Sampling,
    random: ChaCha8Rng,
    /// The index in the text of the first token that is still in the context.
    first: usize,
    /// The tokens from there on that the stages have read.
    seen: Vec<u32>,
    /// The length of the text that those were read as the start of.
    length: usize,
    /// After how many tokens the stages should save their caches, and after how many they have.
    save_at: Option<usize>,
    saved_at: usize,
}

impl<'a> Generator<'a> {
    /// Loads the model. `stages` has each device's kernels, with its layers in order.
    pub fn load(
        model: &'a Model,
        stages: Vec<(Kernels, Range<usize>)>,
        storage: &WeightStorage,
        limits: TextLimits,
        sampling: Sampling,
    ) -> Result<Self> {
        let total: usize = model.parameters.iter().map(|spec| spec.stored_len()).sum();
        let progress = (total >= NUMBERS_WORTH_A_BAR)
            .then(|| TaskProgress::start(LongTask::LoadWeights, 0, total as u64 >> 20));
        let mut loaded = 0;
        let load_stage = |(kernels, layers): (Kernels, _)| {
            Stage::new(model, kernels.for_sampling(limits), layers, |kernels, parameter| {
                progress.iter().for_each(|progress| progress.set_done(loaded >> 20));
                loaded += model.spec(parameter).stored_len() as u64;
                model.load_for_sampling(kernels, parameter, storage)
            })
        };
        Ok(Self {
            model,
            stages: stages.into_iter().map(load_stage).collect::<Result<_>>()?,
            limits,
            sampling,
            random: ChaCha8Rng::seed_from_u64(sampling.seed),
            first: 0,
            seen: Vec::new(),
            length: 0,
            save_at: None,
            saved_at: 0,
        })
    }

    /// The most tokens that the model sees.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// Tells it that a later text will share only the first `place` tokens of the next one. Layers
    /// that could not go back there by themselves then save their caches as they pass it.
    pub fn expect_change_after(&mut self, place: usize) {
        let keeps_all =
            |mixing| matches!(mixing, Mixing::None | Mixing::Attention { window: None, .. });
        let is_needed = !self.model.layers.iter().all(|layer| keeps_all(layer.cost.mixing));
        self.save_at = is_needed.then_some(place);
    }

    /// Draws the token that follows `text`, which must not be empty, from the ids below `ids`. It
    /// costs only the tokens in which `text` differs from the last. The result is None if `stop` is
    /// set before all those have been read.
    pub fn next_token(
        &mut self,
        text: &[u32],
        ids: usize,
        stop: &AtomicBool,
    ) -> Result<Option<u32>> {
        let Some(logits) = self.logits(text, stop)? else { return Ok(None) };
        let logits = &logits[..ids.min(self.model.vocabulary)];
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::diverged(
                "the model's logits are not finite: its weights are broken",
            ));
        }
        Ok(Some(draw(logits, self.sampling, &mut self.random)))
    }

    /// The logits after `text`, followed by their padding.
    pub(crate) fn logits(&mut self, text: &[u32], stop: &AtomicBool) -> Result<Option<Vec<f32>>> {
        let text = self.part_in_context(text);
        if self.stages.iter().any(|stage| stage.rotates_differently(self.length, text.len())) {
            self.go_back_to(0);
        }
        self.length = text.len();
        let common = self.seen.iter().zip(text).take_while(|(seen, new)| seen == new).count();
        self.go_back_to(common.min(text.len() - 1));

        let mut output = Bytes::new();
        while self.seen.len() < text.len() {
            if stop.load(Ordering::Relaxed) {
                return Ok(None);
            }
            self.save_if_due();
            let start = self.seen.len();
            let save_at = self.save_at.filter(|&place| place > start).unwrap_or(usize::MAX);
            let end = text.len().min(start + self.limits.piece).min(save_at);
            output = self.forward(&Packed::piece_of(text, start..end), end == text.len())?;
            self.seen.extend(&text[start..end]);
        }
        self.save_if_due();
        Ok(Some(Dtype::F32.decode(&output)))
    }

    /// Keys depend on their positions, so moving the context means computing them all again. Keeping
    /// only half of it makes that rare.
    fn part_in_context<'t>(&mut self, text: &'t [u32]) -> &'t [u32] {
        let context = self.limits.context;
        let goes_on = |rest: &[u32]| rest.len() <= context && rest.starts_with(&self.seen);
        if text.len() <= context {
            self.first = 0;
        } else if self.seen.is_empty() {
            self.first = text.len() - context;
        } else if !text.get(self.first..).is_some_and(goes_on) {
            self.first = text.len() - context / 2;
        }
        &text[self.first..]
    }

    /// Forgets the tokens after the first `place`, and as many before them as the caches demand.
    fn go_back_to(&mut self, place: usize) {
        if place < self.saved_at {
            self.stages.iter_mut().for_each(Stage::drop_saved);
            self.saved_at = 0;
        }
        if place == self.seen.len() || self.stages.iter().all(|stage| stage.reaches_back_to(place))
        {
            return self.seen.truncate(place);
        }
        self.stages.iter_mut().for_each(Stage::restore);
        self.seen.truncate(self.saved_at);
    }

    fn save_if_due(&mut self) {
        if let Some(place) = self.save_at.take_if(|place| *place == self.seen.len()) {
            self.stages.iter_mut().for_each(Stage::save);
            self.saved_at = place;
        }
    }

    /// Returns the bytes of the logits if they are wanted. Otherwise the head does not run.
    fn forward(&mut self, tokens: &Packed, wants_logits: bool) -> Result<Bytes> {
        let end = self.model.layers.len() - usize::from(!wants_logits);
        let last = self.stages.len() - 1;
        let mut rows = None;
        for (index, stage) in self.stages.iter_mut().enumerate() {
            let output = stage.forward(self.model, tokens, rows.as_deref(), end, |_| {})?;
            let output = output.filter(|_| index < last || wants_logits);
            let stream = &mut stage.kernels.stream;
            let download = stream.download(output.as_slice());
            // Nothing overflows in f32, but a shader that could not do its work raises a flag too.
            let flags = stream.take_flags();
            rows = Some(download.wait()?);
            pollster::block_on(flags.magnitudes())?;
        }
        Ok(rows.expect("there is a stage"))
    }

    /// How many tokens its stages hold.
    #[cfg(test)]
    pub(crate) fn tokens_held(&self) -> usize {
        self.seen.len()
    }

    #[cfg(test)]
    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.stages.iter().map(|stage| stage.kernels.stream.allocated_bytes()).sum()
    }
}

impl Model {
    /// The most tokens that can be its context. Its last position never had a target, so it was
    /// never trained.
    pub(crate) fn longest_context(&self) -> usize {
        self.most_positions().max(3) - 1
    }
}
