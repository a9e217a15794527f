//! A ring of bare quinn connections, as the yardstick for the collectives. It has the sockets, the
//! encryption and the settings of a [`Node`](super::Node), but no frames and no credits, and drops
//! what it receives unread.

use std::error::Error as StdError;

use bytes::Bytes;
use quinn::{Endpoint, RecvStream, SendStream};

use super::identity::{NODE_NAME, TlsIdentity};
use super::loopback::LOOPBACK;
use super::node::{NodeSettings, open_endpoint};
use super::streams::CHUNKS_PER_READ;
use crate::buffer::SLICE_BYTES;
use crate::{Error, Result, Secret};

type Failure = Box<dyn StdError + Send + Sync>;

pub(crate) struct BareNode(Endpoint);

impl BareNode {
    /// Listens on loopback.
    pub fn bind(secret: &Secret, settings: &NodeSettings) -> Result<Self> {
        let identity = TlsIdentity::new(secret).map_err(|cause| failed(cause.into()))?;
        let (endpoint, _) =
            open_endpoint(LOOPBACK, secret, &identity, settings.max_datagram_bytes)?;
        Ok(Self(endpoint))
    }
}

/// One member's streams to the next member and from the previous one.
pub(crate) struct BareRing {
    next: SendStream,
    previous: RecvStream,
}

impl BareRing {
    /// Connects member `own` of the ring of all `nodes`.
    pub async fn join(nodes: &[BareNode], own: usize) -> Result<Self> {
        let endpoint = &nodes[own].0;
        let dial = async {
            let address = nodes[(own + 1) % nodes.len()].0.local_addr()?;
            Ok::<_, Failure>(endpoint.connect(address, NODE_NAME)?.await?)
        };
        let accept = async { Ok(endpoint.accept().await.ok_or("its socket is closed")?.await?) };
        let join = async {
            // As in a mesh, two members share one connection.
            let (to_next, from_previous) = match (nodes.len(), own) {
                (2, 0) => dial.await.map(|both| (both.clone(), both))?,
                (2, _) => accept.await.map(|both: quinn::Connection| (both.clone(), both))?,
                _ => tokio::try_join!(dial, accept)?,
            };
            // The peer sees a stream only once a byte arrives on it.
            let mut next = to_next.open_uni().await?;
            next.write_all(&[0]).await?;
            let mut previous = from_previous.accept_uni().await?;
            previous.read_exact(&mut [0]).await?;
            Ok(Self { next, previous })
        };
        join.await.map_err(failed)
    }

    /// Sends `bytes` from `source`, again from its start if need be, while it receives as many.
    pub async fn exchange(&mut self, source: &Bytes, bytes: usize) -> Result<()> {
        let send = async {
            let mut sent = 0;
            while sent < bytes {
                let start = sent % source.len();
                let length = SLICE_BYTES.min(source.len() - start).min(bytes - sent);
                self.next.write_chunk(source.slice(start..start + length)).await?;
                sent += length;
            }
            Ok::<_, Failure>(())
        };
        let receive = async {
            let mut chunks = vec![Bytes::new(); CHUNKS_PER_READ];
            let mut received = 0;
            while received < bytes {
                let count =
                    self.previous.read_chunks(&mut chunks).await?.ok_or("it ended early")?;
                received += chunks[..count].iter().map(Bytes::len).sum::<usize>();
            }
            Ok(())
        };
        tokio::try_join!(send, receive).map(drop).map_err(failed)
    }
}

fn failed(cause: Failure) -> Error {
    Error::setup("run bare quinn", cause)
}
