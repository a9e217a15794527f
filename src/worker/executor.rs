//! Runs a list of F, I, W and B actions. It knows no schedule by name.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Instant;

use super::mailbox::{Attempt, Channel, Parcel};
use super::worker::{Flow, Halt};
use super::{GradSync, StepRequest, Task, Worker};
use crate::autograd::{Batch, Deferred, Parameter, Place, Purpose, Recorded, Traced};
use crate::error::Result;
use crate::gpu::{Download, Dtype, Tensor};
use crate::ids::{Microbatch, Stage};
use crate::kernels::Site;
use crate::schedule::{Action, Work};

/// What running an order leaves for its report.
#[derive(Default)]
pub(super) struct Outcome {
    pub losses: Vec<Download>,
    /// None if no gradient was computed.
    pub used: Option<BTreeSet<Parameter>>,
}

/// What a layer's F leaves for its I.
enum Kept {
    Tape(Recorded),
    /// Only its input, from which I runs it again.
    Input(Option<Tensor>),
}

/// One attempt at an order.
struct Run<'a> {
    order: &'a StepRequest,
    attempt: Attempt,
    /// Parcels between two stages of this worker, which never leave the device.
    local: HashMap<Parcel, Tensor>,
    forwarded: HashMap<(Stage, Microbatch), (Batch, Vec<Kept>)>,
    deferred: HashMap<(Stage, Microbatch), Vec<(usize, Deferred)>>,
    outcome: Outcome,
}

impl Run<'_> {
    fn parcel(&self, channel: Channel, stage: usize, microbatch: Microbatch) -> Parcel {
        Parcel { serial: self.order.serial, channel, stage: Stage(stage), microbatch }
    }
}

impl Worker {
    pub(super) fn execute(&mut self, order: &StepRequest) -> Flow<Outcome> {
        let device = self.setup.plan.place_of(self.rank).1;
        let wanted = |action: &&Action| {
            action.microbatch.0 < order.microbatches.len()
                && (action.work == Work::Forward || order.task != Task::Evaluate)
        };
        let actions: Vec<_> =
            self.pipeline().schedule.actions(device).iter().filter(wanted).copied().collect();
        self.prepare_sync(order, &actions);
        // Now, while no activation is held, so that all buffers of a smaller size are freed.
        let tokens = order.microbatches.iter().map(|microbatch| microbatch.ids().len());
        self.kernels.reserve_tokens(tokens.max().unwrap_or(0));

        let (mut attempt, mut asked) = (Attempt::First, HashSet::new());
        loop {
            let (local, forwarded, deferred) = Default::default();
            let mut run =
                Run { order, attempt, local, forwarded, deferred, outcome: Outcome::default() };
            // Asking for everything now lets transfers overlap the work before them.
            for (from, parcel) in actions.iter().filter_map(|&action| self.source(&run, action)) {
                if from != self.rank && asked.insert(parcel) {
                    self.mailbox.expect(from, parcel);
                }
            }
            match actions.iter().try_for_each(|&action| self.act(&mut run, action, &mut asked)) {
                Err(Halt::Redo) => attempt = Attempt::Redo,
                other => return other.map(|()| run.outcome),
            }
        }
    }

    fn act(&mut self, run: &mut Run, action: Action, asked: &mut HashSet<Parcel>) -> Flow {
        if action.work != Work::Forward {
            self.wait_for_verdict()?;
        }
        let input =
            self.source(run, action).map(|source| self.collect(run, source, asked)).transpose()?;
        let start = match action.work {
            Work::Forward => self.forward(run, action, input)?,
            Work::Input | Work::Backward => self.backward(run, action, input)?,
            Work::Weight => self.weight_gradients(run, action)?,
        };
        self.timeline.submit(&mut self.kernels.stream, action.to_string(), start);
        Ok(())
    }

