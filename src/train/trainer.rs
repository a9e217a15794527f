//! A model on its devices, which takes steps, evaluates, and hands over its weights.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use motley_transport::Divisors;
use sha2::{Digest, Sha256};

use super::commit::{AttemptTotals, Committer, StepTotals};
use super::deal::{DealOptions, DealtBatch, deal};
use super::gradients::Gradients;
use super::loader::{add_stop_tokens, warn_of_notices, with_needed_rows};
use super::loss_sums::LossSums;
use super::step_runner::StepRunner;
use super::worker_group::WorkerGroup;
use crate::checkpoint::{
    Checkpoint, Counters, Quantity, References, SaveLimits, Snapshot, TrainedState,
};
use crate::config::{Precision, Settings};
use crate::data::Example;
use crate::error::{Error, Result};
use crate::events::{Rewards, StepRecord};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::optim::{LossScaler, Rule};
use crate::placement::{Layout, Lengths, Placer, PlanRequest};
use crate::schedule::Plan;
use crate::stop::StopToken;
use crate::threads::lock;
use crate::worker::{Command, PairScore, Reply, Setup, Wanted, WeightServer};

/// A model on its devices, with its optimizer, for a program that takes its own steps. A
/// [`Run`](crate::Run) adds checkpoints, evaluation and other hosts.
///
/// A step's loss is the mean over all trained tokens or all pairs of its batch, so the result is
/// that of one device, up to rounding, whatever the layout. A batch that is refused changes nothing. After an
/// error within a step, every later call returns the same error.
pub struct Trainer {
    pub(super) runner: StepRunner,
    seed: u64,
    optimizer_bytes: Vec<u64>,
    operands: Dtype,
    /// The step after which [`train`](Self::train) takes no more.
    most_steps: u64,
    /// The inputs of an example that memory is planned for.
    most_inputs: usize,
    pub(super) save_limits: SaveLimits,
    /// What the starting model made of each preference pair.
    pub(crate) references: Arc<References>,
}

/// What else decides how workers start, beside their settings and their layout.
#[derive(Default)]
pub struct StartOptions {
    /// The checkpoint to load, instead of the model's own weights.
    pub resumed: Option<Checkpoint>,
    /// It can cut the loading short.
    pub stop: StopToken,
    /// In bytes a second, for a benchmark that slows the links down.
    pub link_rate: Option<f64>,
}

impl Trainer {
    /// Plans the job, starts a worker on each device, and has each load its own layers.
    pub fn new(model: Model, settings: &Settings) -> Result<Self> {
        settings.check()?;
        model.check()?;
        warn_of_notices(&model);
        let has_pairs = lock(&model.data_needs).has_pairs;
        let model = settings.choose_objective(model, has_pairs)?;
        let mut model = with_needed_rows(model).quantized_for_training(settings.quantize)?;
        add_stop_tokens(&mut model, None);
        let most_inputs = settings.resolved_seq_len(&model);
        let layout = Placer::on_this_host(PlanRequest::new(
            &model,
            settings,
            Lengths::uniform(most_inputs),
        ))?;
        let trainer = Self::start(model, settings, &layout, StartOptions::default())?;
        Ok(Self { most_steps: settings.steps.unwrap_or(u64::MAX), most_inputs, ..trainer })
    }

