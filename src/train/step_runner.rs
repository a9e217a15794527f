//! One step on the workers: its requests, their reports, any attempts under new scales, and the verdict.

use std::sync::Arc;
use std::time::Instant;

use super::commit::{AttemptTotals, Committer, SentRequest, StepTotals};
use super::deal::DealtBatch;
use super::gradients::Gradients;
use super::worker_group::WorkerGroup;
use crate::error::{Error, Result};
use crate::events::StepRecord;
use crate::ids::Step;
use crate::kernels::ExpertUse;
use crate::optim::Update;
use crate::setting::BATCH_SIZE;
use crate::worker::{BalancePass, Command, Report, Setup, StepRequest, Task, Verdict};

pub type GradientHook = Box<dyn FnMut(&mut Gradients) -> Result<()> + Send>;

/// What the workers do with a batch's gradients.
#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    /// They sum them over the replicas, which ends the step's work.
    Now,
    /// They keep them, for the next batch to add to.
    HeldBack,
}

pub struct StepRunner {
    pub workers: WorkerGroup,
    pub setup: Arc<Setup>,
    pub committer: Committer,
    pub hook: Option<GradientHook>,
    /// A step that has taken batches, but whose gradients have not been reduced.
    held: Option<StepTotals>,
    last_begun: Step,
    requests_sent: u64,
    last_step_end: Instant,
}

impl StepRunner {
    /// The workers hold the weights after the step `done`.
    pub fn new(workers: WorkerGroup, setup: Arc<Setup>, committer: Committer, done: Step) -> Self {
        Self {
            workers,
            setup,
            committer,
            hook: None,
            held: None,
            last_begun: done,
            requests_sent: 0,
            last_step_end: Instant::now(),
        }
    }

    pub fn last_begun(&self) -> Step {
        self.last_begun
    }

    pub fn holds_gradients(&self) -> bool {
        self.held.is_some()
    }

    /// How many examples the held step has been given.
    pub fn held_examples(&self) -> usize {
        self.held.as_ref().map_or(0, |held| held.examples)
    }

    /// After a pause, which is no part of the next step's time.
    pub fn restart_clock(&mut self) {
        self.last_step_end = Instant::now();
    }

    /// Starts a step on a batch, or ends the held step's work with it. With a `guess` at the update of
    /// the step before, the workers start before that step's verdict.
    pub fn begin(&mut self, batch: DealtBatch, guess: Option<Update>) -> Result<StepTotals> {
        self.add_batch(batch, Reduction::Now, guess)
    }

    /// Runs a batch, and holds its gradients for the next call of [`begin`](Self::begin).
    pub fn accumulate(&mut self, batch: DealtBatch) -> Result<()> {
        if self.setup.model.balance_loss.is_some() {
            return Err(Error::input(format!(
                "`accumulate` cannot be used with output_router_logits, because the balance loss \
                 needs all of a step's batch at once. Raise {BATCH_SIZE}, which takes no more memory"
            )));
        }
        let mut totals = self.add_batch(batch, Reduction::HeldBack, None)?;
        if totals.trained_tokens > 0 {
            self.collect(&mut totals)?;
        }
        self.held = Some(totals);
        Ok(())
    }

    /// The update that `open` will most likely get, if the step on `next` may start from that.
    pub fn guess_update(&self, open: &StepTotals, next: &DealtBatch) -> Option<Update> {
        let is_balanced = self.setup.model.balance_loss.is_some();
        let needs_barrier = self.setup.plan.barrier || self.hook.is_some() || is_balanced;
        if needs_barrier || open.trained_tokens == 0 || next.trained_tokens == 0 {
            return None;
        }
        self.committer.guess(open)
    }

