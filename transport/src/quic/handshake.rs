//! From a TLS connection to a known node of our own release, and what it has called for.
//!
//! Both sides send a [`Greeting`] and judge the other's. The caller may have tried several addresses
//! of one node, so it gives its [`Purpose`] only on the connection that it keeps.

use std::net::SocketAddr;

use bytes::{Buf, BufMut};
use quinn::{Connection, ConnectionError, RecvStream, SendStream};

use super::NodeId;

/// Raised with every change to the handshake, to frames, or to the messages of a collective.
pub(super) const PROTOCOL_VERSION: u32 = 1;
pub(super) const RELEASE_BYTES: usize = 64;

/// Every version of the protocol must start it with the version.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Greeting {
    pub version: u32,
    pub node: NodeId,
    pub takes_calls: bool,
    pub release: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    Contact,
    Measure,
    Mesh(Wire),
}

/// One connection of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Wire {
    pub session: u64,
    pub caller: u32,
    pub called: u32,
}

/// Why a handshake failed, in words that are true on both sides.
#[derive(Debug, PartialEq)]
pub(super) enum Failure {
    /// Trying again will not help.
    Refused(String),
    Broken(String),
}

/// An authenticated connection and its two streams.
pub(super) struct Line {
    pub theirs: Greeting,
    pub connection: Connection,
    pub messages: (SendStream, RecvStream),
    pub credits: (SendStream, RecvStream),
}

impl Line {
    pub async fn initiate(connection: Connection, ours: &Greeting) -> Result<Self, Failure> {
        // A stream appears at the peer with its first byte or a later stream's, so greet on the last.
        let streams = (connection.open_bi().await?, connection.open_bi().await?);
        Self::greet(connection, streams, ours).await
    }

    pub async fn respond(connection: Connection, ours: &Greeting) -> Result<Self, Failure> {
        let streams = (connection.accept_bi().await?, connection.accept_bi().await?);
        Self::greet(connection, streams, ours).await
    }

    async fn greet(
        connection: Connection,
        (messages, mut credits): ((SendStream, RecvStream), (SendStream, RecvStream)),
        ours: &Greeting,
    ) -> Result<Self, Failure> {
        credits.0.write_all(&ours.encode()).await.map_err(|error| ended(&connection, error))?;
        let version = u32::from_le_bytes(read(&connection, &mut credits.1).await?);
        let reason = if version == ours.version {
            let theirs = Greeting::decode(version, read(&connection, &mut credits.1).await?);
            if theirs.release == ours.release {
                return Ok(Self { theirs, connection, messages, credits });
            }
            format!("it runs {} and this host runs {}", theirs.release, ours.release)
        } else {
            format!("it speaks protocol version {version} and this host version {}", ours.version)
        };
        // Hanging up would discard our greeting, from which the other side learns the same.
        _ = credits.0.finish();
        _ = credits.0.stopped().await;
        Err(Failure::Refused(format!("{reason}. Run one release on all hosts")))
    }

    pub async fn give(&mut self, purpose: Purpose) -> Result<(), Failure> {
        let written = self.credits.0.write_all(&purpose.encode()).await;
        written.map_err(|error| ended(&self.connection, error))
    }

    pub async fn purpose(&mut self) -> Result<Purpose, Failure> {
        Purpose::decode(read(&self.connection, &mut self.credits.1).await?)
            .ok_or_else(|| Failure::Refused("it called for an unknown purpose".into()))
    }

    pub fn address(&self) -> SocketAddr {
        canonical(self.connection.remote_address())
    }
}

/// A socket for both families sees IPv4 addresses in IPv6's form.
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

async fn read<const N: usize>(
    connection: &Connection,
    stream: &mut RecvStream,
) -> Result<[u8; N], Failure> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map_err(|error| ended(connection, error))?;
    Ok(bytes)
}

/// A stream's own error leaves out why its connection ended.
fn ended(connection: &Connection, error: impl ToString) -> Failure {
    connection.close_reason().map_or_else(|| Failure::Broken(error.to_string()), Failure::from)
}

impl From<ConnectionError> for Failure {
    fn from(error: ConnectionError) -> Self {
        const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
        let code = match &error {
            ConnectionError::TransportError(error) => error.code.into(),
            ConnectionError::ConnectionClosed(close) => close.error_code.into(),
            _ => 0,
        };
        match TLS_ALERTS.contains(&code) {
            true => Self::Refused("its secret is not the one that this host has".into()),
            false => Self::Broken(error.to_string()),
        }
    }
}

impl Greeting {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.put_u32_le(self.version);
        bytes.put_u64_le(self.node.0);
        bytes.put_u8(self.takes_calls.into());
        bytes.extend(self.release.bytes().chain(std::iter::repeat(0)).take(RELEASE_BYTES));
        bytes
    }

    fn decode(version: u32, bytes: [u8; 9 + RELEASE_BYTES]) -> Self {
        let mut bytes = &bytes[..];
        let (node, takes_calls) = (NodeId(bytes.get_u64_le()), bytes.get_u8() != 0);
        let release = String::from_utf8_lossy(bytes).trim_end_matches('\0').into();
        Self { version, node, takes_calls, release }
    }
}

impl Purpose {
    fn encode(self) -> Vec<u8> {
        let none = Wire { session: 0, caller: 0, called: 0 };
        let (kind, wire) = match self {
            Self::Contact => (0, none),
            Self::Measure => (1, none),
            Self::Mesh(wire) => (2, wire),
        };
        let mut bytes = vec![kind];
        bytes.put_u64_le(wire.session);
        bytes.put_u32_le(wire.caller);
        bytes.put_u32_le(wire.called);
        bytes
    }

    fn decode(bytes: [u8; 17]) -> Option<Self> {
        let mut bytes = &bytes[..];
        let (kind, session) = (bytes.get_u8(), bytes.get_u64_le());
        let wire = Wire { session, caller: bytes.get_u32_le(), called: bytes.get_u32_le() };
        [Self::Contact, Self::Measure, Self::Mesh(wire)].get(usize::from(kind)).copied()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn greetings_and_purposes_survive_the_wire(
            (node, takes_calls, session, caller, called) in any::<(u64, bool, u64, u32, u32)>(),
            release in vec(b' '..b'~', 0..=RELEASE_BYTES),
        ) {
            let release = String::from_utf8(release).unwrap();
            let greeting = Greeting { version: 7, node: NodeId(node), takes_calls, release };
            let bytes = greeting.encode();
            prop_assert_eq!(Greeting::decode(7, bytes[4..].try_into().unwrap()), greeting);
            let mesh = Purpose::Mesh(Wire { session, caller, called });
            for purpose in [Purpose::Contact, Purpose::Measure, mesh] {
                prop_assert_eq!(Purpose::decode(purpose.encode().try_into().unwrap()), Some(purpose));
            }
        }

        #[test]
        fn only_known_purposes_decode(bytes: [u8; 17]) {
            prop_assert_eq!(Purpose::decode(bytes).is_some(), bytes[0] < 3);
        }
    }
}
