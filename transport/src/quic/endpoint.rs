//! A rank's UDP socket, and how it comes to have one connection to every peer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::try_join_all;
use quinn::{ClientConfig, ServerConfig, TokioRuntime};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::carrier::QuicCarrier;
use super::handshake::{self, Hello, PROTOCOL_VERSION, Peer, Refusal};
use super::identity::{self, Identity};
use super::tuning::{self, SILENCE_LIMIT};
use crate::{Error, Result};

pub(super) struct Endpoint {
    quic: quinn::Endpoint,
    address: SocketAddr,
    pub hello: Hello,
}

impl Endpoint {
    pub fn bind(address: SocketAddr, identity: &Identity) -> Result<Self> {
        let rank = identity.rank;
        let (server, client) = identity
            .tls()
            .map_err(|cause| Error::setup(format!("set up TLS for rank {rank}"), cause))?;
        let transport = Arc::new(tuning::transport());
        let mut server = ServerConfig::with_crypto(Arc::new(server));
        server.transport_config(transport.clone());
        let mut client = ClientConfig::new(Arc::new(client));
        client.transport_config(transport);

        let failed = |cause| Error::setup(format!("listen on {address} for rank {rank}"), cause);
        let socket = tuning::socket(address).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        let runtime = Arc::new(TokioRuntime);
        let mut quic = quinn::Endpoint::new(tuning::endpoint(), Some(server), socket, runtime)
            .map_err(failed)?;
        quic.set_default_client_config(client);
        Ok(Self { quic, address, hello: Hello { version: PROTOCOL_VERSION, rank } })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Dials the lower ranks and waits for the higher ones. `addresses` has an entry for each rank.
    pub async fn connect(self, addresses: &[SocketAddr]) -> Result<QuicCarrier> {
        let rank = self.hello.rank;
        let lower = try_join_all((0..rank).map(|peer| self.dial(peer, addresses[peer])));
        let higher = self.admit((rank + 1..addresses.len()).collect());
        let (lower, higher) = tokio::try_join!(lower, higher)?;
        // The job is complete, and nobody is left to answer a caller.
        self.quic.set_server_config(None);
        Ok(QuicCarrier::start(rank, lower.into_iter().chain(higher)))
    }

    pub async fn dial(&self, peer: usize, address: SocketAddr) -> Result<Peer> {
        let attempt = async {
            let connection = self.quic.connect(address, &identity::name_of(peer))?.await?;
            handshake::initiate(connection, self.hello).await
        };
        let failed = |cause: Refusal| Error::Connect { peer, cause: format!("{address}: {cause}") };
        attempt.await.map_err(failed)
    }

    /// Handshakes run side by side, so a caller that stalls or is refused holds up nobody.
    async fn admit(&self, mut awaited: BTreeSet<usize>) -> Result<Vec<Peer>> {
        let mut peers = Vec::new();
        let mut handshakes = JoinSet::new();
        let mut cause = format!("it did not call within {SILENCE_LIMIT:?}");
        let mut last_refusal = None;
        let mut deadline = std::pin::pin!(sleep(SILENCE_LIMIT));

        while let Some(&missing) = awaited.first() {
            tokio::select! {
                Some(incoming) = self.quic.accept() => {
                    let hello = self.hello;
                    let respond = async move { handshake::respond(incoming.await?, hello).await };
                    handshakes.spawn(respond);
                }
                Some(Ok(outcome)) = handshakes.join_next() => match outcome {
                    Ok(peer) if awaited.remove(&peer.rank) => peers.push(peer),
                    Ok(peer) => last_refusal = Some(format!("rank {} was not awaited", peer.rank)),
                    Err(refusal) => last_refusal = Some(refusal.to_string()),
                },
                () = &mut deadline => {
                    cause.extend(last_refusal.map(|why| format!("; a caller was refused: {why}")));
                    return Err(Error::Connect { peer: missing, cause });
                }
            }
        }
        Ok(peers)
    }
}
