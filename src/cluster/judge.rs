//! The decision that ends a step: apply, skip or redo it everywhere, or end the job. There is
//! one judge, so workers cannot disagree. It does no I/O.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::deal::Dealt;
use crate::autograd::Parameter;
use crate::checkpoint::{Counters, load_scales, store_scales};
use crate::error::{Error, ErrorKind, Result};
use crate::events::StepRecord;
use crate::gpu::Magnitude;
use crate::ids::Step;
use crate::kernels::{Magnitudes, Site, note_magnitude};
use crate::model::Model;
use crate::optim::{LossScaler, RateSchedule, Review, TensorScaler, Update};
use crate::worker::{Report, Task, Verdict};

/// Skips in a row that do not lower the scale, after which more would only waste time.
const MOST_FUTILE_SKIPS: u64 = 10;
/// The steps that decide whether guessing pays.
const REMEMBERED_STEPS: usize = 8;

/// A step so far, summed in the order of the ranks so that its bits repeat.
#[derive(Default)]
pub struct Tally {
    pub step: Step,
    pub tokens: u64,
    pub trained_tokens: u64,
    /// The count that its losses are divided by. That is all its trained tokens, unless more
    /// batches were added after the first.
    pub divisor: u64,
    /// All that the workers were told to do, in case they must do it again.
    pub orders: Vec<(Dealt, Task)>,
    pub redone: u32,
    pub found: Findings,
}

/// What the workers have reported of one attempt at a step.
#[derive(Default)]
pub struct Findings {
    pub loss: f64,
    pub squared_norm: f64,
    /// Whether a gradient left a range that only the loss scale can bring it back into.
    pub overflowed: bool,
    pub magnitudes: Magnitudes,
    pub used: BTreeSet<Parameter>,
}

impl Tally {
    /// What turns its gradients into those of the mean over all its trained tokens.
    pub fn correction(&self) -> f32 {
        (self.divisor as f64 / self.trained_tokens as f64) as f32
    }

    pub fn overflowed(&self) -> bool {
        self.found.overflowed || !self.found.squared_norm.is_finite()
    }
}

pub struct Judge {
    pub scaler: Box<dyn LossScaler>,
    pub tensor_scaler: TensorScaler,
    /// As in [`Counters`].
    scales_found_under: String,
    /// For each update, from 1.
    pub rates: Box<dyn Fn(u64) -> f64 + Send>,
    clip_norm: f64,
    /// Overflows that the scaler is set to ignore.
    forgiven: u64,
    updates: u64,
    futile_skips: u64,
    /// What each rank last said that it uses.
    graphs: Vec<Vec<Parameter>>,
    last_unused: Vec<Parameter>,
    /// Whether the latest updates were what would have been guessed.
    as_guessed: VecDeque<bool>,
}

