//! The coordinator's side of training: it deals out batches, and ends each step with a verdict.

use std::collections::btree_map::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use motley_transport::{Divisors, Mesh};
use sha2::{Digest, Sha256};

use super::crew::{self, Crew};
use super::deal::{Dealt, deal};
use super::gradients::fetch;
use super::judge::{Findings, Judge, Tally};
use super::layout::Layout;
use super::problem::Lengths;
use super::{Float, Gradients, Precision, Settings, data};
use crate::checkpoint::{Checkpoint, Counters};
use crate::console;
use crate::data::Example;
use crate::error::{Error, Result};
use crate::events::StepRecord;
use crate::gpu::Dtype;
use crate::ids::Step;
use crate::model::Model;
use crate::optim::{LossScaler, Update};
use crate::worker::{
    Command, Reply, Report, Setup, StepRequest, Task, Verdict, Wanted, WeightServer,
};

type Hook = Box<dyn FnMut(&mut Gradients) -> Result<()> + Send>;

/// A model on its devices, with its optimizer.
///
/// A step's loss is the mean over all trained tokens of its batch, so the result is that of one
/// device, up to rounding, whatever the layout. A batch that is refused changes nothing. After an
/// error within a step, every later call returns the same error.
pub struct Trainer {
    crew: Crew,
    pub(super) setup: Arc<Setup>,
    seed: u64,
    judge: Judge,
    hook: Option<Hook>,
    /// A step that has taken batches, but whose gradients have not been reduced.
    held: Option<Tally>,
    steps_begun: u64,
    orders: u64,
    last_step_end: Instant,
    state_bytes: Vec<u64>,
    operands: Dtype,
    /// The steps that the settings ask for, and the inputs of an example that memory is planned for.
    most_steps: u64,
    most_inputs: usize,
}

impl Trainer {
    /// Plans the job, starts a worker on each device, and has each load its own layers.
    pub fn new(model: Model, settings: &Settings) -> Result<Self> {
        settings.check()?;
        model.check()?;
        model.notices().for_each(console::warn);
        let mut model = data::with_needed_rows(model);
        data::list_stops(&mut model);
        let most = settings.resolved_seq_len(&model);
        let layout = Layout::choose(&model, settings, Lengths { mean: most as f64, most })?;
        let trainer = Self::start(model, settings, &layout, None, |mesh| mesh)?;
        Ok(Self { most_steps: settings.steps.unwrap_or(u64::MAX), most_inputs: most, ..trainer })
    }

    /// `adapt` lets a benchmark slow the links down.
    pub(super) fn start(
        model: Model,
        settings: &Settings,
        layout: &Layout,
        resumed: Option<Checkpoint>,
        adapt: impl Fn(Mesh) -> Mesh,
    ) -> Result<Self> {
        let (plan, replicas) = (layout.plan.clone(), layout.plan.replicas.len());
        let (scaler, forgiven) =
            (settings.scaler(layout.operands), settings.loss_scale_hysteresis - 1);
        let mut judge = Judge::new(scaler, settings.rates(&model)?, settings.clip_norm, forgiven);
        let counters =
            resumed.as_ref().map(|checkpoint| checkpoint.counters.clone()).unwrap_or_default();
        let wire = settings.wire(layout.operands);
        let types_and_layout = format!(
            "{} operands, {} wire, dp {replicas}, {} workers",
            layout.operands.name(),
            wire.name(),
            layout.devices.len()
        );
        judge.restore(&counters, &model, types_and_layout);
        let stock = WeightServer { model: model.clone(), seed: settings.seed.into(), resumed };
        let setup = Arc::new(Setup {
            buckets: layout.buckets(&model),
            rule: settings.rule(),
            weight_decay: settings.weight_decay,
            first_scale: judge.scale()?,
            first_scales: Arc::new(judge.tensor_scaler.settled().clone()),
            wire,
            divisors: match settings.predivide_factor {
                Some(pre) => Divisors::with_pre(replicas, pre),
                None => Divisors::for_replicas(replicas),
            },
            grad_sync: settings.grad_sync,
            static_graph: settings.static_graph,
            model,
            plan,
        });
        let (crew, state_bytes) = Crew::start((&setup, stock), layout, settings, adapt)?;
        let last_step_end = Instant::now();
        Ok(Self {
            crew,
            setup,
            seed: settings.seed.into(),
            judge,
            hook: None,
            held: None,
            steps_begun: counters.step.0,
            orders: 0,
            last_step_end,
            state_bytes,
            operands: layout.operands,
            most_steps: u64::MAX,
            most_inputs: usize::MAX,
        })
    }

