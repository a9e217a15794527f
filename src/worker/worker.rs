//! A worker's state, and its training step.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use motley_transport::{Divisors, Link};
use serde::{Deserialize, Serialize};

use super::mailbox::{Attempt, Event, Parcel};
use super::sync::Sync;
use super::timeline::Timeline;
use super::weight_server::Supplied;
use super::{
    Command, GradSync, Heartbeat, Mailbox, Reply, StepRequest, Task, Verdict, WeightCache,
};
use crate::autograd::{Parameter, Weights};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::ids::{Replica, Stage};
use crate::kernels::{Kernels, Scales};
use crate::model::Model;
use crate::optim::{Bucket, Rule, Shards, Update};
use crate::schedule::{Plan, ReplicaPlan};

/// What all workers of a job agree on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    #[serde(with = "crate::model::blueprint")]
    pub model: Model,
    pub plan: Plan,
    pub buckets: Vec<Bucket>,
    pub rule: Rule,
    pub weight_decay: f64,
    pub first_scale: f32,
    /// Those of f16 tensors.
    pub first_scales: Arc<Scales>,
    pub wire: Dtype,
    #[serde(with = "DivisorsOnWire")]
    pub divisors: Divisors,
    pub grad_sync: GradSync,
    pub static_graph: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Divisors")]
struct DivisorsOnWire {
    pre: f32,
    post: f32,
}

/// Why a worker leaves what it is doing.
pub(super) enum Halt {
    /// The verdict was not the guess, so the forward passes since then are stale.
    Redo,
    Stop,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) type Flow<T = ()> = Result<T, Halt>;

pub struct Worker {
    pub(super) setup: Arc<Setup>,
    pub(super) rank: usize,
    pub(super) replica: Replica,
    pub(super) kernels: Kernels,
    pub(super) mailbox: Mailbox,
    pub(super) heartbeat: Heartbeat,
    pub(super) timeline: Timeline,
    pub(super) weights: Weights,
    pub(super) shards: Shards,
    pub(super) sync: Sync,
    pub(super) loss_scale: f32,
    /// The update that the working weights hold ahead of its verdict.
    pub(super) guess: Option<Update>,
    pub(super) arrived: HashMap<Parcel, (Attempt, Bytes)>,
    pub(super) supplied: HashMap<Parameter, Supplied>,
    /// In a static graph, the parameters that every pass must use.
    pub(super) graph: Option<BTreeSet<Parameter>>,
    commands: VecDeque<Command>,
}

impl Worker {
    /// A worker's whole life. However it ends, but for being stopped, the coordinator hears why.
    /// It has a `cache` if the coordinator is on another host.
    pub fn run(
        setup: Arc<Setup>,
        kernels: Kernels,
        mailbox: Mailbox,
        heartbeat: Heartbeat,
        cache: Option<Arc<WeightCache>>,
    ) {
        let (replies, gpu, rank) =
            (mailbox.replies.clone(), kernels.stream.gpu().clone(), mailbox.mesh.rank());
        let mut worker = Self {
            rank,
            replica: setup.plan.place_of(rank).0,
            timeline: Timeline::new(mailbox.runtime.clone()),
            weights: Weights::new(),
            shards: Shards::new(setup.rule, !setup.plan.barrier),
            sync: Sync::default(),
            loss_scale: setup.first_scale,
            guess: None,
            arrived: HashMap::new(),
            supplied: HashMap::new(),
            graph: None,
            commands: VecDeque::new(),
            setup,
            kernels,
            mailbox,
            heartbeat,
        };
        let error = match catch_unwind(AssertUnwindSafe(|| {
            worker.load(cache).and_then(|()| worker.serve())
        })) {
            Ok(Err(Halt::Failed(error))) => error,
            Ok(Err(Halt::Redo)) => unreachable!("only forward passes run on a guess"),
            Ok(Ok(()) | Err(Halt::Stop)) => return,
            // wgpu panics on some faults of a device, which has then said what they were.
            Err(_) => {
                gpu.check().err().unwrap_or_else(|| Error::other(format!("worker {rank} panicked")))
            }
        };
        replies.send(Reply::Failed(error));
    }

    pub(super) fn pipeline(&self) -> &ReplicaPlan {
        &self.setup.plan.replicas[self.replica.0]
    }

    pub(super) fn layers(&self, stage: Stage) -> Range<usize> {
        self.pipeline().stages[stage.0].layers.clone()
    }

    pub(super) fn coordinator(&self) -> Link {
        self.mailbox.mesh.link(self.setup.plan.devices.len())
    }

