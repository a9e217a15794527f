//! The coordinator's open port, through which hosts come in at any time.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use motley_transport::{Calls, Contact, Node, Secret, Ticket};

use super::addresses::{self, EVERY_INTERFACE, USUAL_PORT};
use super::message::{self, HEARTBEAT, Hello};
use super::peer::{Deadlines, Peer};
use super::ticket;
use crate::cluster::{JobSettings, Settings, signals};
use crate::console;
use crate::error::{Error, Result};
use crate::threads::{lock, runtime};

/// A caller that says nothing for this long is named and dropped.
const HELLO_LIMIT: Duration = Duration::from_secs(4);
/// Strangers must not be able to fill a log.
const MOST_REPORTED_REFUSALS: usize = 100;

pub struct Door {
    /// How many a launcher has started, or 0.
    pub tasks: usize,
    node: Node,
    deadlines: Deadlines,
    guests: Mutex<Guests>,
}

#[derive(Default)]
struct Guests {
    admitted: usize,
    present: Vec<Arc<Peer>>,
    /// Those of them that the roster has yet to see.
    new: Vec<Arc<Peer>>,
    /// How the job has ended.
    outcome: Option<Result<()>>,
}

impl Door {
    /// Listens, and writes the ticket to `file`. A resumed run keeps its ticket good.
    pub fn invite(settings: &JobSettings, file: &Path) -> Result<Arc<Self>> {
        let wanted = &settings.hosts;
        let earlier = (settings.resume && file.exists())
            .then(|| ticket::read(file))
            .transpose()
            .map_err(|_| {
                Error::input(format!(
                    "{} is unreadable. Delete it, and give the other hosts the new one",
                    file.display()
                ))
            })?;
        let secret = wanted.secret()?.or(earlier.as_ref().map(|ticket| ticket.secret.clone()));
        let secret = secret.unwrap_or_else(Secret::generate);

        let earlier = earlier.filter(|_| wanted.advertise.is_empty());
        let earlier_port =
            earlier.and_then(|ticket| ticket.addresses.first().map(SocketAddr::port));
        let ip = wanted.listen.map_or(EVERY_INTERFACE, |address| address.ip());
        let at = |port| SocketAddr::new(ip, port);
        let node = match (wanted.listen.map(|address| address.port()), earlier_port) {
            (Some(0) | None, Some(port)) => addresses::bind_near(at(port), &secret),
            (Some(port), _) => addresses::bind(at(port), &secret),
            (None, None) => addresses::bind_near(at(USUAL_PORT), &secret),
        };
        let node =
            node.map_err(|error| Error::input(format!("{error}. Choose another --listen")))?;
        let addresses = addresses::advertised(&wanted.advertise, &node)?;
        let shown: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
        console::note(format_args!("Hosts can join at UDP {}", shown.join(", ")));

        let door = Self::open(node, &settings.training, 0);
        ticket::publish(&Ticket::new(secret, addresses), file).map(|()| door)
    }

    pub(super) fn open(node: Node, settings: &Settings, tasks: usize) -> Arc<Self> {
        let (host, stall) = (settings.host_patience(), Duration::from_secs(settings.stall_timeout));
        node.set_silence_limit(message::silence_limit(host));
        let (calls, deadlines) = (node.listen(), Deadlines { host, stall });
        let door = Arc::new(Self { tasks, node, deadlines, guests: Mutex::default() });
        runtime().spawn(door.clone().answer(calls));
        door
    }

    async fn answer(self: Arc<Self>, mut calls: Calls) {
        let mut reported = HashSet::new();
        while let Some(call) = calls.next().await {
            match call {
                Ok(contact) => _ = tokio::spawn(self.clone().admit(contact)),
                Err(motley_transport::Error::Refused { address, cause, .. })
                    if reported.len() < MOST_REPORTED_REFUSALS
                        && reported.insert((address.ip(), cause.clone())) =>
                {
                    console::warn(format_args!("a caller at {address} was refused: {cause}"));
                }
                Err(_) => {}
            }
        }
    }

    async fn admit(self: Arc<Self>, contact: Contact) {
        let hello: Hello = loop {
            match tokio::time::timeout(HEARTBEAT, message::hear(&contact)).await {
                Ok(Ok(hello)) => break hello,
                // A guest of an earlier coordinator has looked in, and gone.
                Ok(Err(_)) => return,
                Err(_) if contact.silence() < HELLO_LIMIT => {}
                Err(_) => {
                    let address = contact.address();
                    return console::warn(format_args!(
                        "a host at {address} went silent in the handshake"
                    ));
                }
            }
        };
        let mut guests = lock(&self.guests);
        guests.admitted += 1;
        let peer = Peer::welcome(guests.admitted, hello, (&self.node, contact), self.deadlines);
        guests.present.retain(|peer| peer.check().is_ok());
        match &guests.outcome {
            Some(outcome) => peer.dismiss(outcome.clone()),
            None => {
                guests.present.push(peer.clone());
                guests.new.push(peer);
            }
        }
    }

    pub(super) fn arrivals(&self) -> Vec<Arc<Peer>> {
        std::mem::take(&mut lock(&self.guests).new)
    }

    /// Tells every guest how the job has ended.
    pub fn close(&self, failure: Option<&Error>) {
        let ended = |error: &Error| match self.tasks == 0 && signals::asked() {
            // The coordinator's advice on resuming is not for `motley join`.
            true => Error::other("interrupted. If it is resumed, the same ticket joins it again"),
            false => error.clone(),
        };
        let outcome = failure.map_or(Ok(()), |error| Err(ended(error).within("the job has ended")));
        let mut guests = lock(&self.guests);
        guests.present.drain(..).for_each(|peer| peer.dismiss(outcome.clone()));
        guests.outcome = Some(outcome);
        let are_on_their_way = guests.admitted + 1 < self.tasks;
        drop(guests);
        if are_on_their_way {
            // Tasks start moments apart, and the late ones would otherwise wait for minutes.
            std::thread::sleep(HELLO_LIMIT);
        }
        runtime().block_on(self.node.clone().leave());
    }
}
