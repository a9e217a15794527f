//! Answers whoever calls a node, and hands each connection to what it is for.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use quinn::{Endpoint, Incoming};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::handshake::{Failure, Greeting, Line, Purpose, Wire, canonical};
use super::silence::Gauge;
use super::tuning::{HANDSHAKE_LIMIT, SILENCE_LIMIT};
use super::{Contact, path};
use crate::{Error, Result, lock};

/// Beyond this many handshakes at once, a caller must first prove that its address is its own.
const UNPROVEN_HANDSHAKES: usize = 64;
/// Beyond this many it is ignored, and QUIC makes it call again.
const MOST_HANDSHAKES: usize = 512;

pub(super) struct Switchboard {
    greeting: Greeting,
    pub silence_limit: Gauge,
    pub calls: Mutex<Option<mpsc::Sender<Result<Contact>>>>,
    /// Connections of a mesh that this node has yet to ask for.
    parked: Mutex<HashMap<Wire, Line>>,
    arrival: Notify,
}

impl Switchboard {
    pub fn new(greeting: Greeting) -> Self {
        let (silence_limit, calls, parked, arrival) = <(Gauge, _, _, _)>::default();
        silence_limit.set(SILENCE_LIMIT);
        Self { greeting, silence_limit, calls, parked, arrival }
    }

    pub fn greeting(&self) -> Greeting {
        Greeting { takes_calls: lock(&self.calls).is_some(), ..self.greeting.clone() }
    }

    /// Handshakes run side by side, so a caller that stalls or is refused holds up nobody.
    pub async fn answer(self: Arc<Self>, endpoint: Endpoint) {
        let mut handshakes = JoinSet::new();
        while let Some(incoming) = endpoint.accept().await {
            while handshakes.try_join_next().is_some() {}
            if handshakes.len() >= MOST_HANDSHAKES {
                incoming.ignore();
            } else if handshakes.len() >= UNPROVEN_HANDSHAKES
                && !incoming.remote_address_validated()
            {
                _ = incoming.retry();
            } else {
                handshakes.spawn(timeout(HANDSHAKE_LIMIT, self.clone().admit(incoming)));
            }
        }
    }

    async fn admit(self: Arc<Self>, incoming: Incoming) {
        let address = canonical(incoming.remote_address());
        let handshake = async {
            let mut line = Line::respond(incoming.await?, &self.greeting()).await?;
            line.purpose().await.map(|purpose| (purpose, line))
        };
        let contact = |line| Contact::new(line, &self.silence_limit);
        let calls = || lock(&self.calls).clone();
        match handshake.await {
            Ok((Purpose::Contact, line)) => {
                if let Some(calls) = calls() {
                    _ = calls.send(Ok(contact(line))).await;
                }
            }
            Ok((Purpose::Measure, line)) => _ = tokio::spawn(path::echo(contact(line))),
            Ok((Purpose::Mesh(wire), line)) => {
                lock(&self.parked).insert(wire, line);
                self.arrival.notify_waiters();
            }
            // Strangers may go unreported when they come in crowds.
            Err(Failure::Refused(cause)) => {
                if let Some(calls) = calls() {
                    _ = calls.try_send(Err(Error::Refused { address, cause }));
                }
            }
            Err(Failure::Broken(_)) => {}
        }
    }

    pub fn forget_sessions_before(&self, session: u64) {
        lock(&self.parked).retain(|wire, _| wire.session >= session);
    }

    pub async fn take(&self, wire: Wire) -> Line {
        loop {
            let arrival = pin!(self.arrival.notified());
            if let Some(line) = lock(&self.parked).remove(&wire) {
                return line;
            }
            arrival.await;
        }
    }
}