    fn serve(&mut self) -> Flow {
        loop {
            self.wait_for(|worker| !worker.commands.is_empty(), || "a command".into())?;
            match self.commands.pop_front().expect("a command") {
                Command::Run(order) => self.step(&order)?,
                Command::Conclude(verdict) => _ = self.conclude(&verdict),
                Command::SetScales(scales) => self.set_scales(scales),
                Command::Rescale(parameter, numbers, factor) => {
                    self.rescale(parameter, &numbers, factor)
                }
                Command::Measure(unscale) => self.report(Default::default(), Some(unscale))?,
                Command::Copy(serial, wanted) => self.send_copy(serial, wanted),
                Command::Hash => self.send_hashes()?,
            }
        }
    }

    /// This worker's part of a step, up to its report. The verdict comes as the next command.
    fn step(&mut self, order: &StepRequest) -> Flow {
        if let Some(guess) = &order.guess {
            self.start_early(guess);
        }
        self.kernels.sites.measures = order.measures;
        let outcome = self.execute(order)?;
        self.wait_for_verdict()
            .or_else(|halt| if matches!(halt, Halt::Redo) { Ok(()) } else { Err(halt) })?;
        if order.measures {
            self.shards.measure(&mut self.kernels);
        }

        let Task::Train { reduce: Some(factor), .. } = order.task else {
            return self.report(outcome, None);
        };
        self.sync.released = true;
        self.wait_for(|worker| worker.sync.is_reduced(), || "the other workers' gradients".into())?;
        self.report(outcome, Some(factor / self.loss_scale))
    }

    /// Puts the guessed update into the working weights, and into nothing that lasts.
    fn start_early(&mut self, guess: &Update) {
        let start = Instant::now();
        self.shards.preview(&mut self.kernels, guess);
        self.timeline.submit(&mut self.kernels.stream, "provisional update".into(), start);
        self.gather_weights();
        self.guess = Some(guess.clone());
    }

    /// Applies a verdict. Returns whether it undid a guess.
    fn conclude(&mut self, verdict: &Verdict) -> bool {
        let (start, guess) = (Instant::now(), self.guess.take());
        let wrong = guess.is_some() && (guess != verdict.update || verdict.scales.is_some());
        if wrong {
            // Whatever overflowed on the wrong weights means nothing.
            drop(self.kernels.stream.take_flags());
        }
        let rescaled = verdict.scales.clone().is_some_and(|scales| self.adopt_scales(scales));
        // Without an update, this keeps up the flag of a weight that has overflowed.
        if wrong || rescaled || verdict.update.is_none() {
            self.shards.restore(&mut self.kernels);
        }
        if let Some(update) = &verdict.update {
            self.shards.commit(&mut self.kernels, update);
        }
        for gradient in self.weights.values().filter_map(|weight| weight.gradient.as_ref()) {
            self.kernels.stream.clear(gradient);
        }
        self.timeline.submit(&mut self.kernels.stream, "update".into(), start);
        if wrong || rescaled || (guess.is_none() && verdict.update.is_some()) {
            self.gather_weights();
        }
        self.loss_scale = verdict.next_scale;
        wrong
    }

    /// No gradient is written while the last step's may still be needed.
    pub(super) fn wait_for_verdict(&mut self) -> Flow {
        self.wait_for(|worker| worker.guess.is_none(), || "the last step's verdict".into())
    }

    /// Deals with whatever has come in, without waiting.
    pub(super) fn attend(&mut self) -> Flow {
        while let Some(event) = self.mailbox.try_next() {
            self.handle(event)?;
        }
        // Ahead of a verdict, it is the only command that can come next.
        if self.guess.is_some()
            && let Some(Command::Conclude(verdict)) = self.commands.pop_front()
            && self.conclude(&verdict)
        {
            return Err(Halt::Redo);
        }
        self.advance_sync();
        Ok(self.kernels.stream.gpu().check()?)
    }

    /// The only place where a worker waits for anyone else. The coordinator holds the deadline.
    pub(super) fn wait_for(
        &mut self,
        done: impl Fn(&Self) -> bool,
        what: impl Fn() -> String,
    ) -> Flow {
        self.attend()?;
        while !done(self) {
            self.kernels.stream.flush();
            self.heartbeat.beat(format!("waiting for {}", what()));
            self.handle(self.mailbox.next())?;
            self.attend()?;
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Flow {
        match event {
            Event::Command(command) => self.commands.push_back(command),
            Event::Arrived(parcel, attempt, rows) => {
                _ = self.arrived.insert(parcel, (attempt, rows))
            }
            Event::Reduced { bucket, others } => self.finish_reduction(bucket, &others)?,
            Event::Gathered { bucket, round, shards } => {
                self.finish_gather(bucket, round, &shards)?
            }
            Event::Supplied(parameter, supplied) => _ = self.supplied.insert(parameter, supplied),
            Event::Stop => return Err(Halt::Stop),
        }
        Ok(())
    }
}
