//! Where a worker waits, and where whatever arrives is handed to the part that it is for.
//!
//! A worker polls its mailbox between layers and during every wait. That is how reductions overlap
//! the backward work, and how a verdict takes effect in the middle of the next step.

use std::collections::VecDeque;
use std::sync::Arc;

use super::activations::ActivationExchange;
use super::context::WorkerContext;
use super::gradient_sync::GradientSync;
use super::mailbox::{Incoming, Mailbox};
use super::parameter_store::ParameterStore;
use super::protocol::{Command, Verdict};
use super::weight_cache::WeightCache;
use super::weight_loader::WeightLoader;
use super::weight_sync::WeightSync;
use crate::error::Error;

/// Why a worker leaves what it is doing.
pub(super) enum Halt {
    /// The verdict differs from the guessed update, so the forward passes since the guess are stale.
    WrongGuess,
    /// The coordinator has told the worker to end.
    Stop,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A worker's mailbox, with all the parts that an arrival can change.
pub(super) struct EventLoop {
    pub context: WorkerContext,
    pub parameters: ParameterStore,
    pub activations: ActivationExchange,
    pub gradient_sync: GradientSync,
    pub weight_sync: WeightSync,
    pub weight_loader: WeightLoader,
    mailbox: Mailbox,
    /// The commands that have arrived and have not been started.
    commands: VecDeque<Command>,
}

impl EventLoop {
    pub fn new(context: WorkerContext, mailbox: Mailbox, cache: Option<Arc<WeightCache>>) -> Self {
        Self {
            parameters: ParameterStore::new(&context.assignment.setup),
            activations: ActivationExchange::default(),
            gradient_sync: GradientSync::default(),
            weight_sync: WeightSync::default(),
            weight_loader: WeightLoader::new(&context.assignment, context.kernels.operands, cache),
            commands: VecDeque::new(),
            context,
            mailbox,
        }
    }

    /// Deals with whatever has arrived and starts the collectives that can start, without waiting.
    pub fn poll(&mut self) -> Result<(), Halt> {
        while let Some(incoming) = self.mailbox.try_recv() {
            self.dispatch(incoming)?;
        }
        // While a verdict is due, the coordinator sends no other command.
        if self.parameters.awaits_verdict()
            && let Some(Command::Conclude(verdict)) = self.commands.pop_front()
        {
            self.apply_verdict(&verdict)?;
        }
        self.advance_collectives();
        Ok(self.context.kernels.stream.gpu().check()?)
    }

    /// Deals with arrivals until `is_done`. The heartbeat names what is `awaited` meanwhile.
    ///
    /// This is the only place where a worker waits for another rank. It has no deadline of its own:
    /// the coordinator notices when no worker makes progress, and stops them all.
    pub fn wait_until(
        &mut self,
        is_done: impl Fn(&Self) -> bool,
        awaited: impl Fn() -> String,
    ) -> Result<(), Halt> {
        self.poll()?;
        while !is_done(self) {
            self.context.kernels.stream.flush();
            self.context.heartbeat.beat(format!("waiting for {}", awaited()));
            self.dispatch(self.mailbox.recv())?;
            self.poll()?;
        }
        Ok(())
    }

    pub fn next_command(&mut self) -> Result<Command, Halt> {
        self.wait_until(|parts| !parts.commands.is_empty(), || "a command".into())?;
        Ok(self.commands.pop_front().expect("a command has arrived"))
    }

    /// Waits until the previous step's verdict has been applied, if this step started before it.
    pub fn wait_for_verdict(&mut self) -> Result<(), Halt> {
        let is_done = |parts: &Self| !parts.parameters.awaits_verdict();
        self.wait_until(is_done, || "the last step's verdict".into())
    }

    /// Ends the step of the last report. Halts if the next step has started on a wrong guess.
    pub fn apply_verdict(&mut self, verdict: &Verdict) -> Result<(), Halt> {
        let effects = self.parameters.apply_verdict(&mut self.context, verdict);
        if effects.weights_changed {
            self.share_weights();
        }
        if effects.guess_was_wrong { Err(Halt::WrongGuess) } else { Ok(()) }
    }

    /// Starts to exchange the working weights with the other replicas, after they have changed.
    pub fn share_weights(&mut self) {
        self.weight_sync.begin_round(&mut self.context);
        self.advance_collectives();
    }

    fn advance_collectives(&mut self) {
        self.weight_sync.advance(&mut self.context, &self.parameters);
        self.gradient_sync.advance(&mut self.context, &self.parameters);
    }

    fn dispatch(&mut self, incoming: Incoming) -> Result<(), Halt> {
        let Self { context, parameters, .. } = self;
        match incoming {
            Incoming::Command(command) => self.commands.push_back(command),
            Incoming::Activation { id, attempt, rows } => {
                self.activations.note_arrival(id, attempt, rows);
            }
            Incoming::Reduced { bucket, others } => {
                self.gradient_sync.finish_bucket(context, parameters, bucket, &others)?;
            }
            Incoming::Gathered { bucket, round, shards } => {
                self.weight_sync.finish_bucket(context, parameters, bucket, round, &shards)?;
            }
            Incoming::StartingValues { serial, values } => {
                self.weight_loader.note_arrival(serial, values);
            }
            Incoming::PairsScored => {}
            Incoming::Stop => return Err(Halt::Stop),
        }
        Ok(())
    }
}
