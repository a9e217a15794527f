//! Runs one worker's row of a schedule. It knows no schedule by name, only the four kinds of action:
//!
//! - F, the forward pass of a microbatch through a stage.
//! - I, the part of the backward pass that gives the gradient of the stage's input.
//! - W, the rest of the backward pass, which gives the gradients of the stage's weights.
//! - B, which is I and W together.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use super::activations::upload_rows;
use super::channel::Channel;
use super::event_loop::{EventLoop, Halt};
use super::layer_fetcher::{LayerFetcher, room_bytes};
use super::pair_scores::{PendingScores, example_weights};
use super::protocol::{BalancePass, PairScore, StepRequest, Task};
use super::reporter::ActionResults;
use super::setup::Assignment;
use super::transfer::{Attempt, TransferId};
use crate::autograd::{Balance, Batch, Deferred, PassInfo, Purpose, Recorded, Traced, Weights};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD, Residence, Tensor};
use crate::ids::{Microbatch, Stage};
use crate::kernels::{ExpertTally, Kernels, Site};
use crate::model::Model;
use crate::schedule::{Action, Work};

/// Runs this worker's actions for `request`. If they started on a guessed update that turns out to be
/// wrong, they start again.
pub(super) fn run_schedule(
    parts: &mut EventLoop,
    request: &StepRequest,
) -> Result<ActionResults, Halt> {
    let assignment = parts.context.assignment.clone();
    let is_requested = |action: &Action| {
        action.microbatch.0 < request.microbatches.len()
            && (action.work == Work::Forward || request.task != Task::Evaluate)
    };
    let actions: Vec<_> = assignment.actions().iter().copied().filter(is_requested).collect();
    parts.gradient_sync.begin_step(&assignment, request.task, &actions);
    // Buffers grow now, while no activation is held, so that all the smaller ones can be freed.
    let tokens = request.microbatches.iter().map(|microbatch| microbatch.ids().len());
    parts.context.kernels.reserve_tokens(tokens.max().unwrap_or(0));

    match Executor::new(parts, &assignment, request, Attempt::First).run(&actions) {
        Err(Halt::WrongGuess) => {
            Executor::new(parts, &assignment, request, Attempt::Redo).run(&actions)
        }
        outcome => outcome,
    }
}

/// The state of one attempt at a step request.
struct Executor<'a> {
    parts: &'a mut EventLoop,
    assignment: &'a Assignment,
    request: &'a StepRequest,
    attempt: Attempt,
    /// The bytes of the largest layer that this worker fetches.
    fetch_room_bytes: usize,
    /// The tensors between two stages of this same worker, which never leave the device.
    local_transfers: HashMap<TransferId, Tensor>,
    /// What each F has left for its I or B.
    saved: HashMap<(Stage, Microbatch), SavedStage>,
    /// What each I has left for its W.
    deferred: HashMap<(Stage, Microbatch), Vec<DeferredLayer>>,
    /// The pairs that the last stage's F has begun to score.
    scoring: BTreeMap<(Stage, Microbatch), PendingScores>,
    results: ActionResults,
}

struct SavedStage {
    batch: Batch,
    layers: Vec<SavedLayer>,
}

enum SavedLayer {
    Tape(Recorded),
    /// With recomputation, only the layer's input is kept, and the backward pass runs the layer
    /// again. The model's first layer has no input.
    Input(Option<Tensor>),
    /// The same, in the host's memory.
    OffloadedInput(Tensor),
}

struct DeferredLayer {
    layer: usize,
    weight_gradients: Deferred,
}

/// The tensor that an action needs from a neighbouring stage.
#[derive(Clone, Copy)]
struct ActionInput {
    /// The rank that holds that stage.
    from: usize,
    id: TransferId,
}

impl<'a> Executor<'a> {
    fn new(
        parts: &'a mut EventLoop,
        assignment: &'a Assignment,
        request: &'a StepRequest,
        attempt: Attempt,
    ) -> Self {
        let fetched = assignment.fetched_layers();
        Self {
            fetch_room_bytes: room_bytes(
                &assignment.setup.model,
                fetched,
                parts.parameters.weights(),
            ),
            parts,
            assignment,
            request,
            attempt,
            local_transfers: HashMap::new(),
            saved: HashMap::new(),
            deferred: HashMap::new(),
            scoring: BTreeMap::new(),
            results: ActionResults::default(),
        }
    }

