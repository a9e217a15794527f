//! The message that tells a peer that the mesh is closed, and why.
//!
//! QUIC's own close frame will not do. It is not retransmitted, and quinn holds it back while
//! unsent data fills the congestion window, so a busy peer would learn nothing until it timed out.

use bytes::Buf;
use quinn::Connection;

/// Longer reasons are cut, so that a peer knows how much it may have to read.
const MAX_REASON_BYTES: usize = 16 << 10;

/// It travels on a stream of its own, as the rank in a little-endian u64 and then the reason.
#[derive(Clone)]
pub(super) struct CloseMessage {
    /// The rank that closed the mesh, which need not be the one that passes this on.
    pub rank: usize,
    pub reason: String,
}

impl CloseMessage {
    /// This can fail only if the connection has ended, and then there is nobody to tell.
    pub async fn send(&self, connection: &Connection) {
        let reason = &self.reason[..self.reason.floor_char_boundary(MAX_REASON_BYTES)];
        let bytes = [&(self.rank as u64).to_le_bytes(), reason.as_bytes()].concat();
        if let Ok(mut stream) = connection.open_uni().await {
            let _ = stream.set_priority(i32::MAX);
            let _ = stream.write_all(&bytes).await;
        }
    }

    /// Returns `None` if the connection ends without such a message.
    pub async fn receive(connection: &Connection) -> Option<Self> {
        let mut stream = connection.accept_uni().await.ok()?;
        let bytes = stream.read_to_end(size_of::<u64>() + MAX_REASON_BYTES).await.ok()?;
        let mut bytes = &bytes[..];
        let rank = bytes.try_get_u64_le().ok()?.try_into().ok()?;
        Some(Self { rank, reason: String::from_utf8_lossy(bytes).into_owned() })
    }
}