    /// Starts workers under a layout that has been chosen.
    pub(crate) fn start(
        model: Model,
        settings: &Settings,
        layout: &Layout,
        options: StartOptions,
    ) -> Result<Self> {
        let StartOptions { resumed, stop, link_rate } = options;
        let counters =
            resumed.as_ref().map(|checkpoint| checkpoint.counters.clone()).unwrap_or_default();
        let replicas = layout.plan.replicas.len();
        let wire = settings.wire_dtype(layout.operands);

        let scaler = settings.loss_scaler(layout.operands);
        let tolerated_overflows = settings.loss_scale_hysteresis - 1;
        let mut committer = Committer::new(
            scaler,
            settings.rate_schedule(&model)?,
            settings.clip_norm,
            tolerated_overflows,
        );
        let types_and_layout = format!(
            "{} operands, {} wire, dp {replicas}, {} workers",
            layout.operands.name(),
            wire.name(),
            layout.devices.len()
        );
        committer.restore(&counters, &model, types_and_layout);

        let seed = settings.seed.into();
        let weights = WeightServer { model: model.clone(), seed, resumed };
        let setup = Arc::new(Setup {
            seed,
            buckets: layout.buckets(&model),
            rule: settings.rule(),
            weight_decay: settings.weight_decay,
            first_scale: committer.scale()?,
            first_scales: Arc::new(committer.tensor_scaler.settled().clone()),
            wire,
            divisors: match settings.predivide_factor {
                Some(pre) => Divisors::with_pre(replicas, pre),
                None => Divisors::for_replicas(replicas),
            },
            grad_sync: settings.grad_sync,
            static_graph: settings.static_graph,
            model,
            plan: layout.plan.clone(),
        });
        let mut workers = WorkerGroup::new(layout, settings, stop);
        let optimizer_bytes =
            workers.start(&setup, weights, layout, settings.transport, link_rate)?;
        Ok(Self {
            runner: StepRunner::new(workers, setup, committer, counters.step),
            seed,
            optimizer_bytes,
            operands: layout.operands,
            most_steps: u64::MAX,
            most_inputs: usize::MAX,
            save_limits: SaveLimits::default(),
            references: Arc::default(),
        })
    }

    /// Replaces the loss scaler that the settings chose, between steps.
    pub fn set_scaler(&mut self, scaler: impl LossScaler + 'static) -> Result<()> {
        if self.runner.holds_gradients() {
            return Err(Error::input(
                "the scaler cannot change while gradients are held: call `step` first",
            ));
        }
        self.runner.committer.scaler = Box::new(scaler);
        self.runner.discard_gradients()
    }

    /// Replaces the learning rate that the settings chose. `rate` gets the number of an update,
    /// from 1, in which skipped steps do not count, and may be asked more than once.
    pub fn set_learning_rate(&mut self, rate: impl Fn(u64) -> f64 + Send + 'static) {
        self.runner.committer.rates = Box::new(rate);
    }

    /// Has `hook` see, and maybe rescale, each step's gradients before they are clipped and applied.
    /// It is called once for a step, or never if that is skipped.
    /// With a hook every step takes a barrier.
    pub fn set_gradient_hook(
        &mut self,
        hook: impl FnMut(&mut Gradients) -> Result<()> + Send + 'static,
    ) {
        self.runner.hook = Some(Box::new(hook));
    }

    /// Takes one step on a batch of at most `batch_size` examples, and on all that is held.
    pub fn step(&mut self, batch: &[Example]) -> Result<StepRecord> {
        let totals = self.runner.begin(self.deal(batch)?, None)?;
        self.runner.commit(totals, None)
    }

    /// Adds a batch to the next step, and holds back all traffic between replicas until
    /// [`step`](Self::step) is called, if need be with an empty batch. Every trained token counts
    /// alike, however the batches differ in size.
    pub fn accumulate(&mut self, batch: &[Example]) -> Result<()> {
        self.runner.accumulate(self.deal(batch)?)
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
        let mut commit = |runner: &mut StepRunner, open, early: Option<&StepTotals>| match open {
            Some(totals) => on_step(&runner.commit(totals, early)?),
            None => Ok(()),
        };
        // A step that is held has been counted as begun, and the first batch ends it.
        let done = self.runner.last_begun().0 - u64::from(self.runner.holds_gradients());
        // The step that has begun, and awaits its verdict.
        let mut open: Option<StepTotals> = None;
        self.runner.restart_clock();
        for (_, batch) in (done..self.most_steps).zip(batches) {
            let batch = match batch.and_then(|batch| self.deal(&batch)) {
                Ok(batch) => batch,
                Err(error) => return commit(&mut self.runner, open, None).and(Err(error)),
            };
            let runner = &mut self.runner;
            let guess = open.as_ref().and_then(|open| runner.guess_update(open, &batch));
            if guess.is_none() {
                commit(runner, open.take(), None)?;
            }
            let next = runner.begin(batch, guess)?;
            if let Err(error) = commit(runner, open, Some(&next)) {
                return runner.cancel_early_step().and(Err(error));
            }
            open = Some(next);
        }
        commit(&mut self.runner, open, None)
    }

    /// The mean loss over all trained tokens of `examples`, or over all pairs.
    pub fn evaluate(&mut self, examples: impl IntoIterator<Item = Result<Example>>) -> Result<f64> {
        Ok(self.evaluate_with_rewards(examples)?.0)
    }