    fn run(mut self, actions: &[Action]) -> Result<ActionResults, Halt> {
        // Expecting all inputs now lets their transfers overlap the work before them.
        for &action in actions {
            if let Some(ActionInput { from, id }) = self.input_of(action)
                && from != self.assignment.rank
            {
                self.parts.activations.expect(&self.parts.context, from, id);
            }
        }
        for &action in actions {
            self.run_action(action)?;
        }
        // In an evaluation, no I has waited for them.
        while let Some((_, pending)) = self.scoring.pop_first() {
            self.wait_for_scores(&pending)?;
        }
        Ok(self.results)
    }

    fn run_action(&mut self, action: Action) -> Result<(), Halt> {
        if action.work != Work::Forward {
            // The previous step's verdict still needs the gradients that this would add to.
            self.parts.wait_for_verdict()?;
        }
        let input = self.input_of(action).map(|input| self.receive(input)).transpose()?;
        self.weigh_pairs(action)?;
        let mut start = Instant::now();
        match action.work {
            Work::Forward => start = self.forward(action, input)?,
            Work::Input | Work::Backward => self.backward(action, input)?,
            Work::Weight => self.weight_gradients(action)?,
        }
        self.parts.context.submit(action.to_string(), start);
        Ok(())
    }

    /// Runs an F. Returns when its work began, which is after the wait for its first layer's weights.
    fn forward(&mut self, action: Action, mut rows: Option<Tensor>) -> Result<Instant, Halt> {
        let Action { stage, microbatch, .. } = action;
        let trains = self.request.task != Task::Evaluate;
        let model = &self.assignment.setup.model;
        let plan = &self.assignment.pipeline().stages[stage.0];
        let purpose = if trains { Purpose::Train } else { Purpose::Evaluate };
        let pass =
            PassInfo { step: self.request.step, replica: self.assignment.replica, microbatch };
        let packed = &self.request.microbatches[microbatch.0];
        let mut batch = Batch::upload(&mut self.parts.context.kernels, packed, purpose, pass);
        batch.piece_tokens = model.piece_tokens.filter(|_| plan.in_pieces);
        batch.balance = self.balance();
        batch.seed = self.assignment.setup.seed;

        let mut fetcher = LayerFetcher::new(
            model,
            self.fetch_room_bytes,
            plan.fetched_layers(model.layers.len()),
        );
        let mut layers = Vec::new();
        let mut start = None;
        for layer in self.assignment.layers(stage) {
            self.wait_for_weights(layer)?;
            start.get_or_insert_with(Instant::now);
            if matches!(batch.balance, Some(Balance::Count(_))) && !model.layers[layer].has_output {
                rows = None;
                break;
            }
            self.beat(action, layer);
            let kernels = &mut self.parts.context.kernels;
            let weights = fetcher.weights_for(layer, kernels, self.parts.parameters.weights());
            let traced = forward_layer(model, layer, kernels, &weights, &mut batch, rows.clone())?;
            if trains {
                layers.push(match rows {
                    _ if !plan.recompute => SavedLayer::Tape(traced.recorded),
                    Some(rows) if plan.offload.inputs => {
                        SavedLayer::OffloadedInput(kernels.move_rows(&rows, Residence::Host))
                    }
                    rows => SavedLayer::Input(rows),
                });
            }
            self.download_losses(&traced.losses);
            for stats in traced.pair_stats {
                let packed = batch.tokens.packed.clone();
                let pending = PendingScores::start(&mut self.parts.context, packed, stats);
                self.scoring.insert((stage, microbatch), pending);
            }
            rows = traced.output;
        }
        if let Some(Balance::Count(tally)) = &batch.balance {
            self.results.expert_tallies.push(tally.download(&mut self.parts.context.kernels));
        }
        if trains {
            self.saved.insert((stage, microbatch), SavedStage { batch, layers });
        }
        if let Some(rows) = rows {
            self.send(self.transfer_id(Channel::Activations, Stage(stage.0 + 1), microbatch), rows);
        }
        Ok(start.expect("a stage has a layer"))
    }

