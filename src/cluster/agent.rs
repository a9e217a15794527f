//! A host that lends its devices to a run. It keeps in touch, whatever its tasks are busy with.

use std::net::SocketAddr;
use std::time::Duration;

use motley_transport::{Contact, Node, Ticket};
use tokio::time::{MissedTickBehavior, interval};

use super::addresses::{self, USUAL_PORT};
use super::agent_tasks::AgentTasks;
use super::copies::{CopyFolder, CopyKeeper};
use super::job_view::JobView;
use super::lineage::Lineage;
use super::membership::{Deadlines, Disconnect, SilenceChange, Watchdog, WatchdogTick};
use super::message::{self, Greeting, HEARTBEAT_INTERVAL, Hello, Outbox, ToAgent, ToCoordinator};
use super::offer::Offer;
use super::ticket;
use crate::config::JoinSettings;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, EventSink, Warning};
use crate::faults;
use crate::stop::{StopToken, interrupted_with};
use crate::threads::block_on;

/// How long an agent that was cut off looks for its coordinator again.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Lends this host's devices to a [`Run`](crate::Run) on another, as `motley join` does.
pub struct Agent {
    settings: JoinSettings,
    stop: StopToken,
    events: EventSink,
}

impl Agent {
    /// Nothing happens before [`serve`](Self::serve).
    pub fn new(settings: JoinSettings) -> Self {
        Self { settings, stop: StopToken::new(), events: EventSink::default() }
    }

    /// Sends its events here, from any thread, instead of to the [process's sink](crate::set_event_sink).
    pub fn on_event(self, sink: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self { events: EventSink::new(sink), ..self }
    }

    /// Once `stop` is stopped, the run saves at the end of a step and goes on without this host.
    pub fn with_stop_token(self, stop: StopToken) -> Self {
        Self { stop, ..self }
    }

    /// Joins the run, and returns when that has no more use for this host. It fails if the run does.
    pub fn serve(self) -> Result<()> {
        let Self { settings, stop, events } = self;
        events.scope(|| {
            settings.check()?;
            let ticket = ticket::given(&settings.ticket)?;
            let offer = Offer::own(&settings.devices, &settings.memory)?;
            let copy = settings.keep_copy.as_ref().map(|path| CopyFolder::open(path, &settings));
            let copy = copy.transpose()?;
            let node = match settings.listen {
                Some(address) => addresses::bind(address, &ticket.secret)?,
                None => {
                    let address = addresses::for_agent(&ticket.addresses, USUAL_PORT);
                    addresses::bind_or_any_port(address, &ticket.secret)?
                }
            };
            let addresses = addresses::advertised(&settings.advertise, &node)?;
            let cache_bytes = settings.cache_size;
            let agent = BoundAgent {
                lineage: Lineage::enter(&ticket.addresses, node.id().0),
                copy: copy.clone(),
                node,
                addresses,
                ticket,
                offer,
                task_rank: None,
                cache_bytes,
                stop: stop.clone(),
            };
            match agent.serve(Duration::from_secs_f64(settings.host_timeout)) {
                Err(error) if error.kind().is_transient() && stop.is_stopped() => {
                    Err(interrupted_with(error))
                }
                // A coordinator that refuses its input or this host is not lost, and may have been
                // replaced already.
                Err(error)
                    if !matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Input) =>
                {
                    Err(copy.iter().filter_map(CopyFolder::advice).fold(error, Error::with_line))
                }
                outcome => outcome,
            }
        })
    }
}

/// An agent that has its port, and knows where its run is.
pub(super) struct BoundAgent {
    pub node: Node,
    /// Where other hosts can dial it.
    pub addresses: Vec<SocketAddr>,
    pub ticket: Ticket,
    pub offer: Offer,
    /// Its rank among a launcher's tasks, if it is one.
    pub task_rank: Option<usize>,
    pub cache_bytes: u64,
    pub lineage: Lineage,
    /// Where it keeps a copy of the run, if it does.
    pub copy: Option<CopyFolder>,
    pub stop: StopToken,
}

/// How one connection to the coordinator has ended.
enum Parting {
    /// The coordinator has sent this host away, with an error or with an event that says why.
    Dismissed(Result<Box<Event>>),
    CoordinatorLost(Error),
}

