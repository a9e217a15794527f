//! A host's one UDP socket.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::{ClientConfig, Endpoint, ServerConfig, TokioRuntime};
use tokio::task::AbortHandle;

use super::acceptor::Acceptor;
use super::config;
use super::contact::{Calls, Contact};
use super::dial::Dialer;
use super::handshake::{
    ConnectionPurpose, Greeting, NodeConnection, PROTOCOL_VERSION, RELEASE_BYTES,
};
use super::identity::TlsIdentity;
use super::node_id::NodeId;
use super::path::{self, Path};
use crate::{Error, Result, Secret};

/// How long [`Node::leave`] waits for the last messages to be delivered.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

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
        Self { release: String::new(), max_datagram_bytes: *config::DATAGRAM_BYTES.end() }
    }
}

/// One host of a job. All its connections share one UDP port, and run on the tokio runtime that it
/// was bound on. Connections outlive the node, which is needed only to make and accept new ones.
#[derive(Clone)]
pub struct Node {
    endpoint: Endpoint,
    pub(super) acceptor: Arc<Acceptor>,
    address: SocketAddr,
    _accept_task: Arc<AcceptTask>,
}

/// Stops accepting connections when the last clone of a node is dropped.
struct AcceptTask {
    endpoint: Endpoint,
    task: AbortHandle,
}

impl Node {
    /// Listens on `address`. `[::]` takes IPv4 too, and IPv4 alone on a host without IPv6.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn bind(address: SocketAddr, secret: &Secret, settings: &NodeSettings) -> Result<Self> {
        let identity = TlsIdentity::new(secret)
            .map_err(|cause| Error::setup("make this host's certificate", cause))?;
        Self::bind_as(address, secret, &identity, settings, PROTOCOL_VERSION)
    }

    /// Binds with any identity and protocol version, so that tests can make a node that is refused.
    pub(super) fn bind_as(
        address: SocketAddr,
        secret: &Secret,
        identity: &TlsIdentity,
        settings: &NodeSettings,
        version: u32,
    ) -> Result<Self> {
        let NodeSettings { release, max_datagram_bytes } = settings;
        if release.len() > RELEASE_BYTES || !config::DATAGRAM_BYTES.contains(max_datagram_bytes) {
            return Err(Error::InvalidInput(format!(
                "a release may take {RELEASE_BYTES} bytes and a datagram {:?}, not {} and \
                 {max_datagram_bytes}",
                config::DATAGRAM_BYTES,
                release.len()
            )));
        }
        let (endpoint, address) = open_endpoint(address, secret, identity, *max_datagram_bytes)?;
        let node = NodeId(u64::from_le_bytes(crate::secret::random()));
        let greeting = Greeting { version, node, takes_calls: false, release: release.clone() };
        let acceptor = Arc::new(Acceptor::new(greeting));
        let task = tokio::spawn(acceptor.clone().run(endpoint.clone()));
        let accept_task = AcceptTask { endpoint: endpoint.clone(), task: task.abort_handle() };
        Ok(Self { endpoint, acceptor, address, _accept_task: Arc::new(accept_task) })
    }

    /// The id by which other nodes know this one.
    pub fn id(&self) -> NodeId {
        self.acceptor.greeting().node
    }

    /// The address that it listens on, with the port that the system chose if it was given 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sets how long a silent peer is waited for, on all connections. The default is 30 s.
    ///
    /// QUIC doubles the time between its retries, so an outage can be felt for twice its length.
    pub fn set_silence_limit(&self, limit: Duration) {
        self.acceptor.silence_limit.set(limit);
    }

    /// Takes calls from now on. If this is called again, only the newest [`Calls`] gets them.
    pub fn listen(&self) -> Calls {
        self.acceptor.listen()
    }

    /// Calls the node that listens at any of `addresses`. All are tried at once, and again and again
    /// until `timeout` has passed.
    pub async fn call(&self, addresses: &[SocketAddr], timeout: Duration) -> Result<Contact> {
        let connection = self.dial(addresses, None, ConnectionPurpose::Contact, timeout).await?;
        Ok(Contact::new(connection, &self.acceptor.silence_limit))
    }

    /// Looks for `node` at `addresses` for up to `timeout`, and then measures the path to it.
    pub async fn measure(
        &self,
        node: NodeId,
        addresses: &[SocketAddr],
        timeout: Duration,
    ) -> Result<Path> {
        let connection =
            self.dial(addresses, Some(node), ConnectionPurpose::Measure, timeout).await?;
        path::measure(&Contact::new(connection, &self.acceptor.silence_limit)).await
    }

    pub(super) async fn dial(
        &self,
        addresses: &[SocketAddr],
        wanted: Option<NodeId>,
        purpose: ConnectionPurpose,
        timeout: Duration,
    ) -> Result<NodeConnection> {
        let dialer =
            Dialer { endpoint: self.endpoint.clone(), greeting: self.acceptor.greeting(), wanted };
        dialer.dial(addresses, purpose, timeout).await
    }

    /// Waits up to 2 s for the contacts and meshes that were dropped to deliver their last messages.
    /// Call this before the process ends.
    pub async fn leave(self) {
        _ = tokio::time::timeout(LEAVE_TIMEOUT, self.endpoint.wait_idle()).await;
    }
}

/// Binds a socket for connections in both directions, and returns it with its address.
pub(super) fn open_endpoint(
    address: SocketAddr,
    secret: &Secret,
    identity: &TlsIdentity,
    max_datagram_bytes: u16,
) -> Result<(Endpoint, SocketAddr)> {
    let (server, client) = identity.tls().map_err(|cause| Error::setup("set up TLS", cause))?;
    let transport = Arc::new(config::transport(max_datagram_bytes));
    let mut server = ServerConfig::with_crypto(Arc::new(server));
    server.transport_config(transport.clone());
    let mut client = ClientConfig::new(Arc::new(client));
    client.transport_config(transport);

    crate::buffer::keep_freed_packets();
    let failed = |cause| Error::setup(format!("listen on UDP {address}"), cause);
    let socket = config::socket(address).map_err(failed)?;
    let address = socket.local_addr().map_err(failed)?;
    let config = config::endpoint(secret, max_datagram_bytes);
    let mut endpoint =
        Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime)).map_err(failed)?;
    endpoint.set_default_client_config(client);
    Ok((endpoint, address))
}

impl Drop for AcceptTask {
    fn drop(&mut self) {
        self.endpoint.set_server_config(None);
        self.task.abort();
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Node({})", self.address)
    }
}
