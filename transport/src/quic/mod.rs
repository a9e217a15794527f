//! Hosts that are joined by QUIC.
//!
//! A `node` is a host's one UDP socket. It connects to other nodes through `dial`, and its `acceptor`
//! takes their connections. After the `handshake`, a connection serves one of three purposes:
//!
//! - a `contact`, which carries the control messages of two hosts,
//! - the measurement of a `path`, or
//! - the traffic between two ranks of a mesh, which `mesh_setup` puts together.
//!
//! In all three cases the `backend` runs the connection, `streams` reads and writes it, and `frame`
//! gives the format of its bytes.

mod acceptor;
mod backend;
mod bare;
mod close_message;
mod config;
mod contact;
mod dial;
mod frame;
mod handshake;
mod identity;
mod loopback;
mod mesh_setup;
mod node;
mod node_id;
mod path;
mod silence;
mod streams;

pub(crate) use bare::{BareNode, BareRing};
pub use contact::{Calls, Contact};
pub(crate) use loopback::{LOOPBACK, mesh_with_one_rank_per_node};
pub use mesh_setup::Place;
pub use node::{Node, NodeSettings};
pub use node_id::NodeId;
pub use path::Path;

#[cfg(test)]
mod tests;
