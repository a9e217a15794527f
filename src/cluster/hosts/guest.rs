//! A host that lends its devices to a job. It keeps in touch, whatever its desk is busy with.

use std::net::SocketAddr;
use std::time::Duration;

use motley_transport::{Contact, Node, Ticket};
use tokio::time::{MissedTickBehavior, interval};

use super::addresses::{self, USUAL_PORT};
use super::desk::Desk;
use super::message::{self, HEARTBEAT, Hello, Outbox, ToCoordinator, ToGuest};
use super::{JoinSettings, Offer, ticket};
use crate::cluster::alarm::{Alarm, Change};
use crate::cluster::signals;
use crate::error::{Error, Result};
use crate::threads::runtime;
use crate::{console, faults};

/// How long a guest that was cut off looks for its coordinator again.
const SECOND_CALL: Duration = Duration::from_secs(3);

/// `motley join`. It returns when the job has no more use for this host.
pub fn join(settings: &JoinSettings) -> Result<()> {
    settings.check()?;
    let ticket = ticket::given(&settings.ticket.concat())?;
    let offer = Offer::own(&settings.devices, &settings.memory)?;
    let node = match settings.listen {
        Some(address) => addresses::bind(address, &ticket.secret)?,
        None => addresses::bind_near(
            addresses::for_guest(&ticket.addresses, USUAL_PORT),
            &ticket.secret,
        )?,
    };
    let addresses = addresses::advertised(&settings.advertise, &node)?;
    let visit =
        Visit { node, addresses, ticket, offer, rank: None, cache_bytes: settings.cache_size };
    visit.pay(Duration::from_secs_f64(settings.host_timeout))
}

pub(super) struct Visit {
    pub node: Node,
    pub addresses: Vec<SocketAddr>,
    pub ticket: Ticket,
    pub offer: Offer,
    /// Under a launcher.
    pub rank: Option<usize>,
    pub cache_bytes: u64,
}

/// The outer error is a coordinator that was lost, and the inner one a job that has failed.
type Parting = Result<Result<()>>;

impl Visit {
    pub fn pay(self, patience: Duration) -> Result<()> {
        let call = |patience| runtime().block_on(self.node.call(&self.ticket.addresses, patience));
        let mut contact = call(patience).map_err(|error| match error {
            motley_transport::Error::Unreachable { .. } => Error::fault(format!(
                "cannot reach the job: {error}. Check that it is running, and that no firewall blocks that port"
            )),
            refusal => refusal.into(),
        })?;
        signals::watch()?;
        let coordinator = contact.node();
        loop {
            let lost = match self.stay(contact) {
                Ok(outcome) => {
                    runtime().block_on(self.node.leave());
                    return outcome;
                }
                Err(lost) => lost,
            };
            // This host may have slept, or lost its network, while the job went on.
            let may_return = self.rank.is_none() && !signals::asked();
            match may_return.then(|| call(SECOND_CALL)) {
                Some(Ok(again)) if again.node() == coordinator => contact = again,
                _ => return Err(lost),
            }
            console::warn(format_args!("{lost}. The job is still there, so this host joins again"));
        }
    }

    fn stay(&self, contact: Contact) -> Parting {
        faults::in_phase("in the handshake");
        let (offer, addresses) = (self.offer.clone(), self.addresses.clone());
        runtime()
            .block_on(message::greet(&contact, &Hello { offer, addresses, rank: self.rank }))?;
        let lost =
            |what: String| Error::fault(format!("the coordinator at {} {what}", contact.address()));
        let ToGuest::Welcome { name, coordinator, host_timeout } =
            runtime().block_on(message::hear(&contact)).map_err(lost)?
        else {
            return Err(lost("has not said welcome".into()));
        };
        console::note(format_args!(
            "This is {name} of the job on {coordinator} ({})",
            contact.address()
        ));
        self.node.set_silence_limit(message::silence_limit(host_timeout));

        let outbox = Outbox::new(&contact);
        let desk = Desk::open(self, &contact, outbox.clone(), host_timeout)?;
        runtime()
            .block_on(attend(&contact, &desk, &outbox, host_timeout, self.rank.is_some()))
            .map_err(lost)
    }
}

async fn attend(
    contact: &Contact,
    desk: &Desk,
    outbox: &Outbox<ToCoordinator>,
    host_timeout: Duration,
    is_launched: bool,
) -> Result<Result<()>, String> {
    let (mut heartbeats, mut alarm, mut is_leaving) =
        (interval(HEARTBEAT), Alarm::default(), false);
    heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            _ = heartbeats.tick() => {}
            message = message::hear(contact) => {
                match message? {
                    ToGuest::Dismiss(outcome) => return Ok(outcome),
                    message => desk.take(message),
                }
                continue;
            }
        }
        let silence = contact.silence();
        message::check_silence(silence, host_timeout, is_launched)?;
        match alarm.hear(silence) {
            Some(Change::Raised) => console::warn("the coordinator is silent"),
            Some(Change::Cleared) => console::note("The coordinator is back"),
            None => {}
        }
        // Piled up in an outage, they would fill QUIC's window and put off its recovery.
        if !alarm.is_raised {
            outbox.send(desk.heartbeat());
        }
        if signals::asked() && !std::mem::replace(&mut is_leaving, true) {
            console::note("Leaving once the job has saved. Another Ctrl-C quits at once");
            outbox.send(ToCoordinator::Signalled);
        }
    }
}
