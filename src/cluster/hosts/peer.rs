//! A guest as the coordinator sees it, and the task that listens to it and keeps its deadlines.

use std::collections::{BTreeMap, VecDeque};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use motley_transport::{Contact, Node, NodeId};
use serde::de::DeserializeOwned;
use tokio::time::{MissedTickBehavior, interval};

use super::message::{
    self, HEARTBEAT, Hello, Outbox, Question, Start, ToCoordinator, ToGuest, Way,
};
use super::{Machine, Offer};
use crate::cluster::alarm::{Alarm, Change};
use crate::cluster::signals;
use crate::error::{Error, Result};
use crate::threads::lock;
use crate::worker::Liveness;
use crate::worker::{Command, ReplySink};
use crate::{console, wire};

#[derive(Clone, Copy)]
pub(super) struct Deadlines {
    /// For a host that is silent.
    pub host: Duration,
    /// For one that is heard, but gets no closer to an answer.
    pub stall: Duration,
}

pub struct Peer {
    /// From 1, in the order of arrival. One that comes back is a new host.
    pub id: usize,
    pub name: String,
    pub machine: Machine,
    pub(super) offer: Offer,
    pub(super) rank: Option<usize>,
    pub(super) node: NodeId,
    pub(super) addresses: Vec<SocketAddr>,
    /// The coordinator's own.
    pub(super) own_node: Node,
    /// To the hosts that it dials, by their ids.
    pub(super) ways: Mutex<BTreeMap<usize, Way>>,
    state: Mutex<State>,
}

struct State {
    /// An error once it is gone.
    outbox: Result<Outbox<ToGuest>>,
    vitals: Liveness,
    errand: String,
    alarm: Alarm,
    is_leaving: bool,
    /// For each open question.
    askers: VecDeque<mpsc::Sender<Vec<u8>>>,
    /// For how long nothing has moved while one was open.
    stuck: Duration,
    crew: Option<(u64, ReplySink)>,
}

/// An answer on its way.
pub(super) struct Pending<T>(Arc<Peer>, mpsc::Receiver<Vec<u8>>, PhantomData<T>);

impl<T: DeserializeOwned> Pending<T> {
    pub fn poll(&self, patience: Duration) -> Option<Result<T>> {
        match self.1.recv_timeout(patience) {
            Ok(answer) => Some(wire::decode(&answer)),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => self.0.check().err().map(Err),
        }
    }

    /// The outer error is a Ctrl-C, and the inner one the loss of the host.
    pub fn wait(&self) -> Result<Result<T>> {
        loop {
            if let Some(answer) = self.poll(HEARTBEAT) {
                return Ok(answer);
            }
            self.0.release_if_idle();
            signals::check()?;
        }
    }
}

impl Peer {
    pub(super) fn welcome(
        id: usize,
        Hello { offer, mut addresses, rank }: Hello,
        (own_node, contact): (&Node, Contact),
        deadlines: Deadlines,
    ) -> Arc<Self> {
        let title = rank.map_or(format!("host {id}"), |rank| format!("rank {rank}"));
        let name = format!("{title} ({} at {})", offer.machine.name, contact.address());
        let devices: Vec<_> = offer.slots.iter().map(|slot| slot.device.name.as_str()).collect();
        console::note(format_args!("{name} has joined, with {}", devices.join(", ")));
        addresses.retain(|&address| address != contact.address());
        addresses.insert(0, contact.address());

        let (outbox, coordinator) = (Outbox::new(&contact), Machine::own().name.clone());
        outbox.send(ToGuest::Welcome { name: title, coordinator, host_timeout: deadlines.host });
        let state = State {
            outbox: Ok(outbox),
            vitals: Liveness::default(),
            errand: "joining".into(),
            alarm: Alarm::default(),
            is_leaving: false,
            askers: VecDeque::new(),
            stuck: Duration::ZERO,
            crew: None,
        };
        let peer = Arc::new(Self {
            id,
            name,
            machine: offer.machine.clone(),
            offer,
            rank,
            node: contact.node(),
            addresses,
            own_node: own_node.clone(),
            ways: Mutex::default(),
            state: Mutex::new(state),
        });
        tokio::spawn(peer.clone().listen(contact, deadlines));
        peer
    }

    /// Whether it is still in the job.
    pub fn check(&self) -> Result<()> {
        lock(&self.state).outbox.as_ref().map(drop).map_err(Error::clone)
    }

    pub fn vitals(&self) -> Liveness {
        lock(&self.state).vitals.clone()
    }

    pub fn is_silent(&self) -> bool {
        lock(&self.state).alarm.is_raised
    }

    pub fn is_leaving(&self) -> bool {
        lock(&self.state).is_leaving
    }

    pub(super) fn is_working(&self) -> bool {
        lock(&self.state).crew.is_some()
    }

    pub(super) fn ask<T>(self: &Arc<Self>, question: Question) -> Pending<T> {
        let ((asker, answer), state) = (mpsc::channel(), &mut *lock(&self.state));
        if let Ok(outbox) = &state.outbox {
            outbox.send(ToGuest::Ask(question));
            state.askers.push_back(asker);
        }
        Pending(self.clone(), answer, PhantomData)
    }

