//! The handshake that follows TLS. It tells each side who the other is, and the called side what the
//! connection is for.
//!
//! Both sides send a [`Greeting`] and check the other's. The caller may have tried several addresses
//! of one node, so it sends its [`ConnectionPurpose`] only on the connection that it keeps.

use std::net::SocketAddr;

use bytes::{Buf, BufMut};
use quinn::{Connection, ConnectionError, RecvStream, SendStream};

use super::node_id::NodeId;

/// Raise this with every change to the handshake, to frames, or to the messages of a collective.
pub(super) const PROTOCOL_VERSION: u32 = 2;
pub(super) const RELEASE_BYTES: usize = 64;

/// The first message in each direction. In every version of the protocol, it must start with the
/// version.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Greeting {
    pub version: u32,
    pub node: NodeId,
    /// Whether the node listens for contacts.
    pub takes_calls: bool,
    pub release: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ConnectionPurpose {
    Contact,
    Measure,
    Mesh(MeshConnectionId),
}

/// Names a connection by its mesh, and by the two ranks that it joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MeshConnectionId {
    pub session: u64,
    pub caller: u32,
    pub called: u32,
}

/// Why a handshake failed. Its text calls the other side "it", and so suits either side.
#[derive(Debug, PartialEq)]
pub(super) enum HandshakeError {
    /// The two nodes do not accept each other, so trying again will not help.
    Refused(String),
    /// Another attempt may succeed.
    Broken(String),
}

/// The two halves of a bidirectional stream.
pub(super) struct BiStream {
    pub send: SendStream,
    pub recv: RecvStream,
}

impl From<(SendStream, RecvStream)> for BiStream {
    fn from((send, recv): (SendStream, RecvStream)) -> Self {
        Self { send, recv }
    }
}

/// An authenticated connection to another node, with its two streams.
pub(super) struct NodeConnection {
    pub peer_greeting: Greeting,
    pub quic: Connection,
    pub messages: BiStream,
    /// This stream carries the handshake before it carries credits.
    pub credits: BiStream,
}

impl NodeConnection {
    /// The caller's side of the greeting.
    pub async fn initiate(quic: Connection, ours: &Greeting) -> Result<Self, HandshakeError> {
        // The peer sees a stream only once bytes arrive on it, or on one that was opened after it.
        // So the greeting goes on the stream that is opened last.
        let messages = quic.open_bi().await?.into();
        let credits = quic.open_bi().await?.into();
        Self::greet(quic, messages, credits, ours).await
    }

    /// The called node's side of the greeting.
    pub async fn respond(quic: Connection, ours: &Greeting) -> Result<Self, HandshakeError> {
        let messages = quic.accept_bi().await?.into();
        let credits = quic.accept_bi().await?.into();
        Self::greet(quic, messages, credits, ours).await
    }

    async fn greet(
        quic: Connection,
        messages: BiStream,
        mut credits: BiStream,
        ours: &Greeting,
    ) -> Result<Self, HandshakeError> {
        credits
            .send
            .write_all(&ours.encode())
            .await
            .map_err(|error| stream_failed(&quic, error))?;
        let version = u32::from_le_bytes(read(&quic, &mut credits.recv).await?);
        let reason = if version == ours.version {
            let theirs = Greeting::decode(version, read(&quic, &mut credits.recv).await?);
            if theirs.release == ours.release {
                return Ok(Self { peer_greeting: theirs, quic, messages, credits });
            }
            format!("it runs {} and this host runs {}", theirs.release, ours.release)
        } else {
            format!("it speaks protocol version {version} and this host version {}", ours.version)
        };
        // The other side needs our greeting to find the same difference, and closing the connection
        // at once would discard it.
        _ = credits.send.finish();
        _ = credits.send.stopped().await;
        Err(HandshakeError::Refused(format!("{reason}. Run one release on all hosts")))
    }

    pub async fn send_purpose(&mut self, purpose: ConnectionPurpose) -> Result<(), HandshakeError> {
        let written = self.credits.send.write_all(&purpose.encode()).await;
        written.map_err(|error| stream_failed(&self.quic, error))
    }

    pub async fn receive_purpose(&mut self) -> Result<ConnectionPurpose, HandshakeError> {
        ConnectionPurpose::decode(read(&self.quic, &mut self.credits.recv).await?)
            .ok_or_else(|| HandshakeError::Refused("it called for an unknown purpose".into()))
    }

    pub fn address(&self) -> SocketAddr {
        canonical(self.quic.remote_address())
    }
}

/// Turns an IPv4-mapped IPv6 address, as a dual-stack socket reports it, back into an IPv4 address.
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

async fn read<const N: usize>(
    quic: &Connection,
    stream: &mut RecvStream,
) -> Result<[u8; N], HandshakeError> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map_err(|error| stream_failed(quic, error))?;
    Ok(bytes)
}

/// Prefers the reason why the connection ended, which a stream's own error leaves out.
fn stream_failed(quic: &Connection, error: impl ToString) -> HandshakeError {
    match quic.close_reason() {
        Some(reason) => reason.into(),
        None => HandshakeError::Broken(error.to_string()),
    }
}

impl From<ConnectionError> for HandshakeError {
    fn from(error: ConnectionError) -> Self {
        const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
        let code = match &error {
            ConnectionError::TransportError(error) => error.code.into(),
            ConnectionError::ConnectionClosed(close) => close.error_code.into(),
            _ => 0,
        };
        if TLS_ALERTS.contains(&code) {
            Self::Refused("its secret is not the one that this host has".into())
        } else {
            Self::Broken(error.to_string())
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
        let node = NodeId(bytes.get_u64_le());
        let takes_calls = bytes.get_u8() != 0;
        let release = String::from_utf8_lossy(bytes).trim_end_matches('\0').into();
        Self { version, node, takes_calls, release }
    }
}

impl ConnectionPurpose {
    fn encode(self) -> Vec<u8> {
        let none = MeshConnectionId { session: 0, caller: 0, called: 0 };
        let (kind, id) = match self {
            Self::Contact => (0, none),
            Self::Measure => (1, none),
            Self::Mesh(id) => (2, id),
        };
        let mut bytes = vec![kind];
        bytes.put_u64_le(id.session);
        bytes.put_u32_le(id.caller);
        bytes.put_u32_le(id.called);
        bytes
    }

    fn decode(bytes: [u8; 17]) -> Option<Self> {
        let mut bytes = &bytes[..];
        let kind = bytes.get_u8();
        let session = bytes.get_u64_le();
        let id =
            MeshConnectionId { session, caller: bytes.get_u32_le(), called: bytes.get_u32_le() };
        [Self::Contact, Self::Measure, Self::Mesh(id)].get(usize::from(kind)).copied()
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
            let mesh = ConnectionPurpose::Mesh(MeshConnectionId { session, caller, called });
            for purpose in [ConnectionPurpose::Contact, ConnectionPurpose::Measure, mesh] {
                let bytes = purpose.encode().try_into().unwrap();
                prop_assert_eq!(ConnectionPurpose::decode(bytes), Some(purpose));
            }
        }

        #[test]
        fn only_known_purposes_decode(bytes: [u8; 17]) {
            prop_assert_eq!(ConnectionPurpose::decode(bytes).is_some(), bytes[0] < 3);
        }
    }
}