    /// The same, with the rewards of preference pairs.
    pub fn evaluate_with_rewards(
        &mut self,
        examples: impl IntoIterator<Item = Result<Example>>,
    ) -> Result<(f64, Option<Rewards>)> {
        let sums = self.sum_losses(examples)?;
        Ok((sums.mean(), sums.mean_rewards()))
    }

    pub(crate) fn sum_losses(
        &mut self,
        examples: impl IntoIterator<Item = Result<Example>>,
    ) -> Result<LossSums> {
        let references = self.references.clone();
        let mut sums = LossSums::default();
        self.evaluate_batches(examples, Some(&references), |_, dealt, totals| {
            sums.loss += totals.loss;
            sums.terms += dealt.terms;
            sums.rewards.extend(totals.rewards());
            Ok(())
        })?;
        match sums.terms {
            0 => Err(Error::input("the examples to evaluate have no trained token")),
            _ => Ok(sums),
        }
    }

    /// Runs preference pairs through the starting model, and keeps their log-probabilities as the
    /// reference. Before the first step, give it every pair that will be trained or evaluated on.
    pub fn compute_references(
        &mut self,
        pairs: impl IntoIterator<Item = Result<Example>>,
    ) -> Result<()> {
        self.compute_references_with(pairs, |_| Ok(()))
    }

    /// The same, where `on_batch` sees all references after each batch.
    pub(crate) fn compute_references_with(
        &mut self,
        pairs: impl IntoIterator<Item = Result<Example>>,
        mut on_batch: impl FnMut(&References) -> Result<()>,
    ) -> Result<()> {
        if self.steps_done() > 0 {
            return Err(Error::input(
                "the reference is the starting model, so it must be computed before the first step",
            ));
        }
        if self.model().objective.as_ref().is_some_and(|objective| !objective.needs_reference()) {
            return Ok(());
        }
        let mut references = Arc::unwrap_or_clone(std::mem::take(&mut self.references));
        let outcome = self.evaluate_batches(pairs, None, |batch, _, totals| {
            for score in totals.pair_scores {
                let PairScore { number, log_probabilities, .. } = score;
                if !log_probabilities.iter().all(|sum| sum.is_finite()) {
                    return Err(Error::diverged(format!(
                        "the starting model gives a pair the log-probabilities {log_probabilities:?}"
                    )));
                }
                references.log_probabilities.insert(batch[number / 2].key(), log_probabilities);
            }
            on_batch(&references)
        });
        self.references = Arc::new(references);
        outcome
    }

    /// Fetches the master values of one tensor, row by row.
    pub fn weight(&mut self, name: &str) -> Result<Vec<f32>> {
        let setup = self.runner.setup.clone();
        let spec = setup.model.spec(setup.model.find(name)?);
        if spec.frozen {
            return setup.model.initial_tensor(name, self.seed);
        }
        self.state().read_whole(&setup.model, Quantity::Master, name)
    }