impl BoundAgent {
    /// `timeout` is how long it tries to reach the run at first.
    pub fn serve(self, timeout: Duration) -> Result<()> {
        let call = |timeout| block_on(self.node.call(&self.ticket.addresses, timeout));
        let mut contact = call(timeout).map_err(explain_failed_call)?;
        self.stop.watch_signals()?;
        let coordinator = contact.node();
        loop {
            let cause = match self.serve_connection(contact) {
                Parting::Dismissed(outcome) => {
                    block_on(self.node.leave());
                    return outcome.map(|farewell| events::emit(*farewell));
                }
                Parting::CoordinatorLost(cause) => cause,
            };
            // This host may have slept, or lost its network, while the run went on. A launcher
            // restarts its tasks itself.
            let may_rejoin = self.task_rank.is_none() && !self.stop.is_stopped();
            match may_rejoin.then(|| call(REJOIN_TIMEOUT)) {
                Some(Ok(again)) if again.node() == coordinator => contact = again,
                _ => return Err(cause),
            }
            events::warn(Warning::Rejoining { cause });
        }
    }

    fn serve_connection(&self, contact: Contact) -> Parting {
        faults::in_phase("in the handshake");
        let lost = |disconnect: Disconnect| {
            let message = format!("the coordinator at {} {disconnect}", contact.address());
            Parting::CoordinatorLost(Error::new(ErrorKind::HostLost, message))
        };
        let hello = Hello {
            offer: self.offer.clone(),
            addresses: self.addresses.clone(),
            task_rank: self.task_rank,
            ended_nodes: self.lineage.ended_nodes(),
        };
        if let Err(error) = block_on(message::greet(&contact, &Greeting::Join(hello))) {
            return Parting::CoordinatorLost(error);
        }
        let host_timeout = match block_on(message::receive(&contact)) {
            Ok(ToAgent::Welcome { name, coordinator, host_timeout }) => {
                events::emit(Event::Joined { name, coordinator, address: contact.address() });
                host_timeout
            }
            Ok(_) => return lost(Disconnect::Unreadable(Error::fault("it has not said welcome"))),
            Err(disconnect) => return lost(disconnect),
        };
        self.lineage.forget_ended();
        self.node.set_silence_limit(message::mesh_silence_limit(host_timeout));

        let outbox = Outbox::new(&contact);
        let tasks =
            AgentTasks::start(&self.node, &contact, outbox.clone(), host_timeout, self.cache_bytes);
        let keeper = self.copy.clone().map(|folder| {
            let outbox = outbox.clone();
            CopyKeeper::start(folder, move |request| outbox.send(ToCoordinator::Copy(request)))
        });
        block_on(self.keep_in_touch(&contact, &tasks, keeper.as_ref(), &outbox, host_timeout))
            .unwrap_or_else(lost)
    }

    /// Passes the coordinator's messages on to `tasks` and `keeper`, and sends heartbeats.
    async fn keep_in_touch(
        &self,
        contact: &Contact,
        tasks: &AgentTasks,
        keeper: Option<&CopyKeeper>,
        outbox: &Outbox<ToCoordinator>,
        host_timeout: Duration,
    ) -> Result<Parting, Disconnect> {
        // An agent asks no questions, so the coordinator cannot stall on one.
        let mut watchdog = Watchdog::new(Deadlines { silence: host_timeout, stall: Duration::MAX });
        let mut job = JobView::new(self.task_rank.is_some());
        let mut has_asked_to_leave = false;
        let mut heartbeats = interval(HEARTBEAT_INTERVAL);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = heartbeats.tick() => {}
                message = message::receive(contact) => {
                    match message? {
                        ToAgent::Dismiss(outcome) => {
                            return Ok(Parting::Dismissed(outcome.map(|()| job.farewell().into())));
                        }
                        ToAgent::Progress(progress) => job.update(*progress),
                        ToAgent::StandBy => events::emit(Event::StandingBy),
                        ToAgent::Copy(reply) if let Some(keeper) = keeper => keeper.submit(reply),
                        message => tasks.submit(message),
                    }
                    continue;
                }
            }
            let tick = WatchdogTick {
                silence: contact.silence(),
                period: HEARTBEAT_INTERVAL,
                owes_answer: false,
                launcher_is_stopping: self.task_rank.is_some() && self.stop.is_stopped(),
            };
            match watchdog.tick(tick)? {
                Some(SilenceChange::Began) => events::warn(Warning::CoordinatorSilent),
                Some(SilenceChange::Ended) => events::emit(Event::CoordinatorBack),
                None => {}
            }
            // Heartbeats that pile up in an outage would fill QUIC's window and delay its recovery.
            if !watchdog.is_silent() {
                outbox.send(tasks.heartbeat());
            }
            if self.stop.is_stopped() && !has_asked_to_leave {
                has_asked_to_leave = true;
                events::emit(Event::LeavingAfterSave);
                outbox.send(ToCoordinator::StopRequested);
            }
        }
    }
}

fn explain_failed_call(error: motley_transport::Error) -> Error {
    match error {
        motley_transport::Error::Unreachable { .. } => Error::fault(format!(
            "cannot reach the job: {error}. Check that it is running, and that no firewall blocks \
             that port"
        ))
        .with_source(error),
        refusal => refusal.into(),
    }
}
