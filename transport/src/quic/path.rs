//! Measures the delay and the bandwidth to another host, which echoes what it is sent.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::contact::Contact;
use crate::{Error, Result, Tag};

const TAG: Tag = Tag { channel: 0, round: 0, index: 0 };
/// The delay is the shortest of this many round trips.
const ROUND_TRIPS: usize = 3;
/// Echoes double in size until one takes long enough to time, or has the largest size.
const MIN_ECHO_BYTES: usize = 32 << 10;
const MAX_ECHO_BYTES: usize = 8 << 20;
const MIN_ECHO_TIME: Duration = Duration::from_millis(200);
/// Some paths carry a handshake but lose all larger packets, so that no echo ever comes.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(60);

/// What [`Node::measure`](crate::Node::measure) found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Path {
    /// The address that answered first.
    pub address: SocketAddr,
    /// The time that an empty message takes there and back.
    pub round_trip: Duration,
    /// The rate at which a long message travels, averaged over both directions.
    pub bytes_per_second: f64,
}

/// The caller's side of a measurement.
pub(super) async fn measure(contact: &Contact) -> Result<Path> {
    if let Ok(Ok(path)) = tokio::time::timeout(MEASURE_TIMEOUT, time_echoes(contact)).await {
        return Ok(path);
    }
    let tried = format!("{} (it answers, but no data gets through)", contact.address());
    Err(Error::Unreachable { tried })
}

async fn time_echoes(contact: &Contact) -> Result<Path> {
    let mut round_trip = Duration::MAX;
    for _ in 0..ROUND_TRIPS {
        round_trip = round_trip.min(time_echo(contact, 0).await?);
    }
    let mut bytes = MIN_ECHO_BYTES;
    let mut bytes_per_second = 0.0;
    loop {
        let elapsed = time_echo(contact, bytes).await?;
        // A short echo may be nearly all delay, and what is left of it mere noise. So no more than
        // half of its time is put down to the delay.
        let sending = elapsed.saturating_sub(round_trip).max(elapsed / 2);
        bytes_per_second = f64::max(bytes_per_second, 2.0 * bytes as f64 / sending.as_secs_f64());
        if bytes >= MAX_ECHO_BYTES || elapsed >= MIN_ECHO_TIME + 4 * round_trip {
            return Ok(Path { address: contact.address(), round_trip, bytes_per_second });
        }
        bytes *= 2;
    }
}

async fn time_echo(contact: &Contact, bytes: usize) -> Result<Duration> {
    let payload = Bytes::from(vec![0; bytes]);
    let start = Instant::now();
    contact.link().send(TAG, payload).await?;
    contact.link().recv(TAG).await.map(|_| start.elapsed())
}

/// The other side of a measurement. It sends every message back until the caller leaves.
pub(super) async fn echo(contact: Contact) -> Result<()> {
    loop {
        contact.link().send(TAG, contact.link().recv(TAG).await?).await?;
    }
}