impl Judge {
    pub fn new(
        scaler: Box<dyn LossScaler>,
        rates: RateSchedule,
        clip_norm: f64,
        forgiven: u64,
    ) -> Self {
        let (graphs, last_unused, as_guessed) = Default::default();
        Self {
            scaler,
            tensor_scaler: TensorScaler::default(),
            scales_found_under: String::new(),
            rates: Box::new(move |update| rates.at(update)),
            clip_norm,
            forgiven,
            updates: 0,
            futile_skips: 0,
            graphs,
            last_unused,
            as_guessed,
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
        (self.updates, self.futile_skips) = (counters.updates, counters.futile_skips);
        self.scaler.restore(&counters.scaler);
        let scales = Arc::new(load_scales(&counters.scales, model));
        self.tensor_scaler = TensorScaler::new(scales, counters.measures_until);
        if counters.step > Step(0) && counters.scales_found_under != types_and_layout {
            self.tensor_scaler.measure_steps_after(counters.step);
        }
        self.scales_found_under = types_and_layout;
    }

    pub fn count(&mut self, found: &mut Findings, reports: &[Report]) {
        self.graphs.resize(reports.len(), Vec::new());
        found.squared_norm = reports.iter().map(|report| report.squared_norm).sum();
        for (report, graph) in reports.iter().zip(&mut self.graphs) {
            found.loss += report.loss;
            found.overflowed |= report.overflowed;
            for (&site, &magnitude) in &report.magnitudes {
                note_magnitude(&mut found.magnitudes, site, magnitude);
            }
            if let Some(used) = &report.used {
                graph.clone_from(used);
            }
            found.used.extend(graph.iter().filter(|_| report.worked));
        }
    }

    pub fn scale(&self) -> Result<f32> {
        match self.scaler.scale() {
            scale if scale.is_normal() && scale > 0.0 => Ok(scale),
            scale => {
                Err(Error::input(format!("the loss scaler gave {scale}, not a number above 0")))
            }
        }
    }

    /// What turns the gradients that the workers hold into true ones.
    pub fn unscale(&self, tally: &Tally) -> f32 {
        tally.correction() / self.scaler.scale()
    }

    /// The update that a step gets if nothing overflows or clips, unless most steps lately did.
    pub fn guess(&self, tally: &Tally) -> Option<Update> {
        let wrong = self.as_guessed.iter().filter(|&&right| !right).count();
        (2 * wrong <= self.as_guessed.len()).then(|| self.plain_update(tally))
    }

    fn plain_update(&self, tally: &Tally) -> Update {
        let rate = (self.rates)(self.updates + 1);
        Update { rate, gradient_factor: self.unscale(tally), unused: self.last_unused.clone() }
    }

    /// The record of a step that is skipped, as far as it is known before the verdict.
    pub fn record(&self, tally: &Tally) -> StepRecord {
        let Tally { step, tokens, trained_tokens, .. } = *tally;
        StepRecord {
            step,
            loss: (trained_tokens > 0).then(|| tally.found.loss / trained_tokens as f64),
            lr: (self.rates)(self.updates + 1),
            loss_scale: self.scaler.scale(),
            skipped: true,
            redone: tally.redone,
            tokens,
            trained_tokens,
            ..StepRecord::default()
        }
    }

    /// Whether the attempt that `tally` holds must be made again, under new scales for its f16 tensors.
    /// It ends the job if the forward pass cannot be brought into range.
    pub fn must_redo(&mut self, tally: &mut Tally, model: &Model) -> Result<bool> {
        match self.tensor_scaler.review(&tally.found.magnitudes, tally.overflowed()) {
            Review::Accept => {}
            Review::Skip => tally.found.overflowed = true,
            Review::Redo => return Ok(true),
            Review::OutOfRange(site, magnitude) => {
                return Err(out_of_range(site, magnitude, tally.step, model));
            }
        }
        match tally.found.loss.is_finite() {
            true => Ok(false),
            false => Err(Error::diverged(format!(
                "training has diverged: the loss at step {} is {}. Lower --lr",
                tally.step, tally.found.loss
            ))),
        }
    }

    /// The verdict that drops the gradients, and changes nothing but scales.
    pub fn dismissal(&mut self) -> Result<Verdict> {
        let scales = self.tensor_scaler.take_news();
        Ok(Verdict { update: None, next_scale: self.scale()?, scales })
    }

    /// Ends a step that need not be redone.
    pub fn decide(&mut self, tally: &Tally, model: &Model) -> Result<(Verdict, StepRecord)> {
        let (mut record, plain, mut update) = (self.record(tally), self.plain_update(tally), None);
        if !(0.0..=1e30).contains(&plain.rate) {
            let (rate, update) = (plain.rate, self.updates + 1);
            return Err(Error::input(format!("the learning rate of update {update} is {rate}")));
        }
        if !tally.overflowed() {
            let norm = tally.found.squared_norm.sqrt();
            let clip =
                if self.clip_norm > 0.0 { (self.clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
            self.last_unused = model
                .trained(model.all_parameters())
                .into_iter()
                .filter(|parameter| !tally.found.used.contains(parameter))
                .collect();
            let gradient_factor = (f64::from(plain.gradient_factor) * clip) as f32;
            update = Some(Update { gradient_factor, ..self.plain_update(tally) });
            (record.grad_norm, record.skipped) = (Some(norm), false);
            self.updates += 1;
        }
        self.as_guessed.push_front(update.as_ref() == Some(&plain));
        self.as_guessed.truncate(REMEMBERED_STEPS);

        self.scaler.update(record.skipped);
        let next_scale = self.scale()?;
        let futile = record.skipped && next_scale >= record.loss_scale;
        self.futile_skips = if futile { self.futile_skips + 1 } else { 0 };
        if self.futile_skips >= MOST_FUTILE_SKIPS + self.forgiven {
            let (skips, step) = (self.futile_skips, tally.step);
            return Err(Error::diverged(match next_scale > 1.0 {
                true => format!(
                    "gradients overflowed in {skips} steps in a row up to step {step}, at a loss \
                     scale of {next_scale} that goes no lower. Lower --loss-scale or --min-loss-scale"
                ),
                false => format!(
                    "training has diverged: gradients overflowed in {skips} steps in a row up to \
                     step {step}, though no loss scale enlarges them. Lower --lr"
                ),
            }));
        }
        self.tensor_scaler.settle(tally.step, &tally.found.magnitudes, record.skipped);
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
            "training has diverged: at step {step}, {what} holds numbers that are not finite. Lower --lr"
        ));
    }
    let cause =
        format!("at step {step}, {what} has outgrown every scale of f16, which reach 10^12");
    match site {
        Site::Forward(_) if step.0 <= 1 => {
            Error::new(ErrorKind::Overflow, format!("{cause}. It needs --precision f32"))
        }
        _ => Error::diverged(format!("training has diverged: {cause}. Lower --lr")),
    }
}
