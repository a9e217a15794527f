//! Another host as the coordinator sees it, and the task that listens to it and keeps its deadlines.

use std::collections::{BTreeMap, VecDeque};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use itertools::Itertools;
use motley_transport::{Contact, Node, NodeId};
use serde::de::DeserializeOwned;
use tokio::time::{MissedTickBehavior, interval};

use super::copies::{CopySender, CopySource};
use super::membership::{Deadlines, Disconnect, SilenceChange, Watchdog, WatchdogTick};
use super::message::{
    self, HEARTBEAT_INTERVAL, Hello, Outbox, Question, Route, StartWorkers, ToAgent, ToCoordinator,
};
use super::offer::{Machine, Offer};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, EventSink, Warning};
use crate::printable::one_line;
use crate::status::{HostState, RunProgress, StatusBoard};
use crate::stop::StopToken;
use crate::threads::lock;
use crate::wire;
use crate::worker::{Command, Liveness, ReplySink};

/// The coordinator's number among the hosts. Peers are numbered from 1.
pub const COORDINATOR_ID: usize = 0;

/// The coordinator's side of all its connections.
#[derive(Clone)]
pub(super) struct CoordinatorEnd {
    pub node: Node,
    pub deadlines: Deadlines,
    pub stop: StopToken,
    pub events: EventSink,
    pub board: StatusBoard,
    /// None under a launcher, whose tasks keep no copies.
    pub copy_source: Option<CopySource>,
}

pub struct Peer {
    /// In the order of arrival. A host that comes back is a new one.
    pub id: usize,
    pub name: String,
    pub offer: Offer,
    /// Its rank among a launcher's tasks, if it is one.
    pub(super) task_rank: Option<usize>,
    pub(super) node: NodeId,
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) coordinator: CoordinatorEnd,
    /// Its routes to the hosts that it dials, by their ids.
    pub(super) routes: Mutex<BTreeMap<usize, Route>>,
    state: Mutex<PeerState>,
}

struct PeerState {
    /// Once the host has gone, this holds the reason.
    outbox: Result<Outbox<ToAgent>>,
    /// This and `activity` come from its latest heartbeat.
    liveness: Liveness,
    activity: String,
    watchdog: Watchdog,
    wants_to_leave: bool,
    /// Whether it has been told that the plan does without it.
    stands_by: bool,
    /// What it was last told of the run.
    told_progress: RunProgress,
    /// Where the answers to its open questions go, the oldest first.
    open_questions: VecDeque<mpsc::Sender<Vec<u8>>>,
    /// The worker group that it is part of.
    assignment: Option<AssignedGroup>,
    /// There is one once it has asked for a copy of the run.
    copy_sender: Option<CopySender>,
}

struct AssignedGroup {
    group: u64,
    replies: ReplySink,
}

/// An answer that is on its way.
pub(super) struct PendingAnswer<T> {
    peer: Arc<Peer>,
    receiver: mpsc::Receiver<Vec<u8>>,
    answer_type: PhantomData<T>,
}

/// How a question has ended.
pub(super) enum Answered<T> {
    Received(T),
    /// The host went, or made no sense, before it could answer.
    Failed(Error),
}

impl<T: DeserializeOwned> PendingAnswer<T> {
    /// None if the question is still open after `timeout`.
    pub fn poll(&self, timeout: Duration) -> Option<Answered<T>> {
        match self.receiver.recv_timeout(timeout) {
            Ok(answer) => {
                Some(wire::decode(&answer).map_or_else(Answered::Failed, Answered::Received))
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => self.peer.check().err().map(Answered::Failed),
        }
    }

    /// The host's watchdog ends this wait if the host does not. It fails only if the run is stopped.
    pub fn wait(&self) -> Result<Answered<T>> {
        loop {
            if let Some(answered) = self.poll(HEARTBEAT_INTERVAL) {
                return Ok(answered);
            }
            self.peer.release_if_idle();
            self.peer.coordinator.stop.check()?;
        }
    }
}

impl Peer {
    /// Greets a host that has said hello, and starts listening to it.
    pub(super) fn welcome(
        id: usize,
        hello: Hello,
        contact: Contact,
        coordinator: CoordinatorEnd,
    ) -> Arc<Self> {
        let Hello { offer, mut addresses, task_rank, .. } = hello;
        let title = task_rank.map_or(format!("host {id}"), |rank| format!("rank {rank}"));
        let name = format!("{title} ({} at {})", one_line(&offer.machine.name), contact.address());
        let devices = offer.device_names();
        coordinator.events.emit(Event::HostJoined { host: name.clone(), devices });
        // The address that it has called from is the likeliest to work for the others too.
        addresses.retain(|&address| address != contact.address());
        addresses.insert(0, contact.address());

        let outbox = Outbox::new(&contact);
        outbox.send(ToAgent::Welcome {
            name: title,
            coordinator: Machine::own().name.clone(),
            host_timeout: coordinator.deadlines.silence,
        });
        let state = PeerState {
            outbox: Ok(outbox),
            liveness: Liveness::default(),
            activity: "joining".into(),
            watchdog: Watchdog::new(coordinator.deadlines),
            wants_to_leave: false,
            stands_by: false,
            told_progress: RunProgress::default(),
            open_questions: VecDeque::new(),
            assignment: None,
            copy_sender: None,
        };
        let peer = Arc::new(Self {
            id,
            name,
            offer,
            task_rank,
            node: contact.node(),
            addresses,
            coordinator,
            routes: Mutex::default(),
            state: Mutex::new(state),
        });
        tokio::spawn(peer.clone().listen(contact));
        peer
    }

