//! Links and ring collectives between the ranks of a job, in memory or over QUIC.
//!
//! A [`Mesh`] is one rank's view of the job. It hands out a [`Link`] to each peer, for tagged
//! messages, and a [`Ring`] over any set of members, for collectives. In a job of several hosts,
//! each host has a [`Node`], and all share a [`Secret`].
//!
//! ```
//! use motley_transport::{Bytes, Dtype, Mesh, Tag};
//!
//! # #[tokio::main] async fn main() -> motley_transport::Result<()> {
//! let meshes = Mesh::quic_loopback(2).await?;
//! let first = meshes[0].ring(&[0, 1]);
//! let second = meshes[1].ring(&[0, 1]);
//! let tag = Tag { channel: 0, round: 1, index: 0 };
//! let bytes = |value: f32| Bytes::copy_from_slice(&value.to_le_bytes());
//!
//! let (reduced, _) = tokio::try_join!(
//!     first.all_reduce(tag, Dtype::F32, bytes(1.5)),
//!     second.all_reduce(tag, Dtype::F32, bytes(2.0)),
//! )?;
//! assert_eq!(reduced.sum, bytes(3.5));
//! # Ok(()) }
//! ```

mod backend;
#[doc(hidden)]
pub mod bench;
mod buffer;
mod divisors;
mod dtype;
mod error;
mod keyed_queues;
mod link;
mod link_end;
mod memory;
mod mesh;
mod message;
mod quic;
mod ring;
mod secret;
mod tag;
mod throttle;
mod ticket;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use bytes::Bytes;
pub use divisors::Divisors;
pub use dtype::Dtype;
pub use error::{Error, Result};
pub use link::Link;
pub use mesh::Mesh;
pub use quic::{Calls, Contact, Node, NodeId, NodeSettings, Path, Place};
pub use ring::{Reduced, Ring};
pub use secret::Secret;
pub use tag::Tag;
pub use ticket::Ticket;

/// Locks a mutex even if it is poisoned. A rank that panics takes locks while it unwinds, to tell its
/// peers that it has left, and a second panic there would abort the process.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Property tests draw the same cases on every run, so a failure can always be replayed.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
