//! The decision that ends a step: apply, skip or redo it everywhere, or end the job. Only the
//! coordinator decides, so workers cannot disagree. It does no I/O.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::deal::DealtBatch;
use crate::autograd::Parameter;
use crate::checkpoint::{Counters, load_scales, store_scales};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Rewards, StepRecord};
use crate::gpu::Magnitude;
use crate::ids::Step;
use crate::kernels::{Magnitudes, Site, note_magnitude};
use crate::model::Model;
use crate::optim::{LossScaler, RateSchedule, Review, TensorScaler, Update};
use crate::setting::{LOSS_SCALE, LR, MIN_LOSS_SCALE, PRECISION};
use crate::worker::{PairScore, Report, Task, Verdict};

/// A run ends after this many skipped steps in a row that do not lower the loss scale.
const MOST_FUTILE_SKIPS: u64 = 10;
/// Whether the next update is guessed depends on how the guesses went in this many steps.
const REMEMBERED_STEPS: usize = 8;

/// What a step has come to so far. Reports are summed in the order of their ranks, so that the bits
/// repeat.
#[derive(Default)]
pub struct StepTotals {
    pub step: Step,
    pub tokens: u64,
    pub trained_tokens: u64,
    /// How many examples it has been given, with those that train nothing.
    pub examples: usize,
    /// What its loss is the mean over: its trained tokens, or its pairs.
    pub terms: u64,
    /// The count that its losses are divided by. That is all its terms, unless more batches were
    /// added after the first.
    pub divisor: u64,
    /// All that the workers were told to do, in case they must do it again.
    pub requests: Vec<SentRequest>,
    /// How often it has run again under new scales.
    pub redone: u32,
    pub attempt: AttemptTotals,
}

#[derive(Clone)]
pub struct SentRequest {
    pub batch: DealtBatch,
    pub task: Task,
}

/// What the workers have reported of one attempt at a step.
#[derive(Default)]
pub struct AttemptTotals {
    pub loss: f64,
    /// In the order of the batch.
    pub pair_scores: Vec<PairScore>,
    pub squared_norm: f64,
    /// Whether a gradient left a range that only the loss scale can bring it back into.
    pub overflowed: bool,
    pub magnitudes: Magnitudes,
    pub used: BTreeSet<Parameter>,
}

impl AttemptTotals {
    /// The two rewards of each pair.
    pub fn rewards(&self) -> Vec<[f64; 2]> {
        self.pair_scores.iter().filter_map(|score| Some(score.loss?.rewards)).collect()
    }
}

impl StepTotals {
    /// What turns its gradients into those of the mean over all its terms.
    pub fn correction(&self) -> f32 {
        (self.divisor as f64 / self.terms as f64) as f32
    }

    pub fn overflowed(&self) -> bool {
        self.attempt.overflowed || !self.attempt.squared_norm.is_finite()
    }
}

/// The state that lasts from one step to the next: scales, the rate, and the counts behind them.
pub struct Committer {
    pub scaler: Box<dyn LossScaler>,
    pub tensor_scaler: TensorScaler,
    /// The types and the layout that the tensors' scales were found under, in words.
    scales_found_under: String,
    /// The learning rate of each update, counted from 1.
    pub rates: Box<dyn Fn(u64) -> f64 + Send>,
    clip_norm: f64,
    /// The overflows that the scaler lets pass before it lowers the scale.
    tolerated_overflows: u64,
    updates: u64,
    /// The latest skipped steps in a row that did not lower the loss scale.
    futile_skips: u64,
    /// The parameters that each rank last said that it uses.
    used_by_rank: Vec<Vec<Parameter>>,
    /// The parameters that the last applied step left without a gradient.
    last_unused: Vec<Parameter>,
    /// Whether the latest updates were what would have been guessed.
    as_guessed: VecDeque<bool>,
}

impl Committer {
    pub fn new(
        scaler: Box<dyn LossScaler>,
        rates: RateSchedule,
        clip_norm: f64,
        tolerated_overflows: u64,
    ) -> Self {
        Self {
            scaler,
            tensor_scaler: TensorScaler::default(),
            scales_found_under: String::new(),
            rates: Box::new(move |update| rates.at(update)),
            clip_norm,
            tolerated_overflows,
            updates: 0,
            futile_skips: 0,
            used_by_rank: Vec::new(),
            last_unused: Vec::new(),
            as_guessed: VecDeque::new(),
        }
    }