    /// Replaces the loss scaler that the settings chose, between steps.
    pub fn set_scaler(&mut self, scaler: impl LossScaler + 'static) -> Result<()> {
        if self.held.is_some() {
            return Err(Error::input(
                "the scaler cannot change while gradients are held: call `step` first",
            ));
        }
        self.judge.scaler = Box::new(scaler);
        self.dismiss()
    }

    /// Replaces the learning rate that the settings chose. `rate` gets the number of an update,
    /// from 1, in which skipped steps do not count, and may be asked more than once.
    pub fn set_learning_rate(&mut self, rate: impl Fn(u64) -> f64 + Send + 'static) {
        self.judge.rates = Box::new(rate);
    }

    /// Has `hook` see, and maybe rescale, each step's gradients before they are clipped and applied.
    /// It is called once for a step, or never if that is skipped.
    /// With a hook every step takes a barrier.
    pub fn set_gradient_hook(
        &mut self,
        hook: impl FnMut(&mut Gradients) -> Result<()> + Send + 'static,
    ) {
        self.hook = Some(Box::new(hook));
    }

    /// Takes one step on a batch of at most `batch_size` examples, and on all that is held.
    pub fn step(&mut self, batch: &[Example]) -> Result<StepRecord> {
        let dealt = self.deal(batch)?;
        let tally = self.begin(dealt, true, None)?;
        self.conclude(tally, None)
    }

    /// Adds a batch to the next step, and holds back all traffic between replicas until
    /// [`step`](Self::step) is called, if need be with an empty batch. Every trained token counts
    /// alike, however the batches differ in size.
    pub fn accumulate(&mut self, batch: &[Example]) -> Result<()> {
        let dealt = self.deal(batch)?;
        let mut tally = self.begin(dealt, false, None)?;
        if tally.trained_tokens > 0 {
            self.collect(&mut tally)?;
        }
        self.held = Some(tally);
        Ok(())
    }

    /// Takes a step on each batch, up to the `steps` of the settings.
    ///
    /// Unlike a loop over [`step`](Self::step), it lets a stage start on the next batch before the
    /// last step's verdict. The result is the same, bit for bit. An error from `on_step` ends it
    /// after that step, and the trainer can still be used.
    pub fn train(
        &mut self,
        batches: impl IntoIterator<Item = Result<Vec<Example>>>,
        mut on_step: impl FnMut(&StepRecord) -> Result<()>,
    ) -> Result<()> {
        let mut end = |trainer: &mut Self, tally, early: Option<&Tally>| match tally {
            Some(tally) => on_step(&trainer.conclude(tally, early)?),
            None => Ok(()),
        };
        let mut open: Option<Tally> = None;
        self.last_step_end = Instant::now();
        // A step that is held has been counted, and the first batch ends it.
        let left =
            self.most_steps.saturating_sub(self.steps_begun - u64::from(self.held.is_some()));
        for (_, batch) in (0..left).zip(batches) {
            let dealt = match batch.and_then(|batch| self.deal(&batch)) {
                Ok(dealt) => dealt,
                Err(error) => return end(self, open, None).and(Err(error)),
            };
            let may_guess =
                !self.setup.plan.barrier && self.hook.is_none() && dealt.trained_tokens > 0;
            let guess = open
                .as_ref()
                .filter(|open| may_guess && open.trained_tokens > 0)
                .and_then(|open| self.judge.guess(open));
            if guess.is_none() {
                end(self, open.take(), None)?;
            }
            let next = self.begin(dealt, true, guess)?;
            if let Err(error) = end(self, open, Some(&next)) {
                self.steps_begun -= 1;
                return self.discard().and(Err(error));
            }
            open = Some(next);
        }
        end(self, open, None)
    }

    /// The mean loss over all trained tokens of `examples`.
    pub fn evaluate(&mut self, examples: impl IntoIterator<Item = Result<Example>>) -> Result<f64> {
        let loss = self.mean_loss(examples.into_iter());
        // Scales that only these examples need must not change the bits of training.
        self.judge.tensor_scaler.end_trial();
        let restored = self.send_scales();
        loss.and_then(|loss| restored.map(|()| loss))
    }

    /// Fetches the master values of one tensor, row by row.
    pub fn weight(&mut self, name: &str) -> Result<Vec<f32>> {
        let (model, parameter) = (&self.setup.model, self.setup.model.find(name)?);
        if model.spec(parameter).frozen {
            return model.initial_tensor(name, self.seed);
        }
        let spec = model.spec(parameter);
        Ok(spec
            .extract(name, &fetch(&mut self.crew, Wanted::Weights(parameter), spec.stored_len())?))
    }

