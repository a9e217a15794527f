//! Accepts the connections that other nodes make, and hands each to whatever it is for.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use quinn::{Endpoint, Incoming};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::config::{DEFAULT_SILENCE_LIMIT, HANDSHAKE_TIMEOUT};
use super::contact::{Calls, Contact};
use super::handshake::{
    ConnectionPurpose, Greeting, HandshakeError, MeshConnectionId, NodeConnection, canonical,
};
use super::path;
use super::silence::SharedDuration;
use crate::{Error, Result, lock};

/// Beyond this many handshakes at once, a caller must first prove that its address is its own.
const MAX_UNVALIDATED_HANDSHAKES: usize = 64;
/// Beyond this many handshakes at once, a caller is ignored, and QUIC makes it try again.
const MAX_HANDSHAKES: usize = 512;
/// How many callers may wait for [`Calls::next`].
const CALL_BACKLOG: usize = 64;

pub(super) struct Acceptor {
    greeting: Greeting,
    pub silence_limit: SharedDuration,
    /// Where new contacts go, once the node listens for them.
    calls: Mutex<Option<mpsc::Sender<Result<Contact>>>>,
    /// The connections for a mesh that have arrived before this node asked for them.
    unclaimed: Mutex<HashMap<MeshConnectionId, NodeConnection>>,
    /// Signals each addition to `unclaimed`.
    arrival: Notify,
}

impl Acceptor {
    pub fn new(greeting: Greeting) -> Self {
        let silence_limit = SharedDuration::default();
        silence_limit.set(DEFAULT_SILENCE_LIMIT);
        Self {
            greeting,
            silence_limit,
            calls: Mutex::default(),
            unclaimed: Mutex::default(),
            arrival: Notify::new(),
        }
    }

    pub fn greeting(&self) -> Greeting {
        Greeting { takes_calls: lock(&self.calls).is_some(), ..self.greeting.clone() }
    }

    pub fn listen(&self) -> Calls {
        let (sender, receiver) = mpsc::channel(CALL_BACKLOG);
        *lock(&self.calls) = Some(sender);
        Calls(receiver)
    }

    /// Handshakes run side by side, so a caller that stalls or is refused holds up nobody.
    pub async fn run(self: Arc<Self>, endpoint: Endpoint) {
        let mut handshakes = JoinSet::new();
        while let Some(incoming) = endpoint.accept().await {
            while handshakes.try_join_next().is_some() {}
            if handshakes.len() >= MAX_HANDSHAKES {
                incoming.ignore();
            } else if handshakes.len() >= MAX_UNVALIDATED_HANDSHAKES
                && !incoming.remote_address_validated()
            {
                _ = incoming.retry();
            } else {
                handshakes.spawn(timeout(HANDSHAKE_TIMEOUT, self.clone().accept(incoming)));
            }
        }
    }

    async fn accept(self: Arc<Self>, incoming: Incoming) {
        let address = canonical(incoming.remote_address());
        let handshake = async {
            let mut connection = NodeConnection::respond(incoming.await?, &self.greeting()).await?;
            connection.receive_purpose().await.map(|purpose| (purpose, connection))
        };
        let contact = |connection| Contact::new(connection, &self.silence_limit);
        let calls = || lock(&self.calls).clone();
        match handshake.await {
            Ok((ConnectionPurpose::Contact, connection)) => {
                if let Some(calls) = calls() {
                    _ = calls.send(Ok(contact(connection))).await;
                }
            }
            Ok((ConnectionPurpose::Measure, connection)) => {
                tokio::spawn(path::echo(contact(connection)));
            }
            Ok((ConnectionPurpose::Mesh(id), connection)) => {
                lock(&self.unclaimed).insert(id, connection);
                self.arrival.notify_waiters();
            }
            // A refusal is not reported if the backlog is full, so that many of them block nothing.
            Err(HandshakeError::Refused(cause)) => {
                if let Some(calls) = calls() {
                    _ = calls.try_send(Err(Error::Refused { address, cause }));
                }
            }
            Err(HandshakeError::Broken(_)) => {}
        }
    }

    pub fn forget_sessions_before(&self, session: u64) {
        lock(&self.unclaimed).retain(|id, _| id.session >= session);
    }

    /// Waits until another node has made this connection of a mesh, and takes it.
    pub async fn claim(&self, id: MeshConnectionId) -> NodeConnection {
        loop {
            let arrival = pin!(self.arrival.notified());
            if let Some(connection) = lock(&self.unclaimed).remove(&id) {
                return connection;
            }
            arrival.await;
        }
    }
}