    /// F. Returns when it began, which is after its first weights came.
    fn forward(
        &mut self,
        run: &mut Run,
        action: Action,
        mut rows: Option<Tensor>,
    ) -> Flow<Instant> {
        let (setup, Action { stage, microbatch, .. }) = (self.setup.clone(), action);
        let trains = run.order.task != Task::Evaluate;
        let recompute = self.pipeline().stages[stage.0].recompute;
        let purpose = if trains { Purpose::Train } else { Purpose::Evaluate };
        let place = Place { step: run.order.step, replica: self.replica, microbatch };
        let mut batch =
            Batch::upload(&mut self.kernels, &run.order.microbatches[microbatch.0], purpose, place);

        let (mut kept, mut start) = (Vec::new(), None);
        for layer in self.layers(stage) {
            let held = &setup.model.layers[layer];
            let ready = |worker: &Self| worker.sync.has_weights(&setup.buckets, &held.parameters);
            self.wait_for(ready, || format!("the new weights of {}", held.name))?;
            start.get_or_insert_with(Instant::now);
            self.heartbeat.beat(format!("running {action} in {}", held.name));
            let traced = self.trace(layer, &mut batch, rows.clone())?;
            self.download_losses(run, &traced.losses);
            kept.push(if recompute { Kept::Input(rows) } else { Kept::Tape(traced.recorded) });
            rows = traced.output;
        }
        if trains {
            run.forwarded.insert((stage, microbatch), (batch, kept));
        }
        if let Some(rows) = rows {
            self.pass_on(run, run.parcel(Channel::Activations, stage.0 + 1, microbatch), rows);
        }
        Ok(start.expect("a stage has a layer"))
    }

    /// I, or B, which runs each layer's W straight after its I.
    fn backward(
        &mut self,
        run: &mut Run,
        action: Action,
        mut gradient: Option<Tensor>,
    ) -> Flow<Instant> {
        let (start, setup, Action { stage, microbatch, work }) =
            (Instant::now(), self.setup.clone(), action);
        let Task::Train { tokens, .. } = run.order.task else {
            unreachable!("evaluations only go forward")
        };
        let seed = (f64::from(self.loss_scale) / tokens as f64) as f32;
        let (mut batch, kept) =
            run.forwarded.remove(&(stage, microbatch)).expect("F comes before I");

        for (layer, kept) in self.layers(stage).zip(kept).rev() {
            let held = &setup.model.layers[layer];
            self.heartbeat.beat(format!("running {action} in {}", held.name));
            let recorded = match kept {
                Kept::Tape(recorded) => recorded,
                Kept::Input(input) => self.trace(layer, &mut batch, input)?.recorded,
            };
            self.kernels.sites.begin_pass(Site::Backward, layer);
            let mut deferred;
            (gradient, deferred) = recorded.input_gradient(
                &mut self.kernels,
                &self.weights,
                &batch.tokens,
                seed,
                gradient,
            );
            self.kernels.sites.end_pass();
            self.download_losses(run, &deferred.take_losses());
            run.outcome.used.get_or_insert_default().extend(deferred.used());
            for &parameter in held.parameters.iter().filter(|&&parameter| !deferred.owes(parameter))
            {
                self.sync.finality.settle(parameter, (layer, microbatch));
            }
            match work {
                Work::Backward => self.run_deferred(layer, microbatch, deferred),
                _ => run.deferred.entry((stage, microbatch)).or_default().push((layer, deferred)),
            }
            self.attend()?;
        }
        if let Some(rows) = gradient {
            self.pass_on(run, run.parcel(Channel::Gradients, stage.0 - 1, microbatch), rows);
        }
        Ok(start)
    }

    /// W.
    fn weight_gradients(&mut self, run: &mut Run, action: Action) -> Flow<Instant> {
        let (start, Action { stage, microbatch, .. }) = (Instant::now(), action);
        for (layer, deferred) in
            run.deferred.remove(&(stage, microbatch)).expect("I comes before W")
        {
            self.heartbeat
                .beat(format!("running {action} in {}", self.setup.model.layers[layer].name));
            self.run_deferred(layer, microbatch, deferred);
            self.attend()?;
        }
        Ok(start)
    }