    /// Fails, with the reason, if the host is no longer in the run.
    pub fn check(&self) -> Result<()> {
        lock(&self.state).outbox.as_ref().map(drop).map_err(Error::clone)
    }

    pub fn is_present(&self) -> bool {
        self.check().is_ok()
    }

    pub fn liveness(&self) -> Liveness {
        lock(&self.state).liveness.clone()
    }

    pub fn is_silent(&self) -> bool {
        lock(&self.state).watchdog.is_silent()
    }

    pub(super) fn wants_to_leave(&self) -> bool {
        lock(&self.state).wants_to_leave
    }

    pub(super) fn has_workers(&self) -> bool {
        lock(&self.state).assignment.is_some()
    }

    pub(super) fn host_state(&self) -> HostState {
        match &*lock(&self.state) {
            state if state.watchdog.is_silent() => HostState::Silent,
            PeerState { wants_to_leave: true, .. } => HostState::Leaving,
            PeerState { assignment: Some(_), .. } => HostState::Working,
            PeerState { stands_by: true, .. } => HostState::StandingBy,
            _ => HostState::Waiting,
        }
    }

    /// Tells the host that it stands by, unless it has workers or knows that already.
    pub(super) fn stand_by_if_idle(&self) {
        if !self.has_workers() && !std::mem::replace(&mut lock(&self.state).stands_by, true) {
            self.tell_progress();
            self.send(ToAgent::StandBy);
        }
    }

    /// Sends where the run stands, if that has changed.
    fn tell_progress(&self) {
        // All under the lock, so that older news never overtakes newer.
        let state = &mut *lock(&self.state);
        let progress = self.coordinator.board.progress();
        if let Ok(outbox) = &state.outbox
            && progress != state.told_progress
        {
            outbox.send(ToAgent::Progress(Box::new(progress.clone())));
            state.told_progress = progress;
        }
    }

    /// The step of the copy that it keeps, once it has taken one on this connection.
    pub(super) fn copied_step(&self) -> Option<u64> {
        lock(&self.state).copy_sender.as_ref()?.kept_step()
    }

    /// Whether it keeps a copy, and is still on its way to that of `step`.
    pub(super) fn awaits_copy(&self, step: u64) -> bool {
        lock(&self.state).copy_sender.as_ref().is_some_and(|sender| sender.is_on_its_way_to(step))
    }

    pub(super) fn ask<T>(self: &Arc<Self>, question: Question) -> PendingAnswer<T> {
        let (sender, receiver) = mpsc::channel();
        let state = &mut *lock(&self.state);
        if let Ok(outbox) = &state.outbox {
            outbox.send(ToAgent::Ask(question));
            state.open_questions.push_back(sender);
        }
        PendingAnswer { peer: self.clone(), receiver, answer_type: PhantomData }
    }

    pub(super) fn start_workers(&self, start: StartWorkers, replies: &ReplySink) {
        let assignment = AssignedGroup { group: start.group, replies: replies.clone() };
        lock(&self.state).assignment = Some(assignment);
        lock(&self.state).stands_by = false;
        self.tell_progress();
        self.send(ToAgent::StartWorkers(Box::new(start)));
    }

    pub fn send_command(&self, rank: usize, command: Command) {
        self.send(ToAgent::Command { rank, command });
    }

    pub fn stop_workers(&self, group: u64) {
        let mut state = lock(&self.state);
        state.assignment = None;
        state.liveness.workers.clear();
        drop(state);
        self.send(ToAgent::StopWorkers { group });
    }

    /// Ends the host's part in the run. Its agent returns `outcome`.
    pub(super) fn dismiss(&self, outcome: Result<()>) {
        self.tell_progress();
        self.send(ToAgent::Dismiss(outcome));
        self.mark_gone(Error::new(ErrorKind::HostLost, format!("{} has left", self.name)));
    }

    /// Lets the host go if it has asked to, and holds nothing that is not saved.
    pub(super) fn release_if_idle(&self) {
        if self.wants_to_leave() && !self.has_workers() {
            self.dismiss(Ok(()));
        }
    }

    /// Sends away a host that cannot work, and tells both sides why.
    pub(super) fn expel(&self, cause: Error) {
        self.send(ToAgent::Dismiss(Err(cause.clone())));
        self.report_loss(cause.within(format_args!("{} is left out", self.name)));
    }