    /// A hash of the weights that layers read, once every copy on every worker is seen to be equal.
    pub fn weight_hash(&mut self) -> Result<String> {
        self.runner.workers.broadcast(Command::Hash)?;
        let hashes = self
            .runner
            .workers
            .collect(|reply| if let Reply::Hashes(hashes) = reply { Some(hashes) } else { None })?;
        let mut agreed = BTreeMap::new();
        for (parameter, hash) in hashes.into_iter().flatten() {
            if *agreed.entry(parameter).or_insert(hash) != hash {
                let name = self.model().spec(parameter).name();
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
        &self.optimizer_bytes
    }

    /// Writes the weights, or the adapter, to a new folder. A Hugging Face model keeps its config and
    /// tokenizer, and without `dtype` the type of its weights, unless only f32 keeps what it has learnt.
    pub fn export(&mut self, folder: impl AsRef<Path>, dtype: Option<Dtype>) -> Result<()> {
        let setup = self.runner.setup.clone();
        let mut state = self.state();
        setup.model.deliver(folder.as_ref(), dtype, |name, sink| {
            state.read(&setup.model, Quantity::Master, name, sink).map(drop)
        })
    }

    /// Between steps, has the workers go on under `plan`, which must keep their layers.
    pub(crate) fn set_shares(&mut self, plan: Plan) -> Result<()> {
        let runner = &mut self.runner;
        assert!(plan.keeps_layers_of(&runner.setup.plan), "layers move only through a checkpoint");
        runner.setup = runner.setup.with_plan(plan.clone());
        runner.workers.broadcast(Command::SetShares(Arc::new(plan)))
    }

    /// Whether its workers still hold the weights of the last step, and answer.
    pub(crate) fn is_usable(&self) -> bool {
        self.check().is_ok()
    }

    /// Returns the error that has made it unusable, if there was one.
    pub(crate) fn check(&self) -> Result<()> {
        self.runner.workers.check()
    }

    pub(crate) fn model(&self) -> &Model {
        &self.runner.setup.model
    }

    /// Between steps, the number of the last.
    pub(crate) fn steps_done(&self) -> u64 {
        self.runner.last_begun().0
    }

    /// Between steps, where the job stands.
    pub(crate) fn counters(&self) -> Counters {
        self.runner.committer.counters(self.runner.last_begun(), self.model())
    }

    /// The bytes of all master weights and moments.
    pub(crate) fn state_bytes(&self) -> u64 {
        let fragments = self.runner.setup.buckets.iter().flat_map(|bucket| bucket.fragments());
        let numbers: usize = fragments.map(|fragment| fragment.numbers.len()).sum();
        let quantities = if self.has_moments() { Quantity::STATE.len() } else { 1 };
        (numbers * quantities * size_of::<f32>()) as u64
    }

    /// Whether its state is too large for a [snapshot](Self::snapshot).
    pub(crate) fn streams_saves(&self) -> bool {
        self.save_limits.streams(self.state_bytes())
    }

    /// Between steps, the master weights and moments, which are read from the workers as needed.
    pub(crate) fn state(&mut self) -> TrainedState<&mut WorkerGroup> {
        let has_moments = self.has_moments();
        let range_len = self.save_limits.range_len;
        TrainedState { source: &mut self.runner.workers, has_moments, range_len }
    }

    /// Between steps, starts a copy of all master weights and moments. Steps may go on meanwhile.
    /// Any thread may call the result, which waits for the copy or for the trainer's end.
    pub(crate) fn snapshot(
        &mut self,
    ) -> Result<impl FnOnce() -> Result<TrainedState<Snapshot>> + Send + use<>> {
        let TrainedState { source: workers, has_moments, range_len } = self.state();
        let copy = workers.begin_copy(Wanted::State)?;
        Ok(move || Ok(TrainedState { source: Snapshot(copy.wait()?), has_moments, range_len }))
    }

    /// Waits until the snapshot that is under way, if any, has left the workers.
    pub(crate) fn finish_snapshot(&mut self) -> Result<()> {
        self.runner.workers.finish_copies()
    }

    /// Frees its devices for another trainer. One whose worker hangs for `timeout` is given up.
    pub(crate) fn stop(self, timeout: Duration) {
        self.runner.workers.stop(timeout);
    }

    fn has_moments(&self) -> bool {
        self.runner.setup.rule != Rule::Sgd
    }

    /// Runs `examples` forward a batch at a time, and shows `on_batch` what came of each.
    fn evaluate_batches(
        &mut self,
        examples: impl IntoIterator<Item = Result<Example>>,
        references: Option<&References>,
        mut on_batch: impl FnMut(&[Example], &DealtBatch, AttemptTotals) -> Result<()>,
    ) -> Result<()> {
        let options = DealOptions { most_inputs: self.most_inputs, examples_before: 0, references };
        let batches = examples.into_iter().chunks(self.runner.setup.plan.batch_size());
        let mut is_first = true;
        let outcome = batches.into_iter().try_for_each(|batch| {
            let batch = batch.collect::<Result<Vec<_>>>()?;
            let dealt = deal(&batch, &self.runner.setup, options)?;
            let totals = self.runner.evaluate(&dealt, is_first)?;
            is_first &= dealt.trained_tokens == 0;
            on_batch(&batch, &dealt, totals)
        });
        let ended = self.runner.end_evaluation();
        outcome.and(ended)
    }

    fn deal(&self, batch: &[Example]) -> Result<DealtBatch> {
        let options = DealOptions {
            most_inputs: self.most_inputs,
            examples_before: self.runner.held_examples(),
            references: Some(&self.references),
        };
        deal(batch, &self.runner.setup, options)
    }
}
