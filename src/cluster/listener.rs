//! The coordinator's open port, through which hosts come in at any time.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use motley_transport::{Calls, Contact, Node, Secret, Ticket};
use tokio::task::JoinHandle;

use super::addresses::{self, EVERY_INTERFACE, USUAL_PORT};
use super::copies::CopySource;
use super::membership::{Deadlines, Disconnect, LaunchMode, WAIT_INTERVAL};
use super::message::{self, Greeting, HEARTBEAT_INTERVAL, Hello, Outbox};
use super::offer::Offer;
use super::peer::{CoordinatorEnd, Peer};
use super::{status, ticket};
use crate::config::{HostSettings, RunSettings, Settings};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, EventSink, Warning};
use crate::held_folder::HeldFolder;
use crate::setting::LISTEN;
use crate::status::{Status, StatusBoard};
use crate::stop::StopToken;
use crate::threads::{block_on, lock, runtime};

/// A caller that says nothing for this long is named and dropped.
const HELLO_TIMEOUT: Duration = Duration::from_secs(4);
/// A wait for a copy that ends within this time is not mentioned.
const SHORT_WAIT: Duration = Duration::from_secs(2);
/// Strangers must not be able to fill a log.
const MOST_REPORTED_REFUSALS: usize = 100;

pub struct Listener {
    pub mode: LaunchMode,
    admissions: Arc<Admissions>,
    accepting: JoinHandle<()>,
    /// The run's folder stays held until the last copy has been read from it.
    _folder: Option<Arc<HeldFolder>>,
}

/// What the listener shares with the tasks that greet callers.
struct Admissions {
    coordinator: CoordinatorEnd,
    /// What the coordinator itself brings, once it has looked at its devices.
    own_offer: OnceLock<Offer>,
    peers: Mutex<AdmittedPeers>,
}

#[derive(Default)]
struct AdmittedPeers {
    /// All that have ever come.
    count: usize,
    present: Vec<Arc<Peer>>,
    /// Those that have come since the last call of [`Listener::take_arrivals`].
    arrivals: Vec<Arc<Peer>>,
    /// How the run has ended, for hosts that come too late.
    outcome: Option<Result<()>>,
}

impl Listener {
    /// Listens, and writes the ticket into the run's `folder`. A resumed run keeps its ticket good.
    pub fn with_ticket(
        settings: &RunSettings,
        folder: Arc<HeldFolder>,
        stop: &StopToken,
        board: &StatusBoard,
    ) -> Result<Self> {
        let wanted = &settings.cluster;
        let file = &folder.path()?.join(ticket::TICKET);
        let unreadable = |cause| {
            let file = file.display();
            Error::input(format!(
                "{file} is unreadable. Delete it, and give the other hosts the new one"
            ))
            .with_source(cause)
        };
        let has_earlier = settings.resume && file.exists();
        let earlier = has_earlier.then(|| ticket::read(file)).transpose().map_err(unreadable)?;
        let earlier_secret = earlier.as_ref().map(|ticket| ticket.secret.clone());
        let secret =
            ticket::given_secret(wanted)?.or(earlier_secret).unwrap_or_else(Secret::generate);

        let node = bind(wanted, earlier.as_ref(), &secret).map_err(|error| {
            error.with_kind(ErrorKind::Input).with_advice(format_args!("Choose another {LISTEN}"))
        })?;
        let addresses = addresses::advertised(&wanted.advertise, &node)?;
        events::emit(Event::Listening { addresses: addresses.clone() });

        let listener =
            Self::open(node, LaunchMode::Ticket, &settings.training, stop, board, Some(folder))?;
        ticket::write(&Ticket::new(secret, addresses), file)?;
        Ok(listener)
    }

