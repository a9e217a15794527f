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
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Enough for three lost packets in a row.
pub(super) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// Links are quiet during long steps. At this rate several pings can be lost before anyone worries.
const KEEP_ALIVE: Duration = Duration::from_millis(500);

/// Discovery starts from the first, which fits through any tunnel. The cost is mostly for each
/// packet, so loopback and jumbo frames gain from large ones. quinn batches ten and ignores the
/// kernel's refusal of a batch over 64 KiB, so the last must not pass 6550.
pub(super) const DATAGRAM_BYTES: RangeInclusive<u16> = 1200..=6500;

/// The usual 208 KiB overflows whenever the receiving task runs late, and each loss cuts the rate.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// As much as the socket's buffer holds: a larger window only turns waiting into loss.
const STREAM_WINDOW_BYTES: u32 = SOCKET_BUFFER_BYTES as u32;

pub(super) fn socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let takes_both = address.is_ipv6() && address.ip().is_unspecified();
    let open = || {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, Some(Protocol::UDP))?;
        if takes_both {
            socket.set_only_v6(false)?;
        }
        // Linux cuts these down to its limit, and other systems refuse them. Only speed depends on it.
        let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
        let _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
        socket.bind(&address.into()).map(|()| socket.into())
    };
    match open() {
        Err(cause) if takes_both && cause.kind() != io::ErrorKind::AddrInUse => {
            socket((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        opened => opened,
    }
}

/// With keys from the secret, a restarted host can tell its old peers at once that it has forgotten
/// them, instead of leaving them to wait for it.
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
        // `silence` keeps that deadline.
        .max_idle_timeout(None)
        .keep_alive_interval(Some(KEEP_ALIVE))
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        // More than the stream of messages can fill, so that a credit always finds room.
        .send_window(2 * u64::from(STREAM_WINDOW_BYTES))
        // A peer can make us buffer nothing beyond the streams that we read.
        .max_concurrent_bidi_streams(2u32.into())
        .max_concurrent_uni_streams(1u32.into())
        .datagram_receive_buffer_size(None);
    config
}