    /// A hash of the weights that layers read, once every copy on every worker is seen to be equal.
    pub fn weight_hash(&mut self) -> Result<String> {
        self.crew.tell(|_| Command::Hash)?;
        let hashes = self
            .crew
            .answers(|reply| if let Reply::Hashes(hashes) = reply { Some(hashes) } else { None })?;
        let mut agreed = BTreeMap::new();
        for (parameter, hash) in hashes.into_iter().flatten() {
            if *agreed.entry(parameter).or_insert(hash) != hash {
                let name = self.setup.model.spec(parameter).name();
                return Err(Error::other(format!(
                    "the workers' copies of {name} differ: a device or its memory is faulty"
                )));
            }
        }
        Ok(format!("{:x}", agreed.values().fold(Sha256::new(), Sha256::chain_update).finalize()))
    }

    /// The one in use, which is never [`Auto`](Precision::Auto).
    pub fn precision(&self) -> Precision {
        if self.operands == Dtype::F16 { Precision::F16 } else { Precision::F32 }
    }

    /// For each worker, the device memory of its master weights and moments.
    pub fn optimizer_bytes(&self) -> &[u64] {
        &self.state_bytes
    }

    /// Writes the weights, or the adapter, to a new folder. A Hugging Face model keeps its config and
    /// tokenizer, and without `dtype` the type of its weights, unless only f32 keeps what it has learnt.
    pub fn export(&mut self, folder: impl AsRef<Path>, dtype: Option<Float>) -> Result<()> {
        let setup = self.setup.clone();
        let dtype = match dtype {
            Some(dtype) => dtype,
            None => setup.model.result_dtype(|name| self.weight(name))?,
        };
        setup.model.deliver(folder.as_ref(), dtype, |name| self.weight(name))
    }

    /// Whether its workers still hold the weights of the last step, and answer.
    pub(super) fn is_usable(&self) -> bool {
        self.crew.check().is_ok()
    }

    pub(super) fn model(&self) -> &Model {
        &self.setup.model
    }

    /// Between steps, where the job stands.
    pub(super) fn counters(&self) -> Counters {
        self.judge.counters(Step(self.steps_begun), &self.setup.model)
    }

    /// Between steps, starts a copy of all master weights and moments. Steps may go on meanwhile.
    pub(super) fn snapshot(&mut self) -> Result<crew::Copy> {
        self.crew.copy(Wanted::State)
    }

    pub(super) fn finish_snapshot(&mut self) -> Result<()> {
        self.crew.finish_copies()
    }

    /// Frees its devices for another trainer. One whose worker hangs for `patience` is given up.
    pub(super) fn stop(self, patience: Duration) {
        self.crew.stop(patience);
    }

    fn mean_loss(&mut self, examples: impl Iterator<Item = Result<Example>>) -> Result<f64> {
        let mut examples = examples.peekable();
        let (mut loss, mut trained_tokens) = (0.0, 0);
        while examples.peek().is_some() {
            let batch =
                examples.by_ref().take(self.setup.plan.batch_size()).collect::<Result<Vec<_>>>()?;
            let dealt = self.deal(&batch)?;
            loss += self.summed_loss(&dealt, trained_tokens == 0)?;
            trained_tokens += dealt.trained_tokens;
        }
        match trained_tokens {
            0 => Err(Error::input("the examples to evaluate have no trained token")),
            tokens => Ok(loss / tokens as f64),
        }
    }

    /// Evaluates one batch, as often as it takes to find its scales.
    fn summed_loss(&mut self, dealt: &Dealt, mut measures: bool) -> Result<f64> {
        loop {
            let mut tally = Tally { step: Step(self.steps_begun), ..Tally::default() };
            self.order(tally.step, dealt, Task::Evaluate, measures, None)?;
            self.collect(&mut tally)?;
            let must_redo = self.judge.must_redo(&mut tally, &self.setup.model);
            if !must_redo.map_err(|error| self.crew.fail(error.within("evaluation")))? {
                return Ok(tally.found.loss);
            }
            self.send_scales()?;
            measures = true;
        }
    }

    fn send_scales(&mut self) -> Result<()> {
        match self.judge.tensor_scaler.take_news() {
            Some(scales) => self.crew.tell(|_| Command::SetScales(scales.clone())),
            None => Ok(()),
        }
    }

    fn deal(&self, batch: &[Example]) -> Result<Dealt> {
        deal(batch, &self.setup, self.most_inputs)
    }

