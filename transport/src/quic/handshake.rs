//! From a TLS connection to a peer of known rank that speaks our version.

use bytes::{Buf, BufMut};
use quinn::{Connection, ReadError, ReadExactError, RecvStream, SendStream, VarInt};
use rustls::pki_types::CertificateDer;

use super::identity;

/// Raised with every change to frames, to credits, or to the messages of a collective.
pub(super) const PROTOCOL_VERSION: u32 = 1;

/// Why a handshake failed, in words for the user.
pub(super) type Refusal = Box<dyn std::error::Error + Send + Sync>;

/// The first bytes that each side sends. Every version must keep this layout.
#[derive(Clone, Copy)]
pub(super) struct Hello {
    pub version: u32,
    pub rank: usize,
}

/// An authenticated connection and its two streams.
pub(super) struct Peer {
    pub rank: usize,
    pub connection: Connection,
    pub messages: (SendStream, RecvStream),
    pub credits: (SendStream, RecvStream),
}

/// The side that dialled. TLS has checked the peer's certificate against the rank dialled.
pub(super) async fn initiate(connection: Connection, ours: Hello) -> Result<Peer, Refusal> {
    // A stream appears at the peer with its first byte or a later stream's, so greet on the last.
    let messages = connection.open_bi().await?;
    let mut credits = connection.open_bi().await?;
    ours.write(&mut credits.0).await?;
    let theirs = Hello::read(&mut credits.1).await?;
    check(&connection, ours, theirs)?;
    Ok(Peer { rank: theirs.rank, connection, messages, credits })
}

/// The side that was dialled.
pub(super) async fn respond(connection: Connection, ours: Hello) -> Result<Peer, Refusal> {
    let messages = connection.accept_bi().await?;
    let mut credits = connection.accept_bi().await?;
    let theirs = Hello::read(&mut credits.1).await?;
    check(&connection, ours, theirs)?;
    ours.write(&mut credits.0).await?;
    Ok(Peer { rank: theirs.rank, connection, messages, credits })
}

/// Accepts the peer, or tells it why not.
fn check(connection: &Connection, ours: Hello, theirs: Hello) -> Result<(), Refusal> {
    let reason = if theirs.version != ours.version {
        format!(
            "rank {} speaks protocol version {} and rank {} version {}; run one release on both",
            ours.rank, ours.version, theirs.rank, theirs.version
        )
    } else if !is_certified(connection, theirs.rank) {
        format!("the certificate shown was not issued to rank {}", theirs.rank)
    } else {
        return Ok(());
    };
    connection.close(VarInt::default(), reason.as_bytes());
    Err(reason.into())
}

fn is_certified(connection: &Connection, rank: usize) -> bool {
    let chain = connection.peer_identity().and_then(|any| any.downcast().ok());
    chain.is_some_and(|chain: Box<Vec<CertificateDer<'static>>>| {
        chain.first().is_some_and(|certificate| identity::belongs_to(certificate, rank))
    })
}

impl Hello {
    async fn write(self, stream: &mut SendStream) -> Result<(), Refusal> {
        let mut bytes = Vec::new();
        bytes.put_u32_le(self.version);
        bytes.put_u32_le(self.rank.try_into()?);
        stream.write_all(&bytes).await.map_err(|error| match error {
            quinn::WriteError::ConnectionLost(cause) => cause.into(),
            other => other.into(),
        })
    }

    async fn read(stream: &mut RecvStream) -> Result<Self, Refusal> {
        let mut bytes = [0; 8];
        // quinn's own text for a lost connection leaves out the peer's reason.
        stream.read_exact(&mut bytes).await.map_err(|error| match error {
            ReadExactError::ReadError(ReadError::ConnectionLost(cause)) => Refusal::from(cause),
            other => other.into(),
        })?;
        let mut bytes = &bytes[..];
        Ok(Self { version: bytes.get_u32_le(), rank: bytes.get_u32_le() as usize })
    }
}
