//! Where this host listens, and what it tells others to dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use motley_transport::{Node, NodeSettings, Secret};

use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::threads::runtime;

pub const USUAL_PORT: u16 = 7433;
/// A socket on this IPv6 address takes IPv4 too.
pub const EVERY_INTERFACE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Hosts must agree on this. The number goes up when messages change within one version.
const RELEASE: &str = concat!("Motley ", env!("CARGO_PKG_VERSION"), " (messages 4)");

/// All that `ADDR:PORT` stands for. The address may be a name.
pub fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let failed = |cause| Error::input(format!("cannot find {text}: {cause}")).with_source(cause);
    Ok(text.to_socket_addrs().map_err(failed)?.collect())
}

/// The addresses that the user has `given`, or else those where `node` may be reached. Callers try all of them at once.
pub fn advertised(given: &[String], node: &Node) -> Result<Vec<SocketAddr>> {
    let given = given.iter().map(|address| resolve(address)).collect::<Result<Vec<_>>>()?;
    Ok(if given.is_empty() { reachable_at(node) } else { given.concat() })
}

/// Those of this machine's addresses that another could dial.
pub fn interfaces() -> Vec<IpAddr> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    // An IPv6 link-local address means nothing without the name of the caller's interface.
    let is_dialable = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let mut addresses: Vec<_> = all.map(|interface| interface.ip()).filter(is_dialable).collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}

fn reachable_at(node: &Node) -> Vec<SocketAddr> {
    let bound = node.address();
    if !bound.ip().is_unspecified() {
        return vec![bound];
    }
    let mut ips = interfaces();
    ips.retain(|ip| ip.is_ipv4() || bound.is_ipv6());
    if ips.is_empty() {
        ips.push(LOOPBACK);
    }
    ips.into_iter().map(|ip| SocketAddr::new(ip, bound.port())).collect()
}

pub fn bind(address: SocketAddr, secret: &Secret) -> Result<Node> {
    let _inside = runtime().enter();
    let mut settings = NodeSettings::default();
    settings.release = RELEASE.into();
    Ok(Node::bind(address, secret, &settings)?)
}

/// Binds any free port if the wanted one is taken, as by another job.
pub fn bind_or_any_port(address: SocketAddr, secret: &Secret) -> Result<Node> {
    bind(address, secret).or_else(|cause| {
        let node = bind(SocketAddr::new(address.ip(), 0), secret)?;
        let port = node.address().port();
        events::warn(Warning::OtherPortUsed { cause, port });
        Ok(node)
    })
}

pub fn is_own(ip: IpAddr) -> bool {
    ip.is_loopback() || interfaces().contains(&ip)
}

/// Where an agent of the run at `coordinator` listens, unless it is told.
pub fn for_agent(coordinator: &[SocketAddr], port: u16) -> SocketAddr {
    match coordinator {
        [first, ..]
            if coordinator
                .iter()
                .all(|at| at.ip().is_loopback() && at.is_ipv6() == first.is_ipv6()) =>
        {
            SocketAddr::new(if first.is_ipv6() { first.ip() } else { LOOPBACK }, 0)
        }
        // A coordinator on this machine will want its port back when it is restarted.
        _ if coordinator.iter().all(|at| is_own(at.ip()))
            && coordinator.iter().any(|at| at.port() == port) =>
        {
            SocketAddr::new(EVERY_INTERFACE, 0)
        }
        _ => SocketAddr::new(EVERY_INTERFACE, port),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_of_a_job_on_loopback_listens_nowhere_else() {
        let listens = |at: &str| for_agent(&[at.parse().unwrap()], USUAL_PORT).to_string();
        assert_eq!(listens("127.0.0.1:7433"), "127.0.0.1:0");
        assert_eq!(listens("[::1]:7433"), "[::1]:0");
        assert_eq!(listens("[2001:db8::1]:7433"), "[::]:7433");
    }
}
