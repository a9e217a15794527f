//! The decision that ends a step: apply it everywhere, skip it everywhere, or end the job. There is
//! one judge, so workers cannot disagree. It does no I/O.

use std::collections::{BTreeSet, VecDeque};

use crate::autograd::Parameter;
use crate::checkpoint::Counters;
use crate::error::{Error, ErrorKind, Result};
use crate::ids::Step;
use crate::model::Model;
use crate::optim::{LossScaler, RateSchedule, Update};
use crate::pipeline::{Overflow, Report, Verdict};
use crate::report::StepRecord;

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
    pub loss: f64,
    pub squared_norm: f64,
    pub overflow: Option<Overflow>,
    pub used: BTreeSet<Parameter>,
}

impl Tally {
    /// What turns its gradients into those of the mean over all its trained tokens.
    pub fn correction(&self) -> f32 {
        (self.divisor as f64 / self.trained_tokens as f64) as f32
    }

    pub fn overflowed(&self) -> bool {
        self.overflow.is_some() || !self.squared_norm.is_finite()
    }

    /// Ends the job if the forward pass went out of range, which no loss scale can cure.
    pub fn check_forward(&self, model: &Model) -> Result<()> {
        let step = self.step;
        match self.overflow {
            Some(Overflow::Weights) => Err(Error::diverged(format!(
                "training has diverged: by step {step} a weight has outgrown f16. Lower --lr"
            ))),
            Some(Overflow::Forward(layer)) => Err(Error::new(
                ErrorKind::Overflow,
                format!(
                    "at step {step} the forward pass of {} overflowed f16, which no loss scale can \
                     cure. It needs --precision f32{}",
                    model.layers[layer].name,
                    if step.0 > 1 { ", or a lower --lr if the loss was rising" } else { "" }
                ),
            )),
            _ if !self.loss.is_finite() => Err(Error::diverged(format!(
                "training has diverged: the loss at step {step} is {}. Lower --lr",
                self.loss
            ))),
            _ => Ok(()),
        }
    }
}

pub struct Judge {
    pub scaler: Box<dyn LossScaler>,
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

    pub fn counters(&self, step: Step) -> Counters {
        Counters {
            step,
            updates: self.updates,
            futile_skips: self.futile_skips,
            scaler: self.scaler.state(),
            ..Counters::default()
        }
    }

    pub fn restore(&mut self, counters: &Counters) {
        (self.updates, self.futile_skips) = (counters.updates, counters.futile_skips);
        self.scaler.restore(&counters.scaler);
    }

    pub fn count(&mut self, tally: &mut Tally, reports: &[Report]) {
        self.graphs.resize(reports.len(), Vec::new());
        tally.squared_norm = reports.iter().map(|report| report.squared_norm).sum();
        for (report, graph) in reports.iter().zip(&mut self.graphs) {
            tally.loss += report.loss;
            tally.overflow = tally.overflow.into_iter().chain(report.overflow).min();
            if let Some(used) = &report.used {
                graph.clone_from(used);
            }
            tally.used.extend(graph.iter().filter(|_| report.worked));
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
            loss: (trained_tokens > 0).then(|| tally.loss / trained_tokens as f64),
            lr: (self.rates)(self.updates + 1),
            loss_scale: self.scaler.scale(),
            skipped: true,
            tokens,
            trained_tokens,
            ..StepRecord::default()
        }
    }

    pub fn decide(&mut self, tally: &Tally, model: &Model) -> Result<(Verdict, StepRecord)> {
        tally.check_forward(model)?;
        let (mut record, plain, mut update) = (self.record(tally), self.plain_update(tally), None);
        if !(0.0..=1e30).contains(&plain.rate) {
            let (rate, update) = (plain.rate, self.updates + 1);
            return Err(Error::input(format!("the learning rate of update {update} is {rate}")));
        }
        if !tally.overflowed() {
            let norm = tally.squared_norm.sqrt();
            let clip =
                if self.clip_norm > 0.0 { (self.clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
            self.last_unused = model
                .trained(model.all_parameters())
                .into_iter()
                .filter(|parameter| !tally.used.contains(parameter))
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
        Ok((Verdict { update, next_scale }, record))
    }
}