    fn send(&self, message: ToAgent) {
        // Cloned, so that a large message is not encoded under the lock.
        let outbox = lock(&self.state).outbox.clone();
        if let Ok(outbox) = outbox {
            outbox.send(message);
        }
    }

    fn report_loss(&self, cause: Error) {
        if self.mark_gone(cause.clone()) {
            self.coordinator.events.warn(Warning::HostLost { host: self.name.clone(), cause });
        }
    }

    /// Returns whether the host had still been in the run.
    fn mark_gone(&self, cause: Error) -> bool {
        let mut state = lock(&self.state);
        let was_present = state.outbox.is_ok();
        if was_present {
            state.outbox = Err(cause);
            state.open_questions.clear();
            state.copy_sender = None;
        }
        was_present
    }

    async fn listen(self: Arc<Self>, contact: Contact) {
        let mut ticks = interval(HEARTBEAT_INTERVAL / 2);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.is_present() {
            let connection = tokio::select! {
                message = message::receive(&contact) => message.map(|message| self.handle(message)),
                _ = ticks.tick() => {
                    // News that piles up in an outage would delay the recovery from it.
                    if contact.silence() < 2 * HEARTBEAT_INTERVAL {
                        self.tell_progress();
                    }
                    self.check_deadlines(contact.silence(), ticks.period())
                }
            };
            if let Err(disconnect) = connection {
                self.give_up(&disconnect);
            }
        }
    }

    pub(super) fn give_up(&self, disconnect: &Disconnect) {
        if let Disconnect::Stalled(_) = disconnect {
            // It can still hear, so it is told why.
            self.send(ToAgent::Dismiss(Err(Error::fault(format!("this host {disconnect}")))));
        }
        let activity = lock(&self.state).last_activity();
        let message =
            format!("{} {disconnect}, and is given up. When last heard, {activity}", self.name);
        self.report_loss(Error::new(ErrorKind::HostLost, message));
    }

    fn handle(&self, message: ToCoordinator) {
        let mut state = lock(&self.state);
        let current_group = state.assignment.as_ref().map(|assignment| assignment.group);
        match message {
            ToCoordinator::Heartbeat { mut liveness, activity } => {
                if liveness.progress != state.liveness.progress {
                    state.watchdog.note_progress();
                }
                // The workers of a group that has ended have ranks that mean nothing now.
                if current_group != Some(liveness.group) {
                    liveness.workers.clear();
                }
                state.liveness = liveness;
                state.activity = activity;
            }
            ToCoordinator::Answer(answer) => {
                if let Some(asker) = state.open_questions.pop_front() {
                    _ = asker.send(answer);
                }
            }
            ToCoordinator::Reply { group, rank, reply } => {
                if let Some(assignment) = state.assignment.as_ref().filter(|own| own.group == group)
                {
                    (assignment.replies)(rank, reply);
                }
            }
            ToCoordinator::Copy(request) => {
                let CoordinatorEnd { copy_source, events, deadlines, .. } = &self.coordinator;
                let (Some(source), Ok(outbox)) = (copy_source, state.outbox.clone()) else {
                    return;
                };
                let reply = move |reply| outbox.send(ToAgent::Copy(reply));
                let start = || {
                    CopySender::start(
                        source.clone(),
                        self.name.clone(),
                        events.clone(),
                        deadlines.stall,
                        reply,
                    )
                };
                state.copy_sender.get_or_insert_with(start).submit(request);
            }
            // A launcher's signal is meant for the whole job.
            ToCoordinator::StopRequested if self.task_rank.is_some() => {
                self.coordinator.stop.stop()
            }
            ToCoordinator::StopRequested => {
                state.wants_to_leave = true;
                drop(state);
                self.coordinator.events.emit(Event::HostLeaving { host: self.name.clone() });
            }
        }
    }

    fn check_deadlines(&self, silence: Duration, period: Duration) -> Result<(), Disconnect> {
        let CoordinatorEnd { deadlines, stop, events, .. } = &self.coordinator;
        let mut state = lock(&self.state);
        let tick = WatchdogTick {
            silence,
            period,
            owes_answer: !state.open_questions.is_empty(),
            launcher_is_stopping: self.task_rank.is_some() && stop.is_stopped(),
        };
        let Some(change) = state.watchdog.tick(tick)? else { return Ok(()) };
        let activity = state.last_activity();
        // A user's sink must not run under the lock.
        drop(state);
        let host = self.name.clone();
        match change {
            SilenceChange::Began => {
                events.warn(Warning::HostSilent { host, timeout: deadlines.silence, activity });
            }
            SilenceChange::Ended => events.emit(Event::HostBack { host }),
        }
        Ok(())
    }
}

impl PeerState {
    /// What the host was doing at its latest heartbeat, as a clause.
    fn last_activity(&self) -> String {
        if self.liveness.workers.is_empty() {
            return format!("it was {}", self.activity);
        }
        let workers = self.liveness.workers.iter();
        workers.map(|worker| format!("worker {} was {}", worker.rank, worker.phase)).join(", and ")
    }
}