    /// Starts a step on a batch, or adds the batch to the step that is held.
    fn begin(&mut self, dealt: Dealt, reduce: bool, guess: Option<Update>) -> Result<Tally> {
        let mut tally = self.held.take().unwrap_or_else(|| {
            self.steps_begun += 1;
            Tally { step: Step(self.steps_begun), ..Tally::default() }
        });
        tally.tokens += dealt.tokens;
        tally.trained_tokens += dealt.trained_tokens;
        if tally.divisor == 0 {
            tally.divisor = dealt.trained_tokens;
        }
        if tally.trained_tokens > 0 {
            let task =
                Task::Train { tokens: tally.divisor, reduce: reduce.then(|| tally.correction()) };
            let measures = self.judge.tensor_scaler.measures(tally.step);
            self.order(tally.step, &dealt, task, measures, guess)?;
            tally.orders.push((dealt, task));
        }
        Ok(tally)
    }

    fn order(
        &mut self,
        step: Step,
        dealt: &Dealt,
        task: Task,
        measures: bool,
        guess: Option<Update>,
    ) -> Result<()> {
        self.orders += 1;
        self.crew.tell(|rank| {
            let microbatches = dealt.microbatches[self.setup.plan.place_of(rank).0.0].clone();
            Command::Run(StepRequest {
                serial: self.orders,
                step,
                task,
                microbatches,
                measures,
                guess: guess.clone(),
            })
        })
    }

    /// Waits for the reports on the oldest order.
    fn collect(&mut self, tally: &mut Tally) -> Result<Vec<Report>> {
        let reports = self.crew.reports()?;
        self.judge.count(&mut tally.found, &reports);
        Ok(reports)
    }

    /// Ends a step. `early` is the next one, if that has begun on a guess.
    fn conclude(&mut self, mut tally: Tally, early: Option<&Tally>) -> Result<StepRecord> {
        // With nothing to train on, nothing changes: not a weight, the rate or the scale.
        let mut record = self.judge.record(&tally);
        if tally.trained_tokens > 0 {
            let mut reports = self.collect(&mut tally)?;
            while self.must_redo(&mut tally)? {
                self.dismiss()?;
                if early.is_some() && tally.redone == 0 {
                    self.discard()?;
                }
                reports = self.redo(&mut tally)?;
            }
            let next = Step(tally.step.0 + 1);
            let was_to_measure = self.judge.tensor_scaler.measures(next);
            let verdict;
            (verdict, record) = self.decide(&mut tally).map_err(|error| self.crew.fail(error))?;
            self.crew.tell(|_| Command::Conclude(verdict.clone()))?;
            record.workers = reports.into_iter().map(Report::into_stats).collect();
            let measures = self.judge.tensor_scaler.measures(next);
            if let Some(early) = early.filter(|_| tally.redone > 0 || measures != was_to_measure) {
                if tally.redone == 0 {
                    self.discard()?;
                }
                for (dealt, task) in &early.orders {
                    self.order(early.step, dealt, *task, measures, None)?;
                }
            }
        }
        record.seconds =
            std::mem::replace(&mut self.last_step_end, Instant::now()).elapsed().as_secs_f64();
        record.tokens_per_second = record.tokens as f64 / record.seconds.max(1e-9);
        Ok(record)
    }

    fn must_redo(&mut self, tally: &mut Tally) -> Result<bool> {
        self.judge.must_redo(tally, &self.setup.model).map_err(|error| self.crew.fail(error))
    }

    /// Has the workers do all of a step again, and returns their last reports.
    fn redo(&mut self, tally: &mut Tally) -> Result<Vec<Report>> {
        tally.redone += 1;
        tally.found = Findings::default();
        let mut reports = Vec::new();
        for (dealt, task) in tally.orders.clone() {
            self.order(tally.step, &dealt, task, true, None)?;
            reports = self.collect(tally)?;
        }
        Ok(reports)
    }

    /// Lets a step that has begun early run out, and drops all that it made.
    fn discard(&mut self) -> Result<()> {
        self.collect(&mut Tally::default())?;
        self.dismiss()
    }

    /// Has the workers drop their gradients, and take up the current scales.
    fn dismiss(&mut self) -> Result<()> {
        let verdict = self.judge.dismissal().map_err(|error| self.crew.fail(error))?;
        self.crew.tell(|_| Command::Conclude(verdict.clone()))
    }

    fn decide(&mut self, tally: &mut Tally) -> Result<(Verdict, StepRecord)> {
        let (model, unscale) = (&self.setup.model, self.judge.unscale(tally));
        if let Some(hook) = self.hook.as_mut().filter(|_| !tally.overflowed()) {
            hook(&mut Gradients { crew: &mut self.crew, model, tally, unscale })?;
        }
        self.judge.decide(tally, model)
    }
}