    /// Hosts can keep copies of the run if there is a `folder`.
    pub(super) fn open(
        node: Node,
        mode: LaunchMode,
        settings: &Settings,
        stop: &StopToken,
        board: &StatusBoard,
        folder: Option<Arc<HeldFolder>>,
    ) -> Result<Self> {
        let deadlines =
            Deadlines { silence: settings.host_timeout(), stall: settings.stall_timeout() };
        node.set_silence_limit(message::mesh_silence_limit(deadlines.silence));
        let calls = node.listen();
        let coordinator = CoordinatorEnd {
            node,
            deadlines,
            stop: stop.clone(),
            events: EventSink::current(),
            board: board.clone(),
            copy_source: folder.as_ref().map(CopySource::new).transpose()?,
        };
        let admissions = Arc::new(Admissions {
            coordinator,
            own_offer: OnceLock::new(),
            peers: Mutex::default(),
        });
        let accepting = runtime().spawn(admissions.clone().accept(calls));
        Ok(Self { mode, admissions, accepting, _folder: folder })
    }

    pub(super) fn set_own_offer(&self, offer: &Offer) {
        self.admissions.own_offer.get_or_init(|| offer.clone());
    }

    pub(super) fn status(&self) -> Status {
        self.admissions.status()
    }

    /// None under a launcher.
    pub(super) fn copy_source(&self) -> Option<&CopySource> {
        self.admissions.coordinator.copy_source.as_ref()
    }

    pub(super) fn take_arrivals(&self) -> Vec<Arc<Peer>> {
        std::mem::take(&mut lock(&self.admissions.peers).arrivals)
    }

    /// Tells every other host how the run has ended.
    pub fn close(&self, failure: Option<&Error>) {
        let outcome = match failure {
            None => Ok(()),
            // The coordinator's own advice on resuming does not suit a host that joins by ticket.
            Some(error)
                if error.kind() == ErrorKind::Interrupted && self.mode == LaunchMode::Ticket =>
            {
                let message =
                    "the job was stopped. If it is resumed, the same ticket joins it again";
                Err(Error::new(ErrorKind::Interrupted, message))
            }
            Some(error) if error.kind() == ErrorKind::Interrupted => {
                Err(error.clone().within("the job was stopped"))
            }
            Some(error) => Err(error.clone().within("the job has failed")),
        };

        let mut peers = lock(&self.admissions.peers);
        peers.outcome = Some(outcome.clone());
        let present = std::mem::take(&mut peers.present);
        drop(peers);
        // Only a run that has finished waits for copies, so that none holds up a stop.
        let source = self.copy_source().filter(|_| failure.is_none());
        let last_step = source.map_or(0, CopySource::newest_step);
        let (keepers, others): (Vec<_>, Vec<_>) =
            present.into_iter().partition(|peer| peer.awaits_copy(last_step));
        others.iter().for_each(|peer| peer.dismiss(outcome.clone()));
        for keeper in keepers {
            self.wait_for_copy(&keeper, last_step);
            keeper.dismiss(outcome.clone());
        }
        if let LaunchMode::Launcher { tasks } = self.mode {
            // Tasks start some time apart, and a late one would wait for minutes and then fail.
            let stall_timeout = self.admissions.coordinator.deadlines.stall;
            let timeout = if failure.is_none() { stall_timeout } else { HELLO_TIMEOUT };
            wait_while(timeout, || 1 + lock(&self.admissions.peers).count < tasks);
        }
        block_on(self.admissions.coordinator.node.clone().leave());
    }

    fn wait_for_copy(&self, keeper: &Peer, step: u64) {
        let CoordinatorEnd { stop, events, .. } = &self.admissions.coordinator;
        let is_awaited = || keeper.awaits_copy(step) && !stop.is_stopped();
        wait_while(SHORT_WAIT, is_awaited);
        if is_awaited() {
            events.emit(Event::WaitingForCopy { host: keeper.name.clone(), step });
            wait_while(Duration::MAX, is_awaited);
        }
    }
}