    pub fn counters(&self, step: Step, model: &Model) -> Counters {
        Counters {
            step,
            updates: self.updates,
            futile_skips: self.futile_skips,
            scaler: self.scaler.state(),
            scales: store_scales(self.tensor_scaler.settled(), model),
            scales_found_under: self.scales_found_under.clone(),
            measures_until: self.tensor_scaler.measures_until(),
            ..Counters::default()
        }
    }

    /// `types_and_layout` says, in words, all that decides which tensors are f16 from now on.
    pub fn restore(&mut self, counters: &Counters, model: &Model, types_and_layout: String) {
        self.updates = counters.updates;
        self.futile_skips = counters.futile_skips;
        self.scaler.restore(&counters.scaler);
        let scales = Arc::new(load_scales(&counters.scales, model));
        self.tensor_scaler = TensorScaler::new(scales, counters.measures_until);
        if counters.step > Step(0) && counters.scales_found_under != types_and_layout {
            self.tensor_scaler.measure_steps_after(counters.step);
        }
        self.scales_found_under = types_and_layout;
    }

    /// Adds one report from each rank to an attempt.
    pub fn add_reports(&mut self, attempt: &mut AttemptTotals, reports: &[Report]) {
        self.used_by_rank.resize(reports.len(), Vec::new());
        attempt.squared_norm = reports.iter().map(|report| report.squared_norm).sum();
        for (report, used) in reports.iter().zip(&mut self.used_by_rank) {
            attempt.loss += report.loss;
            attempt.overflowed |= report.overflowed;
            for (&site, &magnitude) in &report.magnitudes {
                note_magnitude(&mut attempt.magnitudes, site, magnitude);
            }
            if let Some(reported) = &report.used {
                used.clone_from(reported);
            }
            attempt.used.extend(used.iter().filter(|_| report.worked));
        }
        let mut scores: Vec<_> = reports.iter().flat_map(|report| &report.pair_scores).collect();
        scores.sort_by_key(|score| score.number);
        for score in scores {
            attempt.loss += score.loss.map_or(0.0, |of_pair| of_pair.loss);
            attempt.pair_scores.push(*score);
        }
    }

    /// The loss scale of the next step.
    pub fn scale(&self) -> Result<f32> {
        match self.scaler.scale() {
            scale if scale.is_normal() && scale > 0.0 => Ok(scale),
            scale => {
                Err(Error::input(format!("the loss scaler gave {scale}, not a number above 0")))
            }
        }
    }

    /// What turns the gradients that the workers hold into true ones.
    pub fn unscale(&self, totals: &StepTotals) -> f32 {
        totals.correction() / self.scaler.scale()
    }

    /// The update that a step gets if nothing overflows or clips. None if that guess would have been
    /// wrong for most of the latest steps.
    pub fn guess(&self, totals: &StepTotals) -> Option<Update> {
        let wrong = self.as_guessed.iter().filter(|&&right| !right).count();
        (2 * wrong <= self.as_guessed.len()).then(|| self.plain_update(totals))
    }

    fn plain_update(&self, totals: &StepTotals) -> Update {
        let rate = (self.rates)(self.updates + 1);
        Update { rate, gradient_factor: self.unscale(totals), unused: self.last_unused.clone() }
    }

    /// The record of a step that is skipped, as far as it is known before the verdict.
    pub fn record(&self, totals: &StepTotals) -> StepRecord {
        let StepTotals { step, tokens, trained_tokens, terms, .. } = *totals;
        StepRecord {
            step,
            loss: (terms > 0).then(|| totals.attempt.loss / terms as f64),
            rewards: Rewards::mean_of(&totals.attempt.rewards()),
            lr: (self.rates)(self.updates + 1),
            loss_scale: self.scaler.scale(),
            skipped: true,
            redone: totals.redone,
            tokens,
            trained_tokens,
            ..StepRecord::default()
        }
    }

