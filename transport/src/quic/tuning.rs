//! The settings of sockets and connections, each with its reason.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use quinn::{EndpointConfig, MtuDiscoveryConfig, TransportConfig};
use socket2::{Domain, Protocol, Socket, Type};

/// How long a silent peer is waited for. A host whose cores are all busy can starve its network
/// thread for seconds, and that must not end a run.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Links are quiet during long steps. At this rate many pings can be lost before the limit.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// The cost is mostly for each packet, so loopback and jumbo frames gain from large ones. quinn
/// batches ten and ignores the kernel's refusal of a batch over 64 KiB, so this must not pass 6550.
const MAX_DATAGRAM_BYTES: u16 = 6500;

/// The usual 208 KiB overflows whenever the receiving task runs late, and each loss cuts the rate.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// As much as the socket's buffer holds: a larger window only turns waiting into loss.
const STREAM_WINDOW_BYTES: u32 = SOCKET_BUFFER_BYTES as u32;

pub(super) fn socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, Some(Protocol::UDP))?;
    // Linux cuts these down to its limit, and other systems refuse them. Only speed depends on it.
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

pub(super) fn endpoint() -> EndpointConfig {
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM_BYTES).expect("within QUIC's bounds");
    config
}

pub(super) fn transport() -> TransportConfig {
    // Discovery starts from quinn's 1200 bytes, which fit through any tunnel.
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM_BYTES);

    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .max_idle_timeout(Some(SILENCE_LIMIT.try_into().expect("within QUIC's bounds")))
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