    pub(super) fn start(&self, start: Start, replies: &ReplySink) {
        lock(&self.state).crew = Some((start.crew, replies.clone()));
        self.send(ToGuest::Start(Box::new(start)));
    }

    pub fn command(&self, rank: usize, command: Command) {
        self.send(ToGuest::Command(rank, command));
    }

    pub fn stop(&self, crew: u64) {
        let mut state = lock(&self.state);
        (state.crew, state.vitals.workers) = (None, Vec::new());
        drop(state);
        self.send(ToGuest::Stop(crew));
    }

    /// Sends it home with this outcome.
    pub(super) fn dismiss(&self, outcome: Result<()>) {
        self.send(ToGuest::Dismiss(outcome));
        self.end(Error::fault(format!("{} has left", self.name)));
    }

    /// Lets it go if it has asked to, and holds nothing that is not saved.
    pub(super) fn release_if_idle(&self) {
        if self.is_leaving() && !self.is_working() {
            self.dismiss(Ok(()));
        }
    }

    /// Says why it cannot stay, here and there.
    pub(super) fn expel(&self, why: Error) {
        self.send(ToGuest::Dismiss(Err(why.clone())));
        let error = why.within(format_args!("{} is left out", self.name));
        if self.end(error.clone()) {
            console::warn(error);
        }
    }

    fn send(&self, message: ToGuest) {
        let outbox = lock(&self.state).outbox.clone();
        outbox.into_iter().zip([message]).for_each(|(outbox, message)| outbox.send(message));
    }

    /// Whether it had still been in the job.
    fn end(&self, error: Error) -> bool {
        let state = &mut *lock(&self.state);
        let was_present = state.outbox.is_ok();
        if was_present {
            state.outbox = Err(error);
            state.askers.clear();
        }
        was_present
    }

    async fn listen(self: Arc<Self>, contact: Contact, deadlines: Deadlines) {
        let mut glances = interval(HEARTBEAT / 2);
        glances.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.check().is_ok() {
            let heard = tokio::select! {
                message = message::hear(&contact) => message.map(|message| self.take(message)),
                _ = glances.tick() => self.glance(contact.silence(), glances.period(), deadlines),
            };
            if let Err(what) = heard {
                let phase = lock(&self.state).phase();
                let error = Error::fault(format!("{} {what}, and is given up. {phase}", self.name));
                if self.end(error.clone()) {
                    console::warn(error);
                }
            }
        }
    }

    fn take(&self, message: ToCoordinator) {
        let state = &mut *lock(&self.state);
        match message {
            ToCoordinator::Heartbeat(mut vitals, errand) => {
                if vitals.progress != state.vitals.progress {
                    state.stuck = Duration::ZERO;
                }
                // Those of a crew that has ended have ranks that mean nothing now.
                if state.crew.as_ref().map(|(crew, _)| *crew) != Some(vitals.group) {
                    vitals.workers.clear();
                }
                (state.vitals, state.errand) = (vitals, errand);
            }
            ToCoordinator::Answer(answer) => _ = state.askers.pop_front().map(|to| to.send(answer)),
            ToCoordinator::Reply { crew, rank, reply } => {
                if let Some((_, replies)) = state.crew.as_ref().filter(|(own, _)| *own == crew) {
                    replies(rank, reply);
                }
            }
            // A launcher's signal is meant for the whole job.
            ToCoordinator::Signalled if self.rank.is_some() => signals::ask(),
            ToCoordinator::Signalled => {
                state.is_leaving = true;
                console::note(format_args!("{} asks to leave", self.name));
            }
        }
    }

    fn glance(
        &self,
        silence: Duration,
        period: Duration,
        deadlines: Deadlines,
    ) -> Result<(), String> {
        let (state, name) = (&mut *lock(&self.state), &self.name);
        message::check_silence(silence, deadlines.host, self.rank.is_some())?;
        match state.alarm.hear(silence) {
            Some(Change::Raised) => console::warn(format_args!(
                "{name} is silent, and has {:?} to come back. {}",
                deadlines.host,
                state.phase()
            )),
            Some(Change::Cleared) => console::note(format_args!("{name} is back")),
            None => {}
        }
        let is_awaited = !state.askers.is_empty() && !state.alarm.is_raised;
        state.stuck = if is_awaited { state.stuck + period } else { Duration::ZERO };
        if state.stuck < deadlines.stall {
            return Ok(());
        }
        let stuck = format!("has got no further for {:?} (--stall-timeout)", deadlines.stall);
        let why = Error::fault(format!("this host {stuck}"));
        state.outbox.iter().for_each(|outbox| outbox.send(ToGuest::Dismiss(Err(why.clone()))));
        Err(stuck)
    }
}

impl State {
    fn phase(&self) -> String {
        let workers = self.vitals.workers.iter();
        let phases: Vec<_> =
            workers.map(|own| format!("worker {} was {}", own.rank, own.phase)).collect();
        match phases.is_empty() {
            true => format!("When last heard, it was {}", self.errand),
            false => format!("When last heard, {}", phases.join(", and ")),
        }
    }
}