    fn trace(&mut self, layer: usize, batch: &mut Batch, input: Option<Tensor>) -> Result<Traced> {
        self.kernels.sites.begin_pass(Site::Forward, layer);
        let traced =
            self.setup.model.forward(layer, &mut self.kernels, &self.weights, batch, input);
        self.kernels.sites.end_pass();
        traced
    }

    fn download_losses(&mut self, run: &mut Run, losses: &[Tensor]) {
        if !losses.is_empty() {
            run.outcome.losses.push(self.kernels.stream.download(losses));
        }
    }

    fn run_deferred(&mut self, layer: usize, microbatch: Microbatch, deferred: Deferred) {
        deferred.run(&mut self.kernels);
        for &parameter in &self.setup.model.layers[layer].parameters {
            self.sync.finality.settle(parameter, (layer, microbatch));
        }
    }

    /// Notes which passes each gradient waits for, and whether its reduction may overlap them.
    fn prepare_sync(&mut self, order: &StepRequest, actions: &[Action]) {
        for action in
            actions.iter().filter(|action| matches!(action.work, Work::Input | Work::Backward))
        {
            for layer in self.layers(action.stage) {
                for &parameter in &self.setup.model.layers[layer].parameters {
                    self.sync.finality.expect(parameter, (layer, action.microbatch));
                }
            }
        }
        // Without actions there is nothing to overlap, and the gradients may be the last step's.
        self.sync.released = !actions.is_empty()
            && match self.setup.grad_sync {
                GradSync::Overlap => true,
                GradSync::FirstStage => self.pipeline().rank_of(Stage(0)) == self.rank,
                GradSync::After => false,
            };
        if matches!(order.task, Task::Train { reduce: Some(_), .. }) {
            self.queue_reductions();
        }
    }

    /// The parcel that an action needs, and the rank that makes it.
    fn source(
        &self,
        run: &Run,
        Action { stage, work, microbatch }: Action,
    ) -> Option<(usize, Parcel)> {
        let (channel, from) = match work {
            Work::Forward => (Channel::Activations, stage.0.checked_sub(1)?),
            Work::Input | Work::Backward => (Channel::Gradients, stage.0 + 1),
            Work::Weight => return None,
        };
        let exists = from < self.pipeline().stages.len();
        exists.then(|| {
            (self.pipeline().rank_of(Stage(from)), run.parcel(channel, stage.0, microbatch))
        })
    }

    fn pass_on(&mut self, run: &mut Run, parcel: Parcel, rows: Tensor) {
        match self.pipeline().rank_of(parcel.stage) {
            to if to == self.rank => _ = run.local.insert(parcel, rows),
            to => {
                let rows = self.kernels.stream.download(&[rows]);
                self.mailbox.send(to, parcel, run.attempt, rows, self.timeline.spans.clone());
            }
        }
    }

    fn collect(
        &mut self,
        run: &mut Run,
        (from, parcel): (usize, Parcel),
        asked: &mut HashSet<Parcel>,
    ) -> Flow<Tensor> {
        if from == self.rank {
            return Ok(run.local.remove(&parcel).expect("a schedule is valid"));
        }
        let what = || {
            format!(
                "the {:?} of microbatch {} from worker {from}",
                parcel.channel, parcel.microbatch
            )
        };
        loop {
            // A parcel of a later attempt stays where it is until the verdict comes here too.
            let attempt = run.attempt;
            let usable = |worker: &Self| {
                worker.arrived.get(&parcel).is_some_and(|(made, _)| *made <= attempt)
            };
            self.wait_for(usable, what)?;
            let (made, bytes) = self.arrived.remove(&parcel).expect("it has arrived");
            if made < attempt {
                self.mailbox.expect(from, parcel);
                continue;
            }
            asked.remove(&parcel);
            let tokens = run.order.microbatches[parcel.microbatch.0].ids().len();
            let rows = self.kernels.per_token(Dtype::F32, tokens, self.setup.model.width.stored());
            self.receive(std::slice::from_ref(&rows), &bytes)?;
            return Ok(rows);
        }
    }
}
