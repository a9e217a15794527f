//! The hosts of a job. Each is a process, and the one that runs `motley train` coordinates.
//!
//! On the coordinator, the `door` lets hosts in, each becomes a `peer`, and the `roster` knows what
//! they offer and the `paths` between them. Every other host is a `guest`, which keeps in touch
//! while its `desk` does the work. `message` has all that they say. Under a `launcher`, the tasks of
//! one machine get an `allotment` of its devices.

mod addresses;
mod allotment;
mod desk;
mod door;
mod guest;
mod launcher;
mod message;
mod offer;
mod paths;
mod peer;
mod roster;
mod settings;
mod ticket;

pub use door::Door;
pub use guest::join;
pub use launcher::Launch;
pub use offer::{Machine, Offer};
pub use paths::{start_workers, wire_seconds};
pub use peer::Peer;
pub use roster::{Hosts, Member};
pub use settings::{HostSettings, JoinSettings};
pub use ticket::{TICKET, refuse_misplaced};