    /// Whether the attempt that `totals` holds must be made again, under new scales for its f16 tensors.
    /// It ends the job if the forward pass cannot be brought into range.
    pub fn must_redo(&mut self, totals: &mut StepTotals, model: &Model) -> Result<bool> {
        match self.tensor_scaler.review(&totals.attempt.magnitudes, totals.overflowed()) {
            Review::Accept => {}
            Review::Skip => totals.attempt.overflowed = true,
            Review::Redo => return Ok(true),
            Review::OutOfRange(site, magnitude) => {
                return Err(out_of_range(site, magnitude, totals.step, model));
            }
        }
        let loss = totals.attempt.loss;
        if !loss.is_finite() {
            let step = totals.step;
            return Err(Error::diverged(format!(
                "training has diverged: the loss at step {step} is {loss}. Lower {LR}"
            )));
        }
        Ok(false)
    }

    /// The verdict that drops the gradients, and changes nothing but scales.
    pub fn discarding_verdict(&mut self) -> Result<Verdict> {
        let scales = self.tensor_scaler.take_news();
        Ok(Verdict { update: None, next_scale: self.scale()?, scales })
    }

    /// Ends a step that need not be redone.
    pub fn decide(&mut self, totals: &StepTotals, model: &Model) -> Result<(Verdict, StepRecord)> {
        let mut record = self.record(totals);
        let plain = self.plain_update(totals);
        let mut update = None;
        if !(0.0..=1e30).contains(&plain.rate) {
            let rate = plain.rate;
            let update = self.updates + 1;
            return Err(Error::input(format!("the learning rate of update {update} is {rate}")));
        }
        if !totals.overflowed() {
            let norm = totals.attempt.squared_norm.sqrt();
            let clip =
                if self.clip_norm > 0.0 { (self.clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
            self.last_unused = model
                .trained(model.all_parameters())
                .into_iter()
                .filter(|parameter| !totals.attempt.used.contains(parameter))
                .collect();
            let gradient_factor = (f64::from(plain.gradient_factor) * clip) as f32;
            update = Some(Update { gradient_factor, ..self.plain_update(totals) });
            record.grad_norm = Some(norm);
            record.skipped = false;
            self.updates += 1;
        }
        self.as_guessed.push_front(update.as_ref() == Some(&plain));
        self.as_guessed.truncate(REMEMBERED_STEPS);

        self.scaler.update(record.skipped);
        let next_scale = self.scale()?;
        let futile = record.skipped && next_scale >= record.loss_scale;
        self.futile_skips = if futile { self.futile_skips + 1 } else { 0 };
        if self.futile_skips >= MOST_FUTILE_SKIPS + self.tolerated_overflows {
            let skips = self.futile_skips;
            let step = totals.step;
            return Err(Error::diverged(match next_scale > 1.0 {
                true => format!(
                    "gradients overflowed in {skips} steps in a row up to step {step}, at a loss \
                     scale of {next_scale} that goes no lower. Lower {LOSS_SCALE} or {MIN_LOSS_SCALE}"
                ),
                false => format!(
                    "training has diverged: gradients overflowed in {skips} steps in a row up to \
                     step {step}, though no loss scale enlarges them. Lower {LR}"
                ),
            }));
        }
        self.tensor_scaler.settle(totals.step, &totals.attempt.magnitudes, record.skipped);
        Ok((Verdict { update, next_scale, scales: self.tensor_scaler.take_news() }, record))
    }
}

fn out_of_range(site: Site, magnitude: Magnitude, step: Step, model: &Model) -> Error {
    let what = match site {
        Site::Weight(number) | Site::Wire(number) => model.spec(Parameter(number)).name(),
        Site::Forward(at) | Site::Backward(at) => {
            format!("the forward pass of {}", model.layers[at.layer].name)
        }
    };
    if magnitude == Magnitude::NOT_FINITE {
        return Error::diverged(format!(
            "training has diverged: at step {step}, {what} holds numbers that are not finite. Lower {LR}"
        ));
    }
    let cause =
        format!("at step {step}, {what} has outgrown every scale of f16, which reach 10^12");
    match site {
        Site::Forward(_) if step.0 <= 1 => {
            Error::new(ErrorKind::Overflow, format!("{cause}. It needs {PRECISION} f32"))
        }
        _ => Error::diverged(format!("training has diverged: {cause}. Lower {LR}")),
    }
}