    /// Ends a step. `early` is the next one, if that has begun on a guess.
    pub fn commit(
        &mut self,
        mut totals: StepTotals,
        early: Option<&StepTotals>,
    ) -> Result<StepRecord> {
        let mut record = match totals.trained_tokens {
            // With nothing to train on, nothing changes: not a weight, the rate or the scale.
            0 => self.committer.record(&totals),
            _ => self.commit_trained(&mut totals, early)?,
        };
        record.seconds = self.last_step_end.elapsed().as_secs_f64();
        record.tokens_per_second = record.tokens as f64 / record.seconds.max(1e-9);
        self.restart_clock();
        Ok(record)
    }

    /// Takes back the step that has begun last, on a guess.
    pub fn cancel_early_step(&mut self) -> Result<()> {
        self.last_begun.0 -= 1;
        self.discard_early_work()
    }

    /// Has the workers drop their gradients, and take up the current scales.
    pub fn discard_gradients(&mut self) -> Result<()> {
        let verdict =
            self.committer.discarding_verdict().map_err(|error| self.workers.fail(error))?;
        self.workers.broadcast(Command::Conclude(verdict))
    }

    /// Evaluates one batch, which runs as often as it takes to find its scales. The first
    /// batch of an evaluation has all its tensors measured.
    pub fn evaluate(&mut self, batch: &DealtBatch, is_first: bool) -> Result<AttemptTotals> {
        let mut measures_magnitudes = is_first;
        loop {
            let mut totals = StepTotals { step: self.last_begun, ..StepTotals::default() };
            self.send_request(totals.step, batch, Task::Evaluate, measures_magnitudes, None, None)?;
            self.collect(&mut totals)?;
            let must_redo = self.committer.must_redo(&mut totals, &self.setup.model);
            if !must_redo.map_err(|error| self.workers.fail(error.within("evaluation")))? {
                return Ok(totals.attempt);
            }
            self.send_scales()?;
            measures_magnitudes = true;
        }
    }

    /// Forgets the scales that only the evaluation needed, which must not change the bits of training.
    pub fn end_evaluation(&mut self) -> Result<()> {
        self.committer.tensor_scaler.end_trial();
        self.send_scales()
    }

    fn add_batch(
        &mut self,
        batch: DealtBatch,
        reduction: Reduction,
        guess: Option<Update>,
    ) -> Result<StepTotals> {
        let mut totals = self.held.take().unwrap_or_else(|| {
            self.last_begun.0 += 1;
            StepTotals { step: self.last_begun, ..StepTotals::default() }
        });
        totals.tokens += batch.tokens;
        totals.trained_tokens += batch.trained_tokens;
        totals.examples += batch.examples;
        totals.terms += batch.terms;
        if totals.divisor == 0 {
            totals.divisor = batch.terms;
        }
        if totals.trained_tokens > 0 {
            let reduce = (reduction == Reduction::Now).then(|| totals.correction());
            let task = Task::Train { divisor: totals.divisor, reduce };
            let measures_magnitudes = self.committer.tensor_scaler.measures(totals.step);
            let balance = self.count_expert_use(&mut totals, &batch)?;
            self.send_request(totals.step, &batch, task, measures_magnitudes, guess, balance)?;
            totals.requests.push(SentRequest { batch, task });
        }
        Ok(totals)
    }

    /// If the model has a balance loss, has the workers count their experts' use on `batch`, and adds
    /// that loss to `totals`. Returns what the workers then need for its gradient.
    fn count_expert_use(
        &mut self,
        totals: &mut StepTotals,
        batch: &DealtBatch,
    ) -> Result<Option<BalancePass>> {
        let Some(loss) = self.setup.model.balance_loss else { return Ok(None) };
        self.send_request(
            totals.step,
            batch,
            Task::Evaluate,
            false,
            None,
            Some(BalancePass::Count),
        )?;
        let mut used = ExpertUse::default();
        self.collect(totals)?.iter().for_each(|report| used.add(&report.expert_use));
        // The workers' losses are sums, which are divided by the number of terms later.
        let terms = batch.terms as f64;
        totals.attempt.loss += terms * loss.of(&used);
        let slopes = loss.slopes(&used).into_iter().map(|slope| (terms * slope) as f32);
        Ok(Some(BalancePass::Slopes(slopes.collect())))
    }

