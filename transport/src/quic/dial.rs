//! Reaching a node at whichever of its addresses works.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until, timeout};

use super::handshake::{Failure, Line, Purpose};
use super::identity::NODE_NAME;
use super::tuning::HANDSHAKE_LIMIT;
use super::{Node, NodeId};
use crate::{Error, Result};

/// QUIC's own retries soon grow far apart, and would miss a node that has just come up.
const REDIAL: Duration = Duration::from_secs(2);
/// A private address may lead to another job altogether, so after a refusal the others get this long.
const SECOND_OPINION: Duration = Duration::from_secs(2);

impl Node {
    /// Tries all addresses at once, and keeps the first at which the `wanted` node answers, or
    /// without one, a node that takes calls.
    pub(super) async fn dial(
        &self,
        addresses: &[SocketAddr],
        wanted: Option<NodeId>,
        purpose: Purpose,
        patience: Duration,
    ) -> Result<Line> {
        let (mut attempts, mut failures) = (JoinSet::new(), BTreeMap::new());
        let (mut deadline, mut redial) = (Instant::now() + patience, interval(REDIAL));
        redial.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let is_refused = |failure: Option<&_>| matches!(failure, Some(Failure::Refused(_)));

        while !addresses.iter().all(|address| is_refused(failures.get(address))) {
            tokio::select! {
                biased;
                Some(finished) = attempts.join_next() => {
                    let Ok(Ok((address, outcome))) = finished else { continue };
                    let failure = match outcome {
                        Ok::<Line, _>(mut line) => match line.give(purpose).await {
                            Ok(()) => return Ok(line),
                            Err(failure) => failure,
                        },
                        Err(failure) => failure,
                    };
                    if is_refused(Some(&failure)) {
                        deadline = deadline.min(Instant::now() + SECOND_OPINION);
                    }
                    failures.insert(address, failure);
                }
                () = sleep_until(deadline) => break,
                _ = redial.tick() => {
                    for &address in addresses.iter().filter(|&at| !is_refused(failures.get(at))) {
                        let attempt = self.clone().attempt(address, wanted);
                        attempts.spawn(timeout(HANDSHAKE_LIMIT, async move { (address, attempt.await) }));
                    }
                }
            }
        }
        Err(why_not(addresses, &failures))
    }

    async fn attempt(self, address: SocketAddr, wanted: Option<NodeId>) -> Result<Line, Failure> {
        let connecting = self.endpoint.connect(address, NODE_NAME);
        let connection = connecting.map_err(|cause| Failure::Broken(cause.to_string()))?.await?;
        let line = Line::initiate(connection, &self.switchboard.greeting()).await?;
        match wanted.map_or(line.theirs.takes_calls, |wanted| wanted == line.theirs.node) {
            true => Ok(line),
            false => Err(Failure::Broken("another host of the job answers there".into())),
        }
    }
}

fn why_not(addresses: &[SocketAddr], failures: &BTreeMap<SocketAddr, Failure>) -> Error {
    let mut tried = Vec::new();
    for &address in addresses {
        tried.push(match failures.get(&address) {
            Some(Failure::Refused(cause)) => {
                return Error::Refused { address, cause: cause.clone() };
            }
            Some(Failure::Broken(cause)) => format!("{address} ({cause})"),
            None => address.to_string(),
        });
    }
    Error::Unreachable { tried: tried.join(", ") }
}