fn wait_while(timeout: Duration, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while holds() && start.elapsed() < timeout {
        std::thread::sleep(WAIT_INTERVAL);
    }
}

/// Frees the port, so that a later run of this process can take it.
impl Drop for Listener {
    fn drop(&mut self) {
        self.accepting.abort();
        _ = block_on(&mut self.accepting);
    }
}

/// Binds the port that is asked for, or else that of the `earlier` ticket, or else the usual one.
fn bind(wanted: &HostSettings, earlier: Option<&Ticket>, secret: &Secret) -> Result<Node> {
    // An advertised port is that of a router, and says nothing of the one that was listened on.
    let earlier = earlier.filter(|_| wanted.advertise.is_empty());
    let earlier_port = earlier.and_then(|ticket| ticket.addresses.first()).map(SocketAddr::port);
    let ip = wanted.listen.map_or(EVERY_INTERFACE, |address| address.ip());
    let at = |port| SocketAddr::new(ip, port);
    match (wanted.listen.map(|address| address.port()), earlier_port) {
        (Some(0) | None, Some(port)) => addresses::bind_or_any_port(at(port), secret),
        (Some(port), _) => addresses::bind(at(port), secret),
        (None, None) => addresses::bind_or_any_port(at(USUAL_PORT), secret),
    }
}

impl Admissions {
    async fn accept(self: Arc<Self>, mut calls: Calls) {
        let mut reported = HashSet::new();
        while let Some(call) = calls.next().await {
            match call {
                Ok(contact) => _ = tokio::spawn(self.clone().attend_to(contact)),
                Err(motley_transport::Error::Refused { address, cause, .. })
                    if reported.len() < MOST_REPORTED_REFUSALS
                        && reported.insert((address.ip(), cause.clone())) =>
                {
                    self.coordinator.events.warn(Warning::CallerRefused { address, reason: cause });
                }
                Err(_) => {}
            }
        }
    }

    async fn attend_to(self: Arc<Self>, contact: Contact) {
        match self.wait_for_greeting(&contact).await {
            Some(Greeting::Join(hello)) => self.admit(hello, contact),
            Some(Greeting::AskStatus) => Outbox::new(&contact).send(self.status()),
            None => {}
        }
    }

    fn status(&self) -> Status {
        let peers = lock(&self.peers).present.clone();
        status::assemble(&self.coordinator.board, self.own_offer.get(), &peers)
    }

    fn admit(&self, hello: Hello, contact: Contact) {
        let mut peers = lock(&self.peers);
        peers.count += 1;
        // Locks on a shared disk may not show on other machines, so only its own are believed.
        let is_earlier_self = |peer: &&Arc<Peer>| {
            let has_ended = hello.ended_nodes.contains(&peer.node.0);
            peer.node == contact.node() || (has_ended && peer.offer.machine == hello.offer.machine)
        };
        // The run takes arrivals under this lock, so it finds the new host as soon as it misses the old.
        for earlier in peers.present.iter().filter(is_earlier_self) {
            earlier.give_up(&Disconnect::Replaced);
        }
        let peer = Peer::welcome(peers.count, hello, contact, self.coordinator.clone());
        peers.present.retain(|peer| peer.is_present());
        match &peers.outcome {
            Some(outcome) => peer.dismiss(outcome.clone()),
            None => {
                peers.present.push(peer.clone());
                peers.arrivals.push(peer);
            }
        }
    }

    async fn wait_for_greeting(&self, contact: &Contact) -> Option<Greeting> {
        while contact.silence() < HELLO_TIMEOUT {
            let receiving = tokio::time::timeout(HEARTBEAT_INTERVAL, message::receive(contact));
            if let Ok(greeting) = receiving.await {
                // A caller that hangs up was looking for an earlier coordinator at this address.
                return greeting.ok();
            }
        }
        self.coordinator.events.warn(Warning::HandshakeTimedOut { address: contact.address() });
        None
    }
}
