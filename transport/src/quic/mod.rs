//! Ranks joined by QUIC, with one connection between each pair.
//!
//! An [`Authority`] issues each rank an identity. An [`Endpoint`] needs only that identity and
//! the others' addresses, and does not care which process or host they are in.

mod carrier;
mod endpoint;
mod frame;
mod handshake;
mod identity;
mod notice;
mod pump;
mod tuning;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use futures_util::future::try_join_all;

use self::carrier::QuicCarrier;
use self::endpoint::Endpoint;
use self::identity::Authority;
use crate::Result;

const LOOPBACK: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub(crate) async fn loopback(ranks: usize) -> Result<Vec<QuicCarrier>> {
    let authority = Authority::generate()?;
    let bind = |rank| Endpoint::bind(LOOPBACK, &authority.issue(rank)?);
    let endpoints = (0..ranks).map(bind).collect::<Result<Vec<_>>>()?;
    let addresses: Vec<SocketAddr> = endpoints.iter().map(Endpoint::address).collect();
    try_join_all(endpoints.into_iter().map(|endpoint| endpoint.connect(&addresses))).await
}

#[cfg(test)]
mod tests;
