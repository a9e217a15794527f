//! The settings of sockets and connections, each with its reason.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use quinn::{EndpointConfig, MtuDiscoveryConfig, TransportConfig};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use socket2::{Domain, Protocol, Socket, Type};

use crate::Secret;

/// How long a silent peer is waited for by default. A host whose cores are all busy can starve its
/// network thread for seconds, and that must not end a run.
pub(super) const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// This leaves time for three lost packets in a row.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a connection without traffic sends a ping, as it does during a long step. Several pings
/// can be lost before the peer has been silent for long enough to matter.
const KEEP_ALIVE: Duration = Duration::from_millis(500);

/// The range of MTU discovery. It starts from the lower bound, which fits through any tunnel. Most
/// of the cost is per packet, so loopback and jumbo frames gain from large ones. quinn sends ten
/// packets in a batch and ignores the kernel's refusal of a batch over 64 KiB, so the upper bound must
/// not pass 6550.
pub(super) const DATAGRAM_BYTES: RangeInclusive<u16> = 1200..=6500;

/// The usual 208 KiB overflows whenever the receiving task runs late, and each loss cuts the rate.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// The window is as large as the socket's buffer. A larger one would only turn waiting into loss.
const STREAM_WINDOW_BYTES: u32 = SOCKET_BUFFER_BYTES as u32;

/// Binds a UDP socket. `[::]` takes IPv4 too, and falls back to IPv4 alone on a host without IPv6.
pub(super) fn socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let is_dual_stack = address.is_ipv6() && address.ip().is_unspecified();
    let open = || {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, Some(Protocol::UDP))?;
        if is_dual_stack {
            socket.set_only_v6(false)?;
        }
        // Linux cuts these down to its limit, and other systems refuse them. Only speed depends on it.
        let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
        let _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
        socket.bind(&address.into()).map(|()| socket.into())
    };
    match open() {
        Err(cause) if is_dual_stack && cause.kind() != io::ErrorKind::AddrInUse => {
            socket((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        opened => opened,
    }
}

/// The keys of stateless resets and connection ids are derived from the secret. A restarted host can
/// then reset its old connections at once, and its peers need not wait for the silence limit.
pub(super) fn endpoint(secret: &Secret, max_datagram_bytes: u16) -> EndpointConfig {
    let resets = hmac::Key::new(hmac::HMAC_SHA256, &secret.key_for("stateless resets"));
    let ids = bytemuck::pod_read_unaligned(&secret.key_for("connection ids")[..8]);
    let mut config = EndpointConfig::new(Arc::new(resets));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(ids)));
    config.max_udp_payload_size(max_datagram_bytes).expect("within QUIC's bounds");
    config
}

pub(super) fn transport(max_datagram_bytes: u16) -> TransportConfig {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(max_datagram_bytes);

    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        // The module `silence` takes the place of the idle timeout.
        .max_idle_timeout(None)
        .keep_alive_interval(Some(KEEP_ALIVE))
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        // This is more than the stream of messages can fill, so a credit always finds room.
        .send_window(2 * u64::from(STREAM_WINDOW_BYTES))
        // A peer can make us buffer nothing beyond the streams that we read.
        .max_concurrent_bidi_streams(2u32.into())
        .max_concurrent_uni_streams(1u32.into())
        .datagram_receive_buffer_size(None);
    config
}
