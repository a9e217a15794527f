//! Finding a way to another host, and how fast it is.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::handshake::Purpose;
use super::{Contact, Node, NodeId};
use crate::{Error, Result, Tag};

const TAG: Tag = Tag { channel: 0, round: 0, index: 0 };
const ROUND_TRIPS: usize = 3;
/// Echoes double from the first size until one takes long enough, or has the last.
const ECHO_BYTES: [usize; 2] = [32 << 10, 8 << 20];
const LONG_ENOUGH: Duration = Duration::from_millis(200);
/// Some paths carry a handshake and nothing larger.
const ECHO_LIMIT: Duration = Duration::from_secs(60);

/// What [`Node::measure`] found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Path {
    /// The address that answered first.
    pub address: SocketAddr,
    /// Of an empty message.
    pub round_trip: Duration,
    /// Over both directions.
    pub bytes_per_second: f64,
}

impl Node {
    /// Looks for `node` at `addresses` for up to `patience`, and then times the way there and back.
    pub async fn measure(
        &self,
        node: NodeId,
        addresses: &[SocketAddr],
        patience: Duration,
    ) -> Result<Path> {
        let line = self.dial(addresses, Some(node), Purpose::Measure, patience).await?;
        let contact = Contact::new(line, &self.switchboard.silence_limit);
        let tried = format!("{} (it answers, but no data gets through)", contact.address());
        let timed = tokio::time::timeout(ECHO_LIMIT, time(&contact)).await;
        timed.ok().and_then(Result::ok).ok_or(Error::Unreachable { tried })
    }
}

async fn time(contact: &Contact) -> Result<Path> {
    let there_and_back = async |bytes: usize| -> Result<Duration> {
        let (payload, start) = (Bytes::from(vec![0; bytes]), Instant::now());
        contact.link().send(TAG, payload).await?;
        contact.link().recv(TAG).await.map(|_| start.elapsed())
    };
    let mut round_trip = Duration::MAX;
    for _ in 0..ROUND_TRIPS {
        round_trip = round_trip.min(there_and_back(0).await?);
    }
    let (mut bytes, mut bytes_per_second) = (ECHO_BYTES[0], 0.0);
    loop {
        let took = there_and_back(bytes).await?;
        // A short echo may be all delay, and its rate nothing but noise.
        let sending = took.saturating_sub(round_trip).max(took / 2);
        bytes_per_second = f64::max(bytes_per_second, 2.0 * bytes as f64 / sending.as_secs_f64());
        if bytes >= ECHO_BYTES[1] || took >= LONG_ENOUGH + 4 * round_trip {
            return Ok(Path { address: contact.address(), round_trip, bytes_per_second });
        }
        bytes *= 2;
    }
}

pub(super) async fn echo(contact: Contact) -> Result<()> {
    loop {
        contact.link().send(TAG, contact.link().recv(TAG).await?).await?;
    }
}