    /// What the routers of one F need for the balance loss.
    fn balance(&mut self) -> Option<Balance> {
        let experts = self.assignment.setup.model.balance_loss?.router.experts;
        let kernels = &mut self.parts.context.kernels;
        Some(match self.request.balance.as_ref()? {
            BalancePass::Count => Balance::Count(ExpertTally::new(kernels, experts)),
            BalancePass::Slopes(slopes) => {
                let mut row = slopes.to_vec();
                row.resize(experts.next_multiple_of(QUAD), 0.0);
                Balance::Slopes(kernels.stream.tensor_from(Dtype::F32, row.len(), &row))
            }
        })
    }

    /// If `action` is the backward pass of pairs through the head, waits for their scores, and
    /// gives each completion its weight.
    fn weigh_pairs(&mut self, action: Action) -> Result<(), Halt> {
        let key = (action.stage, action.microbatch);
        let Some(pending) = self.scoring.remove(&key) else { return Ok(()) };
        let weights = example_weights(self.wait_for_scores(&pending)?);
        let tokens = &mut self.saved.get_mut(&key).expect("F comes before I").batch.tokens;
        *tokens = self.parts.context.kernels.weigh_examples(tokens, &weights);
        Ok(())
    }

    /// Also keeps them for the report.
    fn wait_for_scores<'p>(&mut self, pending: &'p PendingScores) -> Result<&'p [PairScore], Halt> {
        self.parts.wait_until(|_| pending.get().is_some(), || "the scores of its pairs".into())?;
        let scores = pending.get().expect("the scores have arrived");
        self.results.pair_scores.extend(scores);
        Ok(scores)
    }

    /// Runs an I, or a B, which computes each layer's weight gradients straight after its input's.
    fn backward(&mut self, action: Action, mut gradient: Option<Tensor>) -> Result<(), Halt> {
        let Action { stage, microbatch, work } = action;
        let Task::Train { divisor, .. } = self.request.task else {
            unreachable!("evaluations only go forward")
        };
        let loss_gradient = (f64::from(self.parts.parameters.loss_scale()) / divisor as f64) as f32;
        let SavedStage { mut batch, layers } =
            self.saved.remove(&(stage, microbatch)).expect("F comes before I");
        batch.is_recomputed = true;
        let model = &self.assignment.setup.model;
        let plan = &self.assignment.pipeline().stages[stage.0];

        let mut fetcher = LayerFetcher::new(
            model,
            self.fetch_room_bytes,
            plan.fetched_layers(model.layers.len()).rev(),
        );
        for (layer, saved) in self.assignment.layers(stage).zip(layers).rev() {
            self.beat(action, layer);
            let kernels = &mut self.parts.context.kernels;
            let weights = fetcher.weights_for(layer, kernels, self.parts.parameters.weights());
            let recorded = match saved {
                SavedLayer::Tape(recorded) => recorded,
                SavedLayer::Input(input) => {
                    forward_layer(model, layer, kernels, &weights, &mut batch, input)?.recorded
                }
                SavedLayer::OffloadedInput(input) => {
                    let input = Some(kernels.move_rows(&input, Residence::Device));
                    forward_layer(model, layer, kernels, &weights, &mut batch, input)?.recorded
                }
            };
            kernels.sites.begin_pass(Site::Backward, layer);
            let (input_gradient, mut deferred) =
                recorded.input_gradient(kernels, &weights, &batch.tokens, loss_gradient, gradient);
            kernels.sites.end_pass();
            gradient = input_gradient;

            self.download_losses(&deferred.take_losses());
            self.results.used.get_or_insert_default().extend(deferred.used());
            for &parameter in &model.layers[layer].parameters {
                if !deferred.owes(parameter) {
                    self.parts.gradient_sync.note_pass_done(parameter, layer, microbatch);
                }
            }
            let deferred = DeferredLayer { layer, weight_gradients: deferred };
            if work == Work::Backward {
                self.run_deferred(deferred, microbatch);
            } else {
                self.deferred.entry((stage, microbatch)).or_default().push(deferred);
            }
            self.parts.poll()?;
        }
        if let Some(rows) = gradient {
            self.send(self.transfer_id(Channel::Gradients, Stage(stage.0 - 1), microbatch), rows);
        }
        Ok(())
    }

    /// Runs a W.
    fn weight_gradients(&mut self, action: Action) -> Result<(), Halt> {
        let Action { stage, microbatch, .. } = action;
        for deferred in self.deferred.remove(&(stage, microbatch)).expect("I comes before W") {
            self.beat(action, deferred.layer);
            self.run_deferred(deferred, microbatch);
            self.parts.poll()?;
        }
        Ok(())
    }

    fn run_deferred(&mut self, deferred: DeferredLayer, microbatch: Microbatch) {
        let DeferredLayer { layer, weight_gradients } = deferred;
        weight_gradients.run(&mut self.parts.context.kernels);
        for &parameter in &self.assignment.setup.model.layers[layer].parameters {
            self.parts.gradient_sync.note_pass_done(parameter, layer, microbatch);
        }
    }

    fn download_losses(&mut self, losses: &[Tensor]) {
        if !losses.is_empty() {
            self.results.losses.push(self.parts.context.kernels.stream.download(losses));
        }
    }

    /// Waits for the parts of a layer's weights that other replicas have updated.
    fn wait_for_weights(&mut self, layer: usize) -> Result<(), Halt> {
        let setup = &self.assignment.setup;
        let layer = &setup.model.layers[layer];
        self.parts.wait_until(
            |parts| parts.weight_sync.is_current(&setup.buckets, &layer.parameters),
            || format!("the new weights of {}", layer.name),
        )
    }

    fn beat(&self, action: Action, layer: usize) {
        let name = &self.assignment.setup.model.layers[layer].name;
        self.parts.context.heartbeat.beat(format!("running {action} in {name}"));
    }

    fn transfer_id(&self, channel: Channel, stage: Stage, microbatch: Microbatch) -> TransferId {
        TransferId { serial: self.request.serial, channel, stage, microbatch }
    }

    /// Returns `None` for a W, for an F of the first stage, and for an I or B of the last stage.
    fn input_of(&self, action: Action) -> Option<ActionInput> {
        let Action { stage, work, microbatch } = action;
        let (channel, neighbour) = match work {
            Work::Forward => (Channel::Activations, stage.0.checked_sub(1)?),
            Work::Input | Work::Backward => (Channel::Gradients, stage.0 + 1),
            Work::Weight => return None,
        };
        let pipeline = self.assignment.pipeline();
        (neighbour < pipeline.stages.len()).then(|| ActionInput {
            from: pipeline.rank_of(Stage(neighbour)),
            id: self.transfer_id(channel, stage, microbatch),
        })
    }

    fn send(&mut self, id: TransferId, rows: Tensor) {
        let to = self.assignment.pipeline().rank_of(id.stage);
        if to == self.assignment.rank {
            self.local_transfers.insert(id, rows);
        } else {
            self.parts.activations.send(&mut self.parts.context, to, id, self.attempt, rows);
        }
    }

    /// Waits for the input of an action, and returns it on the device.
    fn receive(&mut self, input: ActionInput) -> Result<Tensor, Halt> {
        let ActionInput { from, id } = input;
        if from == self.assignment.rank {
            return Ok(self.local_transfers.remove(&id).expect("the schedule is valid"));
        }
        let attempt = self.attempt;
        let bytes = loop {
            self.parts.wait_until(
                |parts| parts.activations.has_arrived(id, attempt),
                || {
                    format!(
                        "the {:?} of microbatch {} from worker {from}",
                        id.channel, id.microbatch
                    )
                },
            )?;
            match self.parts.activations.take(id, attempt) {
                Some(bytes) => break bytes,
                None => self.parts.activations.expect(&self.parts.context, from, id),
            }
        };
        let tokens = self.request.microbatches[id.microbatch.0].ids().len();
        Ok(upload_rows(&mut self.parts.context, from, tokens, &bytes)?)
    }
}

fn forward_layer(
    model: &Model,
    layer: usize,
    kernels: &mut Kernels,
    weights: &Weights,
    batch: &mut Batch,
    input: Option<Tensor>,
) -> Result<Traced> {
    kernels.sites.begin_pass(Site::Forward, layer);
    let traced = model.forward(layer, kernels, weights, batch, input);
    kernels.sites.end_pass();
    traced
}
