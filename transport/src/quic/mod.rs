//! Hosts joined by QUIC.
//!
//! A `node` is a host's one UDP socket. It `dial`s others, and its `switchboard` answers them. After
//! the `handshake` a connection becomes a `contact` between two hosts, a `path` being measured, or
//! part of the `wiring` of a mesh. All three then run on a `carrier`.

mod carrier;
mod contact;
mod dial;
mod frame;
mod handshake;
mod identity;
mod node;
mod notice;
mod path;
mod pump;
mod silence;
mod switchboard;
mod tuning;
mod wiring;

pub use contact::{Calls, Contact};
pub use node::{Node, NodeId, NodeSettings};
pub use path::Path;
pub use wiring::Place;
pub(crate) use wiring::{LOOPBACK, loopback, one_rank_each};

#[cfg(test)]
mod tests;
