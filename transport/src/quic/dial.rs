//! Connects to a node at whichever of its addresses works.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use quinn::Endpoint;
use tokio::task::JoinSet;
use tokio::time::{self, Instant, MissedTickBehavior};

use super::config::HANDSHAKE_TIMEOUT;
use super::handshake::{ConnectionPurpose, Greeting, HandshakeError, NodeConnection};
use super::identity::NODE_NAME;
use super::node_id::NodeId;
use crate::{Error, Result};

/// How often a new attempt starts. QUIC's own retries soon grow far apart, and would miss a node that
/// has just come up.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long the other addresses still get after one has refused. A private address may lead to the
/// node of a different job, so one refusal does not settle the matter.
const TIMEOUT_AFTER_REFUSAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Dialer {
    pub endpoint: Endpoint,
    pub greeting: Greeting,
    /// The node to reach. Without one, any node that takes calls will do.
    pub wanted: Option<NodeId>,
}

impl Dialer {
    /// Tries all addresses at once, and keeps the first connection to the right node.
    pub async fn dial(
        &self,
        addresses: &[SocketAddr],
        purpose: ConnectionPurpose,
        timeout: Duration,
    ) -> Result<NodeConnection> {
        let mut attempts = JoinSet::new();
        let mut failures = DialFailures::default();
        let mut deadline = Instant::now() + timeout;
        let mut retries = time::interval(RETRY_INTERVAL);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);

        while !addresses.iter().all(|address| failures.has_refused(address)) {
            tokio::select! {
                biased;
                Some(finished) = attempts.join_next() => {
                    // An attempt that timed out tells nothing about its address.
                    let Ok(Some((address, outcome))) = finished else { continue };
                    match send_purpose(outcome, purpose).await {
                        Ok(connection) => return Ok(connection),
                        Err(failure) => _ = failures.0.insert(address, failure),
                    }
                    if failures.has_refused(&address) {
                        deadline = deadline.min(Instant::now() + TIMEOUT_AFTER_REFUSAL);
                    }
                }
                () = time::sleep_until(deadline) => break,
                _ = retries.tick() => {
                    for &address in addresses {
                        if !failures.has_refused(&address) {
                            let connecting = self.clone().connect(address);
                            let attempt = time::timeout(HANDSHAKE_TIMEOUT, connecting);
                            attempts.spawn(async move { Some((address, attempt.await.ok()?)) });
                        }
                    }
                }
            }
        }
        Err(failures.to_error(addresses))
    }

    async fn connect(self, address: SocketAddr) -> Result<NodeConnection, HandshakeError> {
        let connecting = self.endpoint.connect(address, NODE_NAME);
        let quic = connecting.map_err(|cause| HandshakeError::Broken(cause.to_string()))?.await?;
        let connection = NodeConnection::initiate(quic, &self.greeting).await?;
        let is_right_node = match self.wanted {
            Some(wanted) => connection.peer_greeting.node == wanted,
            None => connection.peer_greeting.takes_calls,
        };
        if !is_right_node {
            return Err(HandshakeError::Broken("another host of the job answers there".into()));
        }
        Ok(connection)
    }
}

async fn send_purpose(
    connected: Result<NodeConnection, HandshakeError>,
    purpose: ConnectionPurpose,
) -> Result<NodeConnection, HandshakeError> {
    let mut connection = connected?;
    connection.send_purpose(purpose).await?;
    Ok(connection)
}

/// The latest failure at each address.
#[derive(Default)]
struct DialFailures(BTreeMap<SocketAddr, HandshakeError>);

impl DialFailures {
    fn has_refused(&self, address: &SocketAddr) -> bool {
        matches!(self.0.get(address), Some(HandshakeError::Refused(_)))
    }

    /// Reports the first refusal, or without one, what happened at each of `addresses`.
    fn to_error(&self, addresses: &[SocketAddr]) -> Error {
        let mut tried = Vec::new();
        for &address in addresses {
            tried.push(match self.0.get(&address) {
                Some(HandshakeError::Refused(cause)) => {
                    return Error::Refused { address, cause: cause.clone() };
                }
                Some(HandshakeError::Broken(cause)) => format!("{address} ({cause})"),
                None => address.to_string(),
            });
        }
        Error::Unreachable { tried: tried.join(", ") }
    }
}
