//! The hosts of a job. Each is a process, and the one that runs `motley train` coordinates.
//!
//! On the coordinator, the `door` lets hosts in, each becomes a `peer`, and the `roster` knows what
//! they offer and the `paths` between them. Every other host is a `guest`, which keeps in touch
//! while its `desk` does the work. `message` has all that they say. A host's `offer` has the GPUs that
//! a scheduler leaves `visible`, and the hosts of one machine, such as a `launcher`'s tasks, each get
//! an `allotment` of those and of their memory.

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
mod visible;

pub use door::Door;
pub use guest::join;
pub use launcher::Launch;
pub use offer::{Machine, Offer, default_device};
pub use paths::{start_workers, wire_seconds};
pub use peer::Peer;
pub use roster::{Hosts, Member};
pub use settings::{HostSettings, JoinSettings};
pub use ticket::{TICKET, refuse_misplaced};