    fn commit_trained(
        &mut self,
        totals: &mut StepTotals,
        early: Option<&StepTotals>,
    ) -> Result<StepRecord> {
        let mut reports = self.collect(totals)?;
        while self.must_redo(totals)? {
            self.discard_gradients()?;
            if early.is_some() && totals.redone == 0 {
                self.discard_early_work()?;
            }
            reports = self.redo(totals)?;
        }
        let next = Step(totals.step.0 + 1);
        let was_to_measure = self.committer.tensor_scaler.measures(next);
        let (verdict, mut record) =
            self.decide(totals).map_err(|error| self.workers.fail(error))?;
        self.workers.broadcast(Command::Conclude(verdict))?;
        record.workers = reports.into_iter().map(Report::into_stats).collect();
        if let Some(reported) = totals.requests.last() {
            record.microbatch_tokens = reported.batch.microbatch_tokens();
        }

        // The early step starts again if a redo has discarded it, or if it must now be measured.
        let measures_magnitudes = self.committer.tensor_scaler.measures(next);
        if let Some(early) =
            early.filter(|_| totals.redone > 0 || measures_magnitudes != was_to_measure)
        {
            if totals.redone == 0 {
                self.discard_early_work()?;
            }
            for SentRequest { batch, task } in &early.requests {
                self.send_request(early.step, batch, *task, measures_magnitudes, None, None)?;
            }
        }
        Ok(record)
    }

    fn must_redo(&mut self, totals: &mut StepTotals) -> Result<bool> {
        self.committer
            .must_redo(totals, &self.setup.model)
            .map_err(|error| self.workers.fail(error))
    }

    /// Has the workers do all of a step again, and returns their last reports.
    fn redo(&mut self, totals: &mut StepTotals) -> Result<Vec<Report>> {
        totals.redone += 1;
        totals.attempt = AttemptTotals::default();
        let mut reports = Vec::new();
        for SentRequest { batch, task } in totals.requests.clone() {
            let balance = self.count_expert_use(totals, &batch)?;
            self.send_request(totals.step, &batch, task, true, None, balance)?;
            reports = self.collect(totals)?;
        }
        Ok(reports)
    }

    fn decide(&mut self, totals: &mut StepTotals) -> Result<(Verdict, StepRecord)> {
        let model = &self.setup.model;
        if let Some(hook) = self.hook.as_mut().filter(|_| !totals.overflowed()) {
            let unscale = self.committer.unscale(totals);
            hook(&mut Gradients { workers: &mut self.workers, model, totals, unscale })?;
        }
        self.committer.decide(totals, model)
    }

    /// Lets a step that has begun on a guess run out, and drops all that it made.
    fn discard_early_work(&mut self) -> Result<()> {
        self.collect(&mut StepTotals::default())?;
        self.discard_gradients()
    }

    fn send_request(
        &mut self,
        step: Step,
        batch: &DealtBatch,
        task: Task,
        measures_magnitudes: bool,
        guess: Option<Update>,
        balance: Option<BalancePass>,
    ) -> Result<()> {
        self.requests_sent += 1;
        self.workers.send_each(|rank| {
            let (replica, _) = self.setup.plan.position_of(rank);
            Command::Run(StepRequest {
                serial: self.requests_sent,
                step,
                task,
                microbatches: batch.microbatches[replica.0].clone(),
                measures_magnitudes,
                guess: guess.clone(),
                balance: balance.clone(),
            })
        })
    }

    /// Waits for the reports on the oldest request, and adds them to `totals`.
    fn collect(&mut self, totals: &mut StepTotals) -> Result<Vec<Report>> {
        let reports = self.workers.collect_reports()?;
        self.committer.add_reports(&mut totals.attempt, &reports);
        Ok(reports)
    }

    fn send_scales(&mut self) -> Result<()> {
        match self.committer.tensor_scaler.take_news() {
            Some(scales) => self.workers.broadcast(Command::SetScales(scales)),
            None => Ok(()),
        }
    }
}
