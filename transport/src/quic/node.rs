//! A host's one UDP socket.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::{ClientConfig, Endpoint, ServerConfig, TokioRuntime};
use tokio::task::AbortHandle;

use super::handshake::{Greeting, PROTOCOL_VERSION, RELEASE_BYTES};
use super::identity::Identity;
use super::switchboard::Switchboard;
use super::tuning;
use crate::{Error, Result, Secret};

/// How long [`Node::leave`] waits for last words to be delivered.
const PARTING: Duration = Duration::from_secs(2);

/// Tells a node from all others, whatever address it answers at. A restarted host has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u64);

/// How a [`Node`] is set up. Start from the default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeSettings {
    /// The program and its version, in at most 64 bytes. Nodes that differ in it refuse each other.
    pub release: String,
    /// The largest UDP payload that discovery may reach, from 1200 to 6500.
    pub max_datagram_bytes: u16,
}

impl Default for NodeSettings {
    fn default() -> Self {
        Self { release: String::new(), max_datagram_bytes: *tuning::DATAGRAM_BYTES.end() }
    }
}

/// One host of a job. All its connections share one UDP port, and run on the tokio runtime that it
/// was bound on. They outlive the node, which only has to be there to make and take new ones.
#[derive(Clone)]
pub struct Node {
    pub(super) endpoint: Endpoint,
    pub(super) switchboard: Arc<Switchboard>,
    address: SocketAddr,
    _answering: Arc<Answering>,
}

struct Answering(Endpoint, AbortHandle);

impl Node {
    /// Listens on `address`. `[::]` takes IPv4 too, and only that on a host without IPv6.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn bind(address: SocketAddr, secret: &Secret, settings: &NodeSettings) -> Result<Self> {
        let identity = Identity::new(secret)
            .map_err(|cause| Error::setup("make this host's certificate", cause))?;
        Self::bind_as(address, (secret, &identity), settings, PROTOCOL_VERSION)
    }

    pub(super) fn bind_as(
        address: SocketAddr,
        (secret, identity): (&Secret, &Identity),
        NodeSettings { release, max_datagram_bytes }: &NodeSettings,
        version: u32,
    ) -> Result<Self> {
        if release.len() > RELEASE_BYTES || !tuning::DATAGRAM_BYTES.contains(max_datagram_bytes) {
            return Err(Error::InvalidInput(format!(
                "a release may take {RELEASE_BYTES} bytes and a datagram {:?}, not {} and \
                 {max_datagram_bytes}",
                tuning::DATAGRAM_BYTES,
                release.len()
            )));
        }
        let (server, client) = identity.tls().map_err(|cause| Error::setup("set up TLS", cause))?;
        let transport = Arc::new(tuning::transport(*max_datagram_bytes));
        let mut server = ServerConfig::with_crypto(Arc::new(server));
        server.transport_config(transport.clone());
        let mut client = ClientConfig::new(Arc::new(client));
        client.transport_config(transport);

        crate::buffer::keep_freed_packets();
        let failed = |cause| Error::setup(format!("listen on UDP {address}"), cause);
        let socket = tuning::socket(address).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        let config = tuning::endpoint(secret, *max_datagram_bytes);
        let mut endpoint =
            Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime)).map_err(failed)?;
        endpoint.set_default_client_config(client);

        let node = NodeId(u64::from_le_bytes(crate::secret::random()));
        let greeting = Greeting { version, node, takes_calls: false, release: release.clone() };
        let switchboard = Arc::new(Switchboard::new(greeting));
        let task = tokio::spawn(switchboard.clone().answer(endpoint.clone()));
        let _answering = Arc::new(Answering(endpoint.clone(), task.abort_handle()));
        Ok(Self { endpoint, switchboard, address, _answering })
    }

    /// What others know it by.
    pub fn id(&self) -> NodeId {
        self.switchboard.greeting().node
    }

    /// What it listens on, with the port that the system chose if it was given 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How long a silent peer is waited for, on all its connections. 30 s by default.
    ///
    /// QUIC doubles the time between its retries, so an outage can be felt for twice its length.
    pub fn set_silence_limit(&self, limit: Duration) {
        self.switchboard.silence_limit.set(limit);
    }

    /// Before a process ends: waits up to 2 s for its dropped contacts and meshes to say so.
    pub async fn leave(self) {
        _ = tokio::time::timeout(PARTING, self.endpoint.wait_idle()).await;
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.set_server_config(None);
        self.1.abort();
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Node({})", self.address)
    }
}
