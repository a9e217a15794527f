//! A run's status as its coordinator puts it together, and as anyone with its ticket asks for it.

use std::sync::Arc;
use std::time::Duration;

use motley_transport::Ticket;

use super::message::{self, Greeting};
use super::offer::{Machine, Offer};
use super::peer::{COORDINATOR_ID, Peer};
use super::{addresses, ticket};
use crate::error::{Error, Result};
use crate::status::{HostState, HostStatus, RunState, Status, StatusBoard};
use crate::threads::block_on;

/// How long the coordinator gets to take the call, and then again to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

/// `own` is the coordinator's offer, once it has looked at its devices.
pub(super) fn assemble(board: &StatusBoard, own: Option<&Offer>, peers: &[Arc<Peer>]) -> Status {
    let progress = board.progress();
    let workers = board.workers_on(COORDINATOR_ID);
    let coordinator = HostStatus {
        name: format!("coordinator ({})", Machine::own().name),
        state: match progress.state {
            _ if !workers.is_empty() => HostState::Working,
            RunState::Training => HostState::StandingBy,
            _ => HostState::Waiting,
        },
        devices: own.map(Offer::device_names).unwrap_or_default(),
        workers,
        copied_step: None,
    };
    let others = peers.iter().filter(|peer| peer.is_present()).map(|peer| HostStatus {
        name: peer.name.clone(),
        state: peer.host_state(),
        devices: peer.offer.device_names(),
        workers: board.workers_on(peer.id),
        copied_step: peer.copied_step(),
    });
    Status { progress, hosts: [coordinator].into_iter().chain(others).collect() }
}

/// Asks the coordinator of a run. `ticket` is given as to `motley join`.
pub fn ask_status(ticket: &str) -> Result<Status> {
    let Ticket { secret, addresses, .. } = ticket::given(ticket)?;
    // Any free port, since the usual one belongs to the hosts on this machine.
    let node = addresses::bind(addresses::for_agent(&addresses, 0), &secret)?;
    block_on(async {
        let contact = node.call(&addresses, ANSWER_TIMEOUT).await.map_err(explain_failed_call)?;
        message::greet(&contact, &Greeting::AskStatus).await?;
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, message::receive(&contact)).await;
        let failed = |how: &dyn std::fmt::Display| {
            Error::fault(format!("the coordinator at {} {how}", contact.address()))
        };
        let status = match answer {
            Ok(status) => status.map_err(|disconnect| failed(&disconnect))?,
            Err(_) => return Err(failed(&"has taken the call, but does not answer")),
        };
        drop(contact);
        node.leave().await;
        Ok(status)
    })
}

fn explain_failed_call(error: motley_transport::Error) -> Error {
    match error {
        motley_transport::Error::Unreachable { .. } => Error::fault(format!(
            "cannot reach the job: {error}. It has ended, is still preparing to resume, or is \
             behind a firewall. Its run folder tells which"
        ))
        .with_source(error),
        refusal => refusal.into(),
    }
}
